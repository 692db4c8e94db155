"""The first release's traces and evaluation folder open whole, and resume without paying twice."""

import json
import shutil
from pathlib import Path

import pytest

import rlmenv
from rlmenv import read_trace, replay_trace, rescore_trace
from rlmenv.eval import read_results, read_summary
from rlmenv.viewer import write_view
from tests.release_1.runs import ANSWER, CELLS, CONTEXT, Guesser, evaluation, runner
from tests.support.traces import Plan, read_whole

HERE = Path(__file__).parent


def test_a_finished_trace_opens_whole(tmp_path):
    trace = read_whole(HERE / "finished.jsonl")
    assert len(trace.events) == len((HERE / "finished.jsonl").read_bytes().splitlines()) - 2
    assert (trace.stored_context(), trace.ending("q1").final_answer, trace.usage.calls) == (CONTEXT, ANSWER, 11)
    assert replay_trace(trace).matches
    assert rescore_trace(trace).reward == 1.0
    assert ANSWER in write_view(trace.path, tmp_path / "view.html").read_text()


def test_a_finished_trace_resumes_for_nothing(tmp_path):
    model, measured = Plan(**CELLS), []
    result = runner(model, measured).resume(shutil.copy(HERE / "finished.jsonl", tmp_path))
    assert (result.final_answer, result.reward, result.usage.calls) == (ANSWER, 1.0, 11)
    assert (model.answered, measured) == ([], [])
    assert [child.prompt_preview for child in result.child_traces] == ["kid one"]


def test_an_unfinished_trace_pays_only_for_what_it_lacks(tmp_path):
    path = shutil.copy(HERE / "unfinished.jsonl", tmp_path)
    assert read_trace(path).cut_off
    model, measured = Plan(**CELLS), []
    result = runner(model, measured).resume(path)
    assert (result.final_answer, result.reward) == (ANSWER, 1.0)
    assert (model.answered, measured) == (["c", "root:4"], [])
    assert read_whole(path).usage == result.usage
    assert replay_trace(path).matches


def test_failures_get_the_kinds_that_a_resume_needs():
    trace = read_trace(HERE / "unfinished.jsonl")
    kinds = [(type(event).__name__, event.failure) for event in trace.events if getattr(event, "failure", None)]
    assert kinds == [
        ("CellFinished", "unknown"),
        ("StepFinished", "step_timeout"),
        ("SubcallFailed", "batch_limit"),
        ("CallFinished", "unknown"),
        ("SubcallFailed", "unknown"),
    ]


def test_a_half_done_evaluation_runs_only_its_other_half(tmp_path):
    out = shutil.copytree(HERE / "evaluation", tmp_path / "out")
    stored = list(read_results(out))
    assert (len(stored), read_summary(out).missing) == (4, 4)
    assert all(read_whole(out / result.trace).ending("q1").final_answer == "7" for result in stored)

    model = Guesser()
    summary = evaluation(model, out)
    assert (summary.episodes, summary.missing, len(model.prompts)) == (8, 0, 4)
    assert list(read_results(out))[:4] == stored


@pytest.mark.parametrize(("name", "former"), json.loads((HERE / "prompts.json").read_text()).items(), ids=range(4))
def test_a_stored_built_in_prompt_is_still_known_as_one(tmp_path, name, former):
    evaluation(Guesser(), tmp_path, system_prompt=former)
    model, today = Guesser(), getattr(rlmenv, name)
    assert (evaluation(model, tmp_path, system_prompt=today).episodes, model.prompts) == (8, [])
    then, now = (rlmenv.Prompter("", "q", system_prompt=prompt) for prompt in (former, today))
    assert then.messages[1:] == now.messages[1:]
