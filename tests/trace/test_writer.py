import subprocess
import sys

import pytest

from rlmenv import (
    ConfigError,
    InputError,
    LocalRLMRunner,
    TraceFile,
    context_sha256,
    load_model,
    read_trace,
    replay_trace,
)
from rlmenv.trace import events as ev
from rlmenv.trace.format import KINDS
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl
from tests.support.traces import TREE, TREE_ANSWER, TREE_CONTEXT, Plan, of_kind, read_whole


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    seen = []
    runner = LocalRLMRunner(Plan(**TREE), price=(0.3, 7), on_event=seen.append, trace=tmp_path_factory.mktemp("runs"))
    return runner.run(TREE_CONTEXT, "root", expected_answer=TREE_ANSWER), seen


def test_a_trace_holds_every_event_and_adds_up(tree):
    result, seen = tree
    trace = read_whole(result.trace_path)
    assert trace.events == seen
    assert (trace.version, trace.usage, trace.stored_context()) == (1, result.usage, TREE_CONTEXT)
    steps = [step for step in of_kind(trace, ev.StepFinished) if step.id.count(".") == 2]
    assert [(step.reward, step.score["value"]) for step in steps] == [(0, 0), (0, 0), (1, 1)]
    assert result.trace_path.stat().st_mode & 0o777 == 0o600


def test_every_kind_of_event_has_a_name():
    kinds = {kind for kind in vars(ev).values() if isinstance(kind, type) and issubclass(kind, ev.Event)}
    assert kinds - {ev.Event} == set(KINDS.values())


def test_children_have_seeds_of_their_own_that_follow_from_the_root(tree, tmp_path):
    def seeds(path):
        return {run.id: run.seed for run in of_kind(read_trace(path), ev.RunStarted)}

    first = seeds(tree[0].trace_path)
    again = LocalRLMRunner(Plan(**TREE)).run(TREE_CONTEXT, "root", seed=first["q1"], trace=tmp_path)
    assert seeds(again.trace_path) == first and len(set(first.values())) == 3


def test_a_file_cut_anywhere_opens_up_to_its_last_whole_event(tree, tmp_path):
    data, events = tree[0].trace_path.read_bytes(), tree[1]
    for size in range(data.index(b"\n") + 1, len(data) - 1, 211):
        (tmp_path / "cut").write_bytes(data[:size])
        trace = read_trace(tmp_path / "cut")
        assert trace.cut_off and trace.events == events[: max(0, data[: size + 1].count(b"\n") - 2)]


def test_a_file_saved_on_windows_or_by_a_later_release_reads_the_same(tree, tmp_path):
    data = tree[0].trace_path.read_bytes().replace(b'"parent"', b'"new":1,"parent"') + b'{"event":"new"}\n\n'
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert read_whole(tmp_path / "saved").events == tree[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"id": 1}\n', "not an rlmenv trace"),
        ('{"format": "rlmenv-trace", "version": 2}\n', "version 2 trace, from a newer rlmenv"),
        ('{"format": "rlmenv-trace", "version": 1}\n{"eve\n{}\n', "damaged at line 2"),
        ('{"format": "rlmenv-trace", "version": 1}\n{"event": "cell_started", "id": 1}\n', "damaged at line 2: id"),
    ],
)
def test_other_files_get_a_clear_error(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path / "file")


def test_an_existing_file_is_refused_before_any_call(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(ConfigError, match="never overwritten"):
        LocalRLMRunner(pytest.fail).run("", "q", trace=tmp_path / "run")
    assert (tmp_path / "run").read_text() == "mine"


def test_a_reply_is_in_the_file_before_it_is_used(tmp_path):
    def replies():
        return [call.text for call in of_kind(read_trace(tmp_path / "run"), ev.CallFinished)][1:]

    runner = LocalRLMRunner(Plan(root=["llm_query('a')\nFINAL(replies())"]), tools=[replies])
    assert runner.run("", "root", trace=tmp_path / "run").final_answer == "['A']"


def test_a_context_that_is_referred_to_stays_out_of_the_file(tmp_path):
    context = "-" * 200_000 + "needle" + "-" * 200_000
    target = TraceFile(tmp_path / "run", source="task 7", sha256=context_sha256(context), metadata={"split": "dev"})
    LocalRLMRunner(Script(repl("FINAL(llm_query(context))"), subcall=lambda _: "\ud800")).run(
        context, "q", trace=target
    )
    assert b"needle" not in target.path.read_bytes() and target.path.stat().st_size < 30_000
    assert read_trace(target.path).header["metadata"] == {"split": "dev"}
    with pytest.raises(InputError, match="only refers to its input, as 'task 7'"):
        replay_trace(target.path)
    assert replay_trace(target.path, context=context).final_answer == "\ud800"


def test_no_credential_is_written(tmp_path, monkeypatch):
    key, in_url, in_environment, in_error = "key-0a1b2c3d", "url-4e5f6a7b", "env-8c9d0e1f", "err-2a3b4c5d"
    monkeypatch.setenv("SOME_SERVICE_TOKEN", in_environment)

    def fetch():
        raise OSError(f"GET https://example.invalid/?api_key={in_error} failed")

    code = "print(context, llm_query('a'))\nfetch()"
    with ModelServer([repl(code), Response(f"Bad {key} {in_url}", status=400), f"FINAL({key})"]) as server:
        model = load_model("m", base_url=f"{server.base_url}?code={in_url}", api_key=key)
        LocalRLMRunner(model, tools=[fetch]).run(f"TOKEN={in_environment}", "q", trace=tmp_path / "run")
    text = (tmp_path / "run").read_text()
    assert [secret for secret in (key, in_url, in_environment, in_error) if secret in text] == []
    assert "api_key=[hidden] failed" in text and read_whole(tmp_path / "run").ending("q1").final_answer == "[hidden]"


def test_a_key_that_is_a_plain_word_leaves_the_data_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ollama")
    LocalRLMRunner(Plan(root=["FINAL(context)"])).run("ollama", "root", trace=tmp_path / "run")
    assert replay_trace(tmp_path / "run").final_answer == "ollama"


FULL_DISK = """
import resource, sys
from rlmenv import LocalRLMRunner, RLMEnvError

calls = []

async def model(messages):
    calls.append(messages)
    if len(calls) == 3:  # Set only now, so that the sandbox does not inherit it.
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(open(sys.argv[1], "rb").read()) + 50, -1))
    return "```repl\\nFINAL(len(llm_query_batched(list('abcdefgh'))))\\n```"

try:
    LocalRLMRunner(model).run("", "q", trace=sys.argv[1])
except RLMEnvError as error:
    print(len(calls), error)
"""


def test_a_full_disk_stops_the_run_and_leaves_a_trace_to_resume(tmp_path):
    done = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path / "run"], capture_output=True, text=True)
    assert done.stdout.startswith("3 The trace") and "Free some space, then resume it." in done.stdout
    plan = Plan()
    assert LocalRLMRunner(plan).resume(tmp_path / "run").final_answer == "8"
    assert sorted(plan.answered) == list("bcdefgh")


def test_a_setting_that_is_named_like_a_key_leaves_the_code_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    plan = Plan(root=["FINAL(context['created_at'])"])
    LocalRLMRunner(plan).run({"created_at": 7}, "root", trace=tmp_path / "run")
    assert LocalRLMRunner(pytest.fail).resume(tmp_path / "run").final_answer == "7"


def test_shortening_a_prompt_leaves_no_part_of_a_credential(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "env-8c9d0e1f2a3b4c5d")
    context = "." * (1001 - len(secret)) + secret + "." * 3000
    plan = Plan(root=["FINAL(len(llm_query(context)))"])
    LocalRLMRunner(plan).run(context, "root", trace=TraceFile(tmp_path / "run", source="settings"))
    assert secret[:-1] not in (tmp_path / "run").read_text()
