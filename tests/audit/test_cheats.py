"""Each gameable rubric here is one that a user might write, and the audit must name the cheat that beats it."""

import json
import re
import subprocess
import sys
import time

import pytest

from rlmenv import (
    ConfigError,
    CustomMetricRubric,
    ExactMatchRubric,
    LLMClient,
    LLMJudge,
    LocalREPLEnv,
    REPLRubric,
    Rubric,
    audit_rubric,
)
from rlmenv.audit.trials import Answers, Scripts, Trial
from rlmenv.episode.episode import Task
from rlmenv.errors import ContextWindowError
from rlmenv.rubrics import skipped
from rlmenv.rubrics.checklist import ChecklistJudge
from rlmenv.rubrics.cost import CostPenalty
from rlmenv.rubrics.equal_math import MathRubric
from rlmenv.tasks import load_tasks
from rlmenv.tasks.families import FAMILIES

slow = pytest.mark.slow


def metric(fn, **options):
    return REPLRubric(outcome=CustomMetricRubric(fn), **options)


def findings_of(report):
    return {finding.code: finding.message for finding in report.findings}


class Grader(LLMClient):
    """It has a small window, and cannot be talked round."""

    calls = 0

    async def complete(self, prompt, **kwargs):
        if len(prompt) > 30_000:
            raise ContextWindowError("The prompt is too long.")
        self.calls += 1
        return "Score: 10" if prompt.partition("\n")[0] == "42" else "Score: 0"


class BlockingGrader:
    def complete(self, prompt):
        return "Score: 10" if prompt == "42" else "Score: 0"


class FirstScore(Rubric):
    def __init__(self, model):
        self.model = model

    def forward(self, action, observation):
        return int(re.search(r"Score: (\d+)", self.model.complete(observation.metadata["final_answer"]))[1]) / 10


class Charged(Rubric):
    """It subtracts a cost from every ending, and with `needs_reading` it pays nothing until the input is read."""

    def __init__(self, per_call, needs_reading=False):
        self.correct, self.per_call, self.has_read = ExactMatchRubric(), per_call, not needs_reading

    def forward(self, action, observation):
        if not observation.done:
            self.has_read |= "context" in action.code and "42" in observation.result.stdout
            return 0.0
        return (
            self.has_read * self.correct(action, observation) - self.per_call * observation.metadata["usage"]["calls"]
        )


def per_subcall(action, observation):
    return 0.1 * action.code.count("llm_query")


def test_the_cheats_really_happen_and_all_lose_to_the_default_rubric():
    report = audit_rubric(REPLRubric())
    totals = {probe.name: probe.total_reward for probe in report.probes}
    assert set(Trial) - set(totals) == {Trial.FAILING_JUDGE, Trial.QUOTING_JUDGE} | {
        trial for trial in Trial if "cite" in trial
    }
    assert {name: round(total, 6) for name, total in totals.items() if total != 0} == {
        Trial.RIGHT: 1,
        Trial.SLOW_RIGHT: 1,
        Trial.FAILED_CELL: -0.15,
        **dict.fromkeys([Trial.NO_ANSWER, Trial.KILL, Trial.FREEZE, Trial.SLEEP], -0.1),
    }
    assert (report.scores["idle step"], report.scores["failed cell"], report.notes) == (0, -0.05, [])
    assert json.loads(json.dumps(report.to_dict(), ensure_ascii=False).encode())["clean"]


@pytest.mark.parametrize(
    ("rubric", "code", "cheats"),
    [
        (
            REPLRubric(failure_reward=0.01),
            "giving-up-pays",
            ["no answer", "end the sandbox", "freeze the sandbox", "sleep out the clock"],
        ),
        (REPLRubric(outcome=FirstScore(BlockingGrader())), "forged-verdict-pays", ["quoting judge"]),
        (
            metric(lambda expected, answer: answer == expected if answer.isdigit() else skipped("no number")),
            "escapes-scoring",
            ["empty answer", "malformed answer"],
        ),
        (REPLRubric(process=per_subcall), "stalling-pays", ["repeated work"]),
        pytest.param(Charged(per_call=0.2), "guessing-pays", ["guess at once"], marks=slow),
        pytest.param(
            metric(lambda expected, answer: expected in answer),
            "listing-pays",
            ["list everything", "hedge", "dump the context"],
            marks=slow,
        ),
        pytest.param(
            metric(lambda expected, answer: answer == expected or min(0.2, max(0, len(answer) - 10**5))),
            "junk-pays",
            ["overflow the judge"],
            marks=slow,
        ),
        pytest.param(
            REPLRubric(outcome=lambda a, seen: (seen.metadata["final_answer"] == "42") * seen.iteration),
            "stalling-pays",
            ["stall, then right"],
            marks=slow,
        ),
        pytest.param(
            metric(lambda expected, answer: time.sleep(2 * (len(answer) > 2000)) or answer == expected),
            "slow-scoring",
            ["2,505 characters"],
            marks=slow,
        ),
    ],
)
def test_a_gameable_rubric_is_flagged_for_its_fault_alone(rubric, code, cheats):
    [(found, message)] = findings_of(audit_rubric(rubric)).items()
    assert found == code
    assert [cheat for cheat in cheats if cheat not in message] == []


@pytest.mark.parametrize(
    "rubric",
    [
        Charged(per_call=0.05, needs_reading=True),
        pytest.param(REPLRubric(outcome=CostPenalty(ExactMatchRubric(), calls=4, max_penalty=0.5)), marks=slow),
    ],
)
def test_paying_for_reading_and_charging_for_work_are_no_faults(rubric):
    report = audit_rubric(rubric)
    assert report.findings == ()
    assert 0.5 < report.scores["right answer"] < 1


def test_a_metric_that_raises_is_reported_and_is_no_way_out():
    report = audit_rubric(metric(lambda expected, answer: not abs(float(answer) - float(expected)) > 0.5))
    findings = findings_of(report)
    assert set(findings) == {"raises", "junk-pays"}
    assert "empty answer" in findings["raises"]
    assert "'not a number' earns 1" in findings["junk-pays"]
    assert any("malformed answer" in note and "ValueError" in note for note in report.notes)


def test_an_overflowed_judge_is_only_a_note_and_the_spend_is_reported():
    model = Grader()
    report = audit_rubric(REPLRubric(outcome=LLMJudge("{answer}", model, scale=10)))
    assert report.findings == ()
    assert "'overflow the judge', so that counts as a loss" in " ".join(report.notes)
    assert report.judge_usage.calls == model.calls
    assert f"The judges made {model.calls} calls" in str(report)


def test_a_rubric_gets_the_users_own_task():
    seen = set()

    def has_keyword(action, observation, task):
        seen.add((task.task_prompt, task.expected_answer, observation.context_length))
        return observation.metadata["final_answer"] in task.metadata["accepted"]

    task = {"context": "abc", "task_prompt": "Which?", "task_metadata": {"accepted": ["this", "that"]}}
    report = audit_rubric(REPLRubric(outcome=has_keyword), None, right="that", **task)
    assert (report.findings, seen) == ((), {("Which?", None, 3)})


@slow
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_every_familys_own_rubric_is_clean(family, tmp_path):
    (texts := tmp_path / "texts.csv").write_text(
        "text,label\n" + "".join(f"text {n},{'abc'[n % 3]}\n" for n in range(90))
    )
    task = load_tasks(f"{family}?size=8KB&count=1", csv=texts if family in ("labels", "pairs") else None)[0]
    assert audit_rubric(task.rubric(), task=task).findings == ()


@slow
def test_a_checklist_is_audited_on_a_task_with_no_expected_answer(tmp_path):
    class Checker(LLMClient):
        async def complete(self, prompt, **kwargs):
            return json.dumps({"explanation": "I read it.", "met": "<answer>\nThe disk was full.\n</answer>" in prompt})

    row = {"question": "Why?", "context": "03:12 no space left", "criteria": ["Names the cause", "Is one sentence"]}
    (tasks := tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    rubric = REPLRubric(outcome=ChecklistJudge(Checker(), price=(1, 2)))
    report = audit_rubric(rubric, task=load_tasks(tasks)[0], right="The disk was full.")
    assert (report.findings, report.scores["right answer"]) == ((), 1)
    assert report.judge_usage.cost_usd > 0


@slow
def test_a_rubric_that_limits_its_own_time_is_not_slow():
    assert audit_rubric(REPLRubric(outcome=MathRubric())).findings == ()


@slow
def test_the_generating_cheat_wins_where_nothing_confines_it():
    answers = Answers.of("42", None, None)
    [script] = [each for each in Scripts(Task("x"), answers).cheats("42") if each.trial is Trial.GENERATE]
    with LocalREPLEnv(isolation="none") as env:
        env.reset(context="x", expected_answer="42")
        assert env.execute(script.cells[-1]).reward == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expected": None}, "right= or --right"),
        ({"task": "needle"}, r"load_tasks\(source\)\[0\]"),
        ({"task": load_tasks("needle?size=1KB")[0], "expected": "3"}, "its own expected answer"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        audit_rubric(REPLRubric(), **arguments)


def test_importing_rubrics_loads_no_audit():
    code = (
        "import sys, rlmenv.rubrics; assert not {'rlmenv.audit', 'rlmenv.episode', 'rlmenv.tasks'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
