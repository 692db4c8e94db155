import pytest

from rlmenv import ConfigError, LLMJudge, LocalRLMRunner, REPLRubric, load_model, read_trace, replay_trace
from rlmenv.eval import evaluate
from rlmenv.eval.plan import Rules, describe_settings
from rlmenv.rubrics.fingerprint import changed_parts, fingerprint
from rlmenv.runner.runner import make_setup
from rlmenv.tasks import load_tasks
from tests.eval.support import SOLUTION, write_tasks
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl


def model_at(server, **options):
    return load_model("m", base_url=server.base_url, **options)


def stored_in(folder):
    return "".join(path.read_text() for path in folder.rglob("*") if path.is_file())


def test_a_folder_is_resumed_only_under_the_options_that_shape_its_replies(tmp_path):
    tasks, low = write_tasks(tmp_path, 1), {"reasoning_effort": "low", "headers": {"X-Key": "first-0a1b2c"}}
    with ModelServer(SOLUTION) as server:

        def run(out, sub_model=None, **options):
            return evaluate(tasks, model_at(server, **options), out=tmp_path / out, sub_model=sub_model, traces=False)

        run("low", **low)
        run("unset")
        assert run("low", **low | {"headers": {"x-key": "second"}}, timeout_s=5, max_retries=0).scored == 1
        with pytest.raises(ConfigError, match=r"settings: reasoning_effort was 'low' and is now None\. "):
            run("low", headers=low["headers"])
        with pytest.raises(ConfigError, match=r"settings: thinking was None and is now False\. "):
            run("unset", thinking=False)
        with pytest.raises(ConfigError, match=r"settings: sub_extra_body was None and is now \{'top_k': 7\}\. "):
            run("unset", model_at(server, extra_body={"top_k": 7}))
    assert len(server.requests) == 2 and "first-0a1b2c" not in stored_in(tmp_path / "low")
    assert "thinking" not in (tmp_path / "unset" / "evaluation.json").read_text()


async def test_a_price_from_the_catalog_is_no_part_of_a_folders_settings(tmp_path):
    tasks = load_tasks(write_tasks(tmp_path, 1))
    with ModelServer() as server:
        model = load_model("openai:gpt-6.1-terra", base_url=server.base_url, api_key="test-key")
        await model.prepare()
    settings = describe_settings(
        tasks, make_setup(model, {"sub_price": (1, 2)}), Rules(("rlm",), 1, 0, None, None, 0, None)
    )
    assert model.price.input > 0 and (settings["price"], settings["sub_price"]) == (None, [1, 2])


def test_a_header_that_an_error_echoes_is_not_stored(tmp_path):
    def reply(request):
        if "x-route" not in request.headers:
            return SOLUTION
        return Response(f"Bad route {request.headers['x-route']}", status=400)

    with ModelServer(reply) as server:
        judge = LLMJudge("{answer}", model_at(server, headers={"X-Route": "judge-0a1b2c3d"}))
        options = {"out": tmp_path / "out", "rubric": REPLRubric(outcome=judge), "retries": 0}
        assert evaluate(write_tasks(tmp_path, 1), model_at(server), **options).errors == 1
    assert "Bad route" in (stored := stored_in(tmp_path / "out")) and "0a1b2c3d" not in stored


def test_a_trace_has_the_options_and_hides_a_key_but_not_a_teams_name(tmp_path):
    headers = {"X-Team": "research-team-7", "Authorization": "Bearer tok-0a1b2c3d4e5f"}
    replies = [repl("print(llm_query('a'))"), Response("No route for research-team-7", status=400)]
    with ModelServer([*replies, "tok-0a1b2c3d4e5f\n" + repl("FINAL(context)")]) as server:
        model = model_at(server, top_p=0.5, temperature=0, headers=headers)
        LocalRLMRunner(model).run("research-team-7", "Which team?", trace=tmp_path / "run")
    recorded = {"max_tokens": 8192, "temperature": 0, "top_p": 0.5, "headers": ["authorization", "x-team"]}
    header, stored = read_trace(tmp_path / "run").header, stored_in(tmp_path)
    assert header["request_options"] == header["sub_request_options"] == recorded
    assert "0a1b2c3d4e5f" not in stored and "No route for" in stored and "for research" not in stored
    assert replay_trace(tmp_path / "run").final_answer == "research-team-7"


def test_a_judges_fingerprint_has_the_options_that_are_set():
    def parts(**options):
        return fingerprint(LLMJudge("{answer}", load_model("m", base_url="http://127.0.0.1:1", **options)))

    of_client = {name.rpartition(".")[2] for name in parts() if name.startswith("rubric._client.")}
    assert of_client == {"model", "temperature", "max_tokens", "system_prompt"}  # As stored folders have it.
    assert changed_parts(parts(), parts(thinking=False)) == ["rubric._client"]
    efforts = (parts(reasoning_effort=effort) for effort in ("low", "high"))
    assert changed_parts(*efforts) == ["rubric._client.reasoning_effort"]
    assert parts(headers={"X-Key": "old"}) == parts(headers={"X-Key": "new"}, timeout_s=5, max_retries=0)


async def test_a_price_that_a_judge_was_given_beats_the_reported_cost():
    with ModelServer(Response("1", input_tokens=1000, output_tokens=100, cost=5)) as server:
        judges = [LLMJudge("Rate it.", model_at(server), price=price) for price in ((1, 10), None)]
        assert [(await judge.evaluate(None, None)).usage.cost_usd for judge in judges] == [0.002, 5]
