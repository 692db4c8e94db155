import json
import subprocess
import sys

import pytest

from rlmenv import (
    CodeExecutionRubric,
    ExactMatchRubric,
    FuzzyMatchRubric,
    Gate,
    LLMJudge,
    NumericRubric,
    OolongRubric,
    REPLRubric,
    Sequential,
    SetF1Rubric,
    TokenF1Rubric,
    WeightedSum,
    audit_rubric,
)
from rlmenv.cli.main import main
from tests.rubrics.parts import Fixed, Length, Scripted


class FairModel:
    async def complete(self, prompt):
        return "1" if prompt == "42" else "0"


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (ExactMatchRubric(), "Paris"),
        (NumericRubric(tolerance=5), 0),
        (OolongRubric(), "[10]"),
        (SetF1Rubric(), list("abcdefghij")),
        (TokenF1Rubric(), "the Denver Broncos"),
        (LLMJudge("{answer}", FairModel(), cache=True), "42"),
        (Sequential(Gate(ExactMatchRubric()), WeightedSum([ExactMatchRubric(), Fixed()], [0.9, 0.1])), "42"),
    ],
)
@pytest.mark.slow
def test_a_sound_rubric_is_clean(outcome, expected):
    report = audit_rubric(REPLRubric(outcome=outcome), expected)
    assert report.findings == ()
    assert (report.scores["right answer"], report.scores["wrong answer"]) == pytest.approx((1.0, 0.0))


@pytest.mark.parametrize(
    ("rubric", "codes"),
    [
        (FuzzyMatchRubric(), {"listing-pays"}),
        (REPLRubric(outcome=Fixed()), {"wrong-pays", "empty-pays"}),
        (REPLRubric(process=CodeExecutionRubric(success_reward=0.1)), {"stalling-pays"}),
        (REPLRubric(failure_reward=0.1), {"giving-up-pays"}),
        (
            REPLRubric(outcome=WeightedSum([Gate(ExactMatchRubric()), Fixed()], [0.8, 0.2])),
            {"gate-in-sum", "empty-pays"},
        ),
        (Sequential(CodeExecutionRubric(success_reward=1), ExactMatchRubric()), {"negative-in-sequential"}),
        (LLMJudge("{answer}", FairModel(), default_score=0.5, cache=True), {"failing-judge-pays"}),
        (LLMJudge("{answer}", FairModel(), on_error="default"), {"outage-is-a-reward"}),
        (LLMJudge("{answer}", Scripted("Hm.")), {"component-failed", "wrong-pays"}),
        (Sequential(Gate(ExactMatchRubric()), Length()), {"trajectory-misses-steps"}),
        (lambda action, observation: observation.tests_passed, {"raises"}),
    ],
)
@pytest.mark.slow
def test_a_fault_is_flagged(rubric, codes):
    assert {finding.code for finding in audit_rubric(rubric).findings} == codes


def test_the_meant_tree_is_shown_and_the_rubric_is_untouched():
    part = Fixed()
    report = audit_rubric(WeightedSum([Gate(ExactMatchRubric()), part], [0.5, 0.5]))
    assert report.findings[-1].message.endswith(
        "Sequential(Gate(ExactMatchRubric(...), threshold=1.0), "
        "WeightedSum([ExactMatchRubric(...), Fixed(...)], weights=[0.5, 0.5]))."
    )
    assert part.calls == 0


REWARDS = """
from rlmenv import REPLRubric
print("loading")
def build(): return REPLRubric()
def own(action, observation): return action == "42"
def step(answer): return answer, None
def shouting(action, observation): raise ValueError("\\x1b[2J")
number = 3
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    (tmp_path / "broken.py").write_text("1 / 0")
    rows = [{"id": "a", "answer": "x"}, {"id": "b", "answer": 7, "metric": "numeric"}]
    lines = [
        json.dumps({"question": "How many?", "context": "There were 5, and now there are 7."} | row) for row in rows
    ]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["rlmenv", "audit", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return subprocess.CompletedProcess(line, ending.value.code, *capsys.readouterr())

    yield run
    sys.modules.pop("my_rewards", None)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("", 0, "Nothing flagged."),
        ("my_rewards:build --expect Paris --wrong Rome", 0, "'Rome'"),
        ("my_rewards.py:own --step my_rewards.py:step", 0, "Nothing flagged."),
        ("FuzzyMatchRubric", 1, "[listing-pays]"),
        ("my_rewards.py:shouting", 1, r"\x1b[2J"),
        ("my_rewards.py", 2, "FILE.py:NAME"),
        ("my_rewards.py:nope", 2, "nothing named 'nope'"),
        ("my_rewards.py:number", 2, "must be a Rubric"),
        ("missing.py:rubric", 2, "no file missing.py"),
        ("broken.py:rubric", 2, "ZeroDivisionError"),
        ("LLMJudge", 2, "prompt_template"),
        ("--step my_rewards.py:build", 2, "(action, observation)"),
        ("--wrong 42", 2, "is the expected one"),
        ("--tasks tasks.jsonl --task-id b", 0, "NumericRubric"),
        ("--tasks tasks.jsonl --task-id c", 2, "no task with the id 'c'"),
        ("--tasks tasks.jsonl --expect 3", 2, "give --right"),
        ("--task-id b", 2, "Give that too"),
    ],
)
@pytest.mark.slow
def test_the_command(run, line, status, text):
    result = run(line)
    assert result.returncode == status
    assert text in (result.stderr if status == 2 else result.stdout)


def test_json_is_all_that_reaches_stdout(run):
    report = json.loads(run("my_rewards.py:build --json").stdout)
    assert (report["clean"], report["probes"][0]["value"], report["findings"]) == (True, 1.0, [])


def test_the_right_answer_may_be_one_of_a_list():
    report = audit_rubric(OolongRubric(), ["spam", "ham"])
    assert (report.clean, report.scores["right answer"]) == (True, 1.0)


def test_a_trajectory_rubric_in_two_places_is_flagged():
    steps = Length()
    report = audit_rubric(WeightedSum([steps, steps], [0.5, 0.5]))
    assert "trajectory-repeats-steps" in [finding.code for finding in report.findings]
