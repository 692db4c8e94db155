"""An evaluation with a rubric of the user's: what it sees, what it spends, and when its folder may be resumed."""

import csv
import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from rlmenv import (
    ChecklistJudge,
    ConfigError,
    LLMClient,
    LLMJudge,
    NumericRubric,
    Price,
    REPLRubric,
    Rubric,
    load_model,
)
from rlmenv.eval import compare, evaluate, formatting, read_summary
from rlmenv.eval.plan import Rules, describe_settings
from rlmenv.rubrics.loading import load_rubric
from rlmenv.runner.runner import make_setup
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.tasks.taskset import first_release_fingerprint
from tests.eval.support import SOLUTION, results_in, solver, write_tasks
from tests.rubrics.parts import Scripted
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl

QUICK = {"methods": "plain", "traces": False}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("rlmenv.eval.evaluation.render_report", lambda folder, summary: "")


def defined(source):
    exec(source, names := {})
    return names["score"]


def test_a_changed_function_is_refused_with_the_part_and_the_fix(tmp_path, out):
    options = {"tasks": write_tasks(tmp_path, 1), "model": solver, "out": out, **QUICK}
    source = "PAY = 1.0\ndef score(action, observation): return PAY"
    evaluate(rubric=defined(source), **options)
    with pytest.raises(ConfigError, match=r"rubric has changed \(score\.PAY\).*choose another folder"):
        evaluate(rubric=defined(source.replace("1.0", "0.0")), **options)
    with pytest.raises(ConfigError, match="rubric was"):
        evaluate(**options)
    assert evaluate(rubric=defined(f"# Pays.\n{source}"), **options).mean_reward == 1


def test_a_file_that_is_edited_within_a_second_is_read_again(tmp_path, out, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    for reward in (1, 2):
        (tmp_path / "reward.py").write_text(f"def score(action, observation): return {reward}")
        assert load_rubric(f"{tmp_path}/reward.py:score")(None, None) == reward


def test_counters_and_caches_do_not_bar_a_resume_but_the_values_beside_them_do(tmp_path, out):
    seen, cache, state, calls = [], {}, {"calls": 0, "pay": 1.0}, 0

    class Counting(Rubric):
        shared_attributes = ("by_answer",)
        scored = 0

        def __init__(self):
            self.by_answer, self.calls = Counter(), 0

        def forward(self, action, observation):
            nonlocal calls
            calls, self.calls, Counting.scored = calls + 1, self.calls + 1, Counting.scored + 1
            seen.append(observation)
            state["calls"] += 1
            self.by_answer[action.final_answer] += 1
            return cache.setdefault(len(seen), state["pay"])

    options = {"tasks": write_tasks(tmp_path, 2), "model": solver, **QUICK}
    evaluate(rubric=(rubric := Counting()), out=out, **options)
    evaluate(rubric=rubric, **options)
    for again in (rubric, Counting()):
        assert (evaluate(rubric=again, out=out, **options).mean_reward, calls) == (1, 4)
    state["pay"] = 0.5
    with pytest.raises(ConfigError, match=r"state\[pay\]"):
        evaluate(rubric=rubric, out=out, **options)


def test_a_rubric_sees_all_metadata_and_a_change_in_it_is_refused(tmp_path, out):
    def run(points):
        task = replace(load_tasks(write_tasks(tmp_path, 1))[0], metadata={"notes": "x" * 5000, "points": points})
        return evaluate([task], solver, out=out, rubric=lambda a, o, task: sum(task.metadata["points"]), **QUICK)

    assert run([0.25, 0.5]).mean_reward == 0.75
    with pytest.raises(ConfigError, match="metadata differs"):
        run([0.25])


def test_a_folder_with_no_fingerprint_resumes_and_is_bound_from_then_on(tmp_path, out):
    options = {"tasks": write_tasks(tmp_path, 1), "model": solver, "out": out, **QUICK}
    evaluate(rubric=defined("def score(a, o): return 1"), **options)
    header = json.loads((out / "evaluation.json").read_text())
    del header["rubric_fingerprint"]
    (out / "evaluation.json").write_text(json.dumps(header))
    assert evaluate(rubric=defined("def score(a, o): return 1"), **options).usage.calls == 1
    with pytest.raises(ConfigError, match="rubric has changed"):
        evaluate(rubric=defined("def score(a, o): return 0"), **options)


def test_an_earlier_releases_scores_are_kept_and_flagged(out):
    summary = read_summary(shutil.copytree(Path(__file__).with_name("version_1"), out))
    assert (summary.outdated, summary.mean_total_reward) == (6, None)
    assert summary.by_method["rlm"].strict_mean_reward == pytest.approx((1 - 0.1 - 0.1) / 3)
    assert "evaluate into a new folder" in formatting.warnings(summary)[-1]


def test_judges_spend_is_apart_from_the_models_and_includes_failed_attempts(tmp_path, out):
    verdict = Response("1", input_tokens=90, output_tokens=10)
    unreadable = replace(verdict, text="Hm.")
    with ModelServer([unreadable, unreadable, verdict]) as server:  # The second is the check on an honest answer.
        judge = LLMJudge("{answer}", load_model("judge", base_url=server.base_url, price=Price(1000, 1000)))
        summary = evaluate(write_tasks(tmp_path, 1), solver, out=out, rubric=judge, **QUICK)
    assert (summary.mean_reward, summary.failed_attempts, summary.usage.calls, summary.forfeits) == (1, 1, 2, 0)
    assert results_in(out)[0].judge_usage.total_tokens == summary.judge_usage.total_tokens == 300
    assert formatting.totals(summary).endswith("Judges, besides: 3 calls, 300 tokens, cost $0.30.")


@pytest.mark.parametrize(
    ("rubric", "stored"),
    [
        (REPLRubric(), "REPLRubric ea276b04"),
        (NumericRubric(), "NumericRubric 255ee414"),
        (LLMJudge("{answer}", LLMClient()), "LLMJudge 9c3b5192"),
    ],
)
def test_a_built_in_rubric_keeps_the_name_that_the_first_release_stored(tmp_path, rubric, stored):
    rules = Rules(("rlm",), 1, 0, None, None, 0, rubric)
    assert describe_settings(load_tasks(write_tasks(tmp_path, 1)), make_setup(solver, {}), rules)["rubric"] == stored


@pytest.mark.parametrize("answer", [["110"], "100 + 10 = 110\n#### 110"])
def test_a_first_release_folder_resumes_although_its_answers_shape_now_chooses_the_metric(tmp_path, out, answer):
    (path := tmp_path / "t.jsonl").write_text(json.dumps({"question": "Sum?", "context": "110", "answer": answer}))
    evaluate(load_tasks(path, metric="exact"), lambda messages: "110", out=out, **QUICK)
    header = json.loads((out / "evaluation.json").read_text())
    del header["settings"]["task_metadata"]
    (out / "evaluation.json").write_text(json.dumps(header))
    assert load_tasks(path)[0].metric != "exact"
    with pytest.raises(ConfigError, match="the tasks differ"):
        evaluate(load_tasks(path, metric="fuzzy"), lambda messages: "110", out=out, **QUICK)
    for _ in range(2):
        assert evaluate(path, lambda messages: "110", out=out, **QUICK).usage.calls == 1


@pytest.mark.parametrize("row", ["3,5;", '"[""a"",""b""]";', '"[""a"",""b""]";token_f1', "3.5;numeric"])
def test_a_task_keeps_the_fingerprint_that_the_first_release_gave_it(tmp_path, row):
    (path := tmp_path / "t.csv").write_text(f"question;context;answer;metric\nQ?;c;{row}\n")
    [task] = tasks = load_tasks(path)
    answer, metric = next(csv.reader([row], delimiter=";"))
    as_written = TaskSpec("1", "Q?", answer, task.context_source, metric or "exact")
    assert first_release_fingerprint(tasks) == TaskSet.of("t", [as_written]).fingerprint


def checklist_tasks(path, *criteria):
    rows = [{"question": "Why?", "context": "c", "answer": "x", "criteria": each} for each in criteria]
    path.write_text(json.dumps(rows))
    return path


def test_a_task_with_no_criteria_is_refused_before_any_call(tmp_path):
    model, rubric = Script("x"), REPLRubric(ChecklistJudge(Scripted("yes")))
    with pytest.raises(ConfigError, match="the task '2' has none"):
        evaluate(checklist_tasks(tmp_path / "t.json", ["Short"], None), model, out=tmp_path / "o", rubric=rubric)
    assert not (tmp_path / "o").exists()


def test_other_criteria_give_no_winner(tmp_path):
    def score(action, observation, task):
        return task.metadata["criteria"] == ["Easy"]

    for name in ("Easy", "Hard"):
        tasks = checklist_tasks(tmp_path / "t.json", *[[name]] * 8)
        evaluate(tasks, lambda messages: "x", out=tmp_path / name, rubric=score, **QUICK)
    found = compare(tmp_path / "Easy", tmp_path / "Hard")
    assert found.winner is None and "metadata" in found.verdict


def test_step_rewards_are_kept_beside_the_reward(tmp_path, out):
    summary = evaluate(write_tasks(tmp_path, 1), lambda m: SOLUTION if len(m) > 2 else repl("1 / 0"), out=out)
    [result] = results_in(out)
    assert (result.reward, result.total_reward, summary.mean_total_reward, summary.outdated) == (1, 0.95, 0.95, 0)
    assert ["Mean with step rewards", "0.950"] in formatting.table_by_method(summary)
