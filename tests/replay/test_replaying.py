import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlmenv import (
    FuzzyMatchRubric,
    LocalRLMRunner,
    REPLRubric,
    Rubric,
    TraceFile,
    Usage,
    load_context,
    replay_trace,
    rescore_trace,
)
from rlmenv.viewer import write_view
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl
from tests.support.traces import Plan, name_of, read_whole

VERSION_1 = Path(__file__).with_name("version-1.jsonl")


def record(tmp_path, options=None, **cells):
    return LocalRLMRunner(Plan(**cells), **options or {}).run("text", "root", trace=tmp_path).trace_path


def test_a_version_1_trace_opens_replays_rescores_and_resumes(tmp_path):
    """Never write this file again: it stands for the traces that users have stored."""
    answer = "A B C D X! Y!"
    assert read_whole(VERSION_1).usage.calls == 15
    replay = replay_trace(VERSION_1)
    assert (replay.divergence, replay.final_answer, replay.cells, replay.reward) == (None, answer, 7, 1.0)
    assert rescore_trace(VERSION_1, expected_answer="another").reward == 0.0
    (tmp_path / "copy").write_bytes(VERSION_1.read_bytes())
    assert LocalRLMRunner(pytest.fail, tools={"shout": pytest.fail}).resume(tmp_path / "copy").final_answer == answer


def test_randomness_hashing_addresses_errors_and_typed_children_replay(tmp_path):
    cells = [
        "import random\nprint(random.random(), set('abcdef'), hash('a'), object())\n1 / 0",
        "print(rlm_query('kid', context=[1], output_type=int) + 1)\nFINAL(random.random())",
    ]
    replay = replay_trace(record(tmp_path, root=cells, kid=["import random\nFINAL(random.randrange(10**9))"]))
    assert (replay.divergence, replay.cells, replay.usage.calls) == (None, 3, 3)


@pytest.mark.parametrize(
    ("code", "what"),
    [
        ("print('same')\nprint(time.time_ns())", "Its output differs at line 2."),
        ("llm_query(str(time.time_ns()))", "It makes a sub-call that is not in the trace."),
        ("note(time.time_ns())", "It makes a tool call that is not in the trace."),
        ("answer.update(content=time.time_ns(), ready=True)", "Its answer differs."),
    ],
)
def test_the_first_divergence_is_found_inside_a_child(tmp_path, code, what):
    root = ["import time\nprint(rlm_query('kid', context=''), time.time_ns())", "FINAL(1)"]
    path = record(tmp_path, {"tools": {"note": lambda _: 1}}, root=root, kid=["import time", code, "FINAL(1)"])
    replay = replay_trace(path)
    assert (replay.divergence.where, replay.divergence.what) == ("q1.t1.c1.s1.t2.c1", what)
    assert (replay.divergence.code, replay.final_answer) == (code, None)


def test_refusals_failures_and_timeouts_come_out_the_same(tmp_path):
    root = ["print(rlm_query('kid', context=''), llm_query_batched(list('abcdefgh')))", "FINAL(1)"]
    plan = Plan(down=["b"], root=root)

    async def model(messages):
        return await (asyncio.Event().wait() if name_of(messages) == "kid:1" else plan(messages))

    # The deadline has always passed when the child first waits, however fast or slow the machine is.
    result = LocalRLMRunner(model, max_llm_calls=7, per_child_timeout_s=1e-9).run("", "root", trace=tmp_path)
    assert all(text in result.messages[3]["content"] for text in ("child timeout", "is down", "max_llm_calls"))
    assert replay_trace(result.trace_path).final_answer == "1"


def test_a_changed_input_is_reported_but_the_trace_itself_is_no_change(tmp_path):
    (tmp_path / "notes.txt").write_text("one")
    target = TraceFile(tmp_path / "run.jsonl", paths=tmp_path)
    LocalRLMRunner(Plan(root=["FINAL(len(context))"])).run(load_context(tmp_path), "root", trace=target)
    assert replay_trace(target.path).matches
    (tmp_path / "notes.txt").write_text("two")
    replay = replay_trace(target.path)
    assert (replay.divergence.where, replay.cells) == ("input", 0) and "has changed" in replay.divergence.what


def test_a_trace_cannot_loosen_the_sandbox(tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "file").write_text("hidden")
    path = record(tmp_path, {"readable_paths": [private]}, root=[f"FINAL(open({str(private / 'file')!r}).read())"])
    header, rest = path.read_text().split("\n", 1)
    loosened = json.loads(header)
    loosened["options"]["isolation"] = "none"
    path.write_text(f"{json.dumps(loosened)}\n{rest}")
    assert "PermissionError" in replay_trace(path).divergence.replayed
    assert replay_trace(path, readable_paths=[private]).final_answer == "hidden"


@pytest.mark.parametrize("last", [repl("FINAL('in Paris')"), "FINAL(in Paris)", "No idea."])
def test_rescoring_shows_a_rubric_what_the_run_showed_it(tmp_path, last):
    def watch(action, observation):
        seen.append((action, observation.model_dump(exclude={"context_preview", "available_variables"})))
        seen[-1][1]["result"]["locals_snapshot"].pop("context", None)
        return observation.iteration

    seen = []
    runner = LocalRLMRunner(Script(repl("x = 1\nprint(x)\n1 / 0"), last), max_iterations=2, rubric=watch)
    result = runner.run("text", "q", expected_answer="Paris", trace=TraceFile(tmp_path, source="gone"))
    assert rescore_trace(result.trace_path, watch).reward == result.reward
    assert len(seen) == 4 and seen[:2] == seen[2:]
    fuzzy = rescore_trace(result.trace_path, REPLRubric(outcome=FuzzyMatchRubric()))
    assert [score.value for score in fuzzy.steps] == [-0.05, 0.5 if "FINAL" in last else -0.1]


def test_a_run_whose_rubric_failed_can_be_scored_later(tmp_path):
    class Broken(Rubric):
        def forward(self, action, observation):
            raise KeyError("oops")

    with pytest.raises(KeyError):
        LocalRLMRunner(Plan(root=["FINAL(7)"]), rubric=Broken()).run("", "root", trace=tmp_path / "run")
    assert rescore_trace(tmp_path / "run", expected_answer="7").reward == 1.0
    assert read_whole(tmp_path / "run").usage != Usage()


def test_printing_a_credential_is_no_divergence_and_a_divergence_shows_none(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "env-8c9d0e1f")
    context, target = f"TOKEN={secret}", TraceFile(tmp_path, source="settings")
    same, other = (
        LocalRLMRunner(Plan(root=[code])).run(context, "root", trace=target).trace_path
        for code in ("print(context)\nFINAL(context)", "import time\nprint(context, time.time_ns())\nFINAL(1)")
    )
    assert secret not in str(replay_trace(other, context=context).divergence)
    assert replay_trace(same, context=context).divergence is None
    monkeypatch.delenv("SERVICE_TOKEN")
    assert replay_trace(same, context=context).divergence is None


def test_a_typed_subcall_whose_first_reply_was_cut_off_replays(tmp_path):
    replies = [repl("FINAL(rlm_query('n', output_type=int))"), Response("Well, the", truncated=True), "7"]
    with ModelServer(replies) as server:
        result = LocalRLMRunner("m", base_url=server.base_url, max_depth=1).run("", "q", trace=tmp_path)
    assert (result.final_answer, replay_trace(result.trace_path).divergence) == ("7", None)


@pytest.mark.parametrize("damage", ["another answer", "a missing line"])
def test_an_answer_that_no_step_gave_does_not_match(tmp_path, damage):
    path = record(tmp_path, root=["x = 41", "FINAL(x)"])
    lines = path.read_text().splitlines(keepends=True)
    if damage == "another answer":
        lines[-1] = lines[-1].replace('"final_answer":"41"', '"final_answer":"42"')
    else:
        lines.remove(next(line for line in lines if "cell_finished" in line))
    path.write_text("".join(lines))
    assert replay_trace(path).divergence.what == "None of its steps gives its answer."


def test_a_timeout_that_the_code_raised_itself_hides_no_divergence(tmp_path):
    path = record(tmp_path, root=["import time\nprint(time.time_ns())\nraise TimeoutError('mine')", "FINAL(1)"])
    assert replay_trace(path).divergence.what == "Its output differs at line 1."


@pytest.mark.parametrize("page", ["its view", "part of the input"])
def test_a_page_beside_a_trace_in_its_input_folder_is_no_change(tmp_path, page):
    (tmp_path / ("notes.txt" if page == "its view" else "run.html")).write_text("one")
    target = TraceFile(tmp_path / "run.jsonl", paths=tmp_path)
    LocalRLMRunner(Plan(root=["FINAL(len(context))"])).run(load_context(tmp_path), "root", trace=target)
    if page == "its view":
        write_view(target.path)
    assert replay_trace(target.path).final_answer == "1"


@pytest.mark.parametrize(("call", "id"), [("note(1)", "f1"), ("llm_query('a')", "s1")])
def test_a_call_that_is_no_longer_made_is_a_divergence(tmp_path, call, id):
    path = record(tmp_path, {"tools": {"note": lambda _: 1}}, root=[f"if 1 < 2: {call}\nFINAL(1)"])
    path.write_text(path.read_text().replace("1 < 2", "1 > 2"))
    assert replay_trace(path).divergence.what == f"It no longer makes the call q1.t1.c1.{id}."


def test_an_answering_turn_may_make_calls_after_an_earlier_turn_did(tmp_path):
    root = ["parts = llm_query_batched(['a', 'b'])", "FINAL(llm_query(note(''.join(parts))))"]
    replay = replay_trace(record(tmp_path, {"tools": {"note": lambda text: f"{text}c"}}, root=root))
    assert (replay.divergence, replay.final_answer) == (None, "ABC")


def test_the_runner_starts_without_the_tasks():
    code = "import sys; from rlmenv import LocalRLMRunner; sys.exit('rlmenv.tasks' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_trace_of_version_0_1_replays_with_the_passages_that_it_was_given(tmp_path):
    text = f"A whale.{' ' * 600}" * 7000 + "Whale, whale, whale."
    cells = Script(repl("FINAL(find_passages('whale', 1)[0])"))
    path = LocalRLMRunner(cells).run(text, "Find it.", trace=tmp_path).trace_path
    recorded = path.read_text()
    assert replay_trace(path, context=text).final_answer == "A whale."

    # That version scored every window, and so gave the last one.
    header, _, events = recorded.partition("\n")
    events = events.replace("A whale.", "Whale, whale, whale.")
    path.write_text(json.dumps(json.loads(header) | {"rlmenv": "0.1.0"}) + "\n" + events)
    assert replay_trace(path, context=text).final_answer == "Whale, whale, whale."
