import json
import logging
from pathlib import Path

import pytest

from rlmenv import ConfigError, InputError, LocalRLMRunner, load_model, read_trace
from rlmenv.cli.output import showing_model_warnings
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl

ASKS_ONCE = [repl("FINAL(llm_query('Count.'))"), "3"]
SHAPED = ("reasoning_effort", "temperature", "top_p", "top_k", "chat_template_kwargs")
JUDGES = """
from rlmenv import LLMJudge, REPLRubric, WeightedSum, load_model
named, built = LLMJudge("{answer}", "openai:named"), LLMJudge("{answer}", load_model("openai:built"))
rubric = REPLRubric(outcome=WeightedSum([named, built], [0.5, 0.5]))
mixed = WeightedSum([LLMJudge("{answer}", "openai:a"), LLMJudge("{answer}", "anthropic:b")], [0.5, 0.5])
"""


def shape(request):
    headers = {name: value for name, value in request.headers.items() if name.startswith("x-t")}
    return {name: request.body[name] for name in SHAPED if name in request.body} | headers


def at(server):
    return ["--model", "m", "--base-url", server.base_url]


@pytest.fixture
def provider(command, monkeypatch):
    """A server that stands in for both OpenAI and Anthropic."""
    with ModelServer("1") as server:
        for name, url in (("OPENAI", server.base_url), ("ANTHROPIC", server.base_url.removesuffix("/v1"))):
            monkeypatch.setenv(f"{name}_BASE_URL", url)
            monkeypatch.setenv(f"{name}_API_KEY", "test-key")
        yield server


def test_subcalls_follow_the_root_but_for_their_own_flags(command, monkeypatch):
    monkeypatch.setenv("GATEWAY", "g-1")
    Path("root.txt").write_bytes(b"\xef\xbb\xbfWrite code.\r\nBe brief.\r\n")
    Path("sub.txt").write_text("Give a number.")
    flags = ["--reasoning-effort", "high", "--thinking", "--temperature", 0.7, "--top-p", 0.9, "--price", "1,2"]
    flags += ["--extra-body", '{"top_k": 7}', "--header", "X-Team: a", "--header", "X-Ticket: ${GATEWAY}"]
    flags += ["--sub-temperature", 0, "--sub-no-thinking", "--sub-header", "x-team: b", "--sub-max-tokens", 77]
    flags += ["--system-prompt", "root.txt", "--sub-system-prompt", "sub.txt", "--max-cost-usd", 1]
    with ModelServer(ASKS_ONCE) as server:
        assert command("ask", "How many?", "notes.txt", *at(server), *flags).stdout == "3\n"
    root, sub = server.requests
    both = {"top_p": 0.9, "top_k": 7, "x-ticket": "g-1"}
    thinks = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": True}}
    assert shape(root) == both | thinks | {"temperature": 0.7, "x-team": "a"}
    assert shape(sub) == both | {"temperature": 0, "x-team": "b", "chat_template_kwargs": {"enable_thinking": False}}
    assert (root.body["max_tokens"], sub.body["max_tokens"], sub.model) == (8192, 77, "m")
    assert root.messages[0]["content"].startswith("Write code.\nBe brief.")
    assert [message["content"] for message in sub.messages] == ["Give a number.", "Count."]


def test_a_sub_model_at_another_provider_gets_nothing_that_was_meant_for_the_root(command, provider):
    flags = ["--sub-model", "openai:s", "--header", "X-Team: a", "--extra-body", '{"top_k": 7}', "--temperature", 1.5]
    with ModelServer(ASKS_ONCE) as server:
        command("ask", "How many?", "notes.txt", *at(server), *flags, "--sub-top-p", 0.5)
    assert list(map(shape, provider.requests)) == [{"top_p": 0.5}]


def test_judges_that_name_their_model_take_the_judge_flags(command, provider):
    Path("judges.py").write_text(JUDGES)
    ask = ["ask", "How many?", "notes.txt", "--model", "openai:m", "--top-p", 0.5, "--judge-header", "X-Team: j"]
    provider.replies = ["FINAL(3)", "1"]
    done = command(*ask, "--rubric", "judges.py:rubric", "--judge-reasoning-effort", "low", "--json")
    assert json.loads(done.stdout)["reward"] == 1
    sent = {request.model: shape(request) for request in provider.requests}
    assert sent == {"m": {"top_p": 0.5}, "named": {"reasoning_effort": "low", "x-team": "j"}, "built": {}}
    with pytest.raises(ConfigError, match="for one provider, and the rubric's judges use anthropic: and openai:"):
        command(*ask, "--rubric", "judges.py:mixed")
    assert "have no effect: --judge-top-p" in command("audit", "ExactMatchRubric", "--judge-top-p", 0.5).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sub-temperature", -1], "--sub-temperature must be a finite number of at least 0"),
        (["--top-p", 2], "--top-p must be a number above 0 and at most 1"),
        (["--request-timeout", 0], "--request-timeout must be a finite number above 0"),
        (["--extra-body", "{top_k: 1}"], "--extra-body takes one JSON object in single quotes"),
        (["--extra-body", "[1]"], "--extra-body takes one JSON object"),
        (["--header", "Bearer hunter2"], "--header takes a name, a colon and a value"),
        (["--header", "Bearer hunter2: x"], "Write it like X-Team"),
        (["--header", "X-Key: ${NOT_EXPORTED}"], "variable NOT_EXPORTED, which is not set"),
        (["--system-prompt", "."], "A system prompt is one text file"),
        (["--system-prompt", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_flag_is_named_and_a_header_is_never_quoted(command, provider, flags, message):
    with pytest.raises((ConfigError, InputError), match=message) as caught:
        command("ask", "How many?", "notes.txt", "--model", "openai:m", *flags)
    assert "hunter2" not in str(caught.value) and not provider.requests


def test_a_long_request_timeout_outlasts_the_runs_bound_and_retries_are_counted(command):
    with ModelServer(Response("Busy", status=503, headers={"Retry-After": "0"})) as server:
        flags = ["--request-timeout", 3600, "--max-retries", 1, "--trace", "run.jsonl"]
        assert command("ask", "How many?", "notes.txt", *at(server), *flags).exit_code == 1
    assert len(server.requests) == 2 and read_trace("run.jsonl").header["options"]["call_timeout_s"] > 3600


def test_serve_and_mcp_shape_their_one_model(command, provider, monkeypatch):
    def stop(options):
        client = options["sub_model"]
        raise InputError(repr((client.request_options.recorded(), client.timeout_s, options["call_timeout_s"])))

    monkeypatch.setattr("rlmenv.cli.serve.create_repl_app", lambda **options: stop(options))
    monkeypatch.setattr("rlmenv.cli.mcp.ReplPool", lambda paths, options, **_: stop(options))
    monkeypatch.setenv("LLM_MODEL", "")  # The command sets it.
    for start in (["serve", "--model"], ["mcp", "--sub-model"]):
        with pytest.raises(InputError) as caught:
            command(*start, "openai:m", "--no-thinking", "--request-timeout", 1000)
        assert str(caught.value) == "({'thinking': False}, 1000.0, 1300.0)"


@pytest.mark.parametrize(("model", "is_warned"), [("openai:gpt-6.1-terra", False), ("openai:unheard-of", True)])
def test_serve_asks_for_a_price_only_for_an_unknown_model(command, provider, monkeypatch, model, is_warned):
    monkeypatch.setattr("rlmenv.cli.serve.Server.run", lambda self, sockets: None)
    monkeypatch.setenv("LLM_MODEL", "")  # The command sets it.
    said = command("serve", "--port", 0, "--model", model, "--max-cost-usd", 1).stderr
    assert "Serving on" in said and ("set --price" in said) == is_warned


def test_a_resume_takes_the_recorded_settings_but_no_extra_body_unasked(command):
    flags = ["--reasoning-effort", "low", "--no-thinking", "--temperature", 1, "--header", "X-Token: tok-0a1b2c3d4e"]
    body = ["--extra-body", '{"top_k": 7}']
    with ModelServer([repl("x = 3"), repl("FINAL(x)")]) as server:
        command("ask", "How many?", "notes.txt", *at(server), *flags, *body, "--trace", "t", "--max-llm-calls", 1)
        resume = ["ask", "--resume", "t", *at(server), "--max-llm-calls", 5, "--temperature", 0]
        with pytest.raises(ConfigError, match=r"""Nothing was sent.* --extra-body '\{"top_k": 7\}'"""):
            command(*resume)
        done = command(*resume, *body)
    kept = {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}, "top_k": 7}
    assert (done.stdout, shape(server.requests[1])) == ("3\n", kept | {"temperature": 0})
    assert "As in the recorded run: --reasoning-effort low --no-thinking\n" in done.stderr
    assert "To send x-token again, add --header" in done.stderr and "0a1b2c3d4e" not in Path("t").read_text()


def test_a_run_from_python_is_resumed_with_its_settings(command):
    with ModelServer([repl("x = 3"), repl("FINAL(x)")]) as server:
        model = load_model("m", base_url=server.base_url, reasoning_effort="low", temperature=0.5)
        LocalRLMRunner(model, max_llm_calls=1).run("one two three", "How many?", trace="t")
        Path("rlmenv.toml").write_text('reasoning_effort = "high"\ntop_p = 0.5')
        command("ask", "--resume", "t", *at(server), "--max-llm-calls", 5)
    assert list(map(shape, server.requests)) == [{"reasoning_effort": "low", "temperature": 0.5}] * 2


@pytest.mark.parametrize(("quiet", "waits"), [(False, "Waiting 20 s\n"), (True, "")])
def test_a_clients_warning_is_one_printable_line(capsys, quiet, waits):
    with showing_model_warnings(quiet=quiet):
        logging.getLogger("rlmenv.llm.hosted").warning("%s was\nrejected", "\x1b[2J[bold]")
        logging.getLogger("rlmenv.llm.hosted").info("Retrying")
        logging.getLogger("rlmenv.llm.rate_limits").warning("Waiting 20 s")
    assert capsys.readouterr().err == f"\\x1b[2J[bold] was rejected\n{waits}"


def test_a_sub_model_on_the_responses_api_stays_at_the_roots_gateway(command, provider):
    answer = Response(body={"output": [{"type": "message", "content": [{"text": "3"}]}]})
    flags = ["--model", "openai:gpt-6-luna", "--sub-model", "responses:gpt-6-luna", "--header", "X-Team: a"]
    flags += ["--no-thinking", "--sub-reasoning-effort", "high"]
    with ModelServer([ASKS_ONCE[0], answer]) as gateway:
        assert command("ask", "How many?", "notes.txt", *flags, "--base-url", gateway.base_url).stdout == "3\n"
    sub = gateway.requests[1]
    assert (sub.headers["x-team"], sub.body["reasoning"], provider.requests) == ("a", {"effort": "high"}, [])
