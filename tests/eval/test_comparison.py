import itertools
import math
import random
import statistics
from pathlib import Path

import pytest

from rlmenv import ConfigError, InputError, ModelUnavailableError
from rlmenv.eval import compare, evaluate
from rlmenv.eval.comparison import paired_test
from rlmenv.tasks import load_tasks
from tests.eval.support import number_of, write_tasks

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Evaluate a model that is right (R), is wrong (w) or is down (-) on each task."""
    monkeypatch.setattr("rlmenv.eval.evaluation.render_report", lambda folder, summary: "")
    names = itertools.count()

    def run(marks, tasks=None, **options):
        async def model(messages):
            if (mark := marks[number := number_of(messages)]) == "-":
                raise ModelUnavailableError("down")
            return f"FINAL({number + 110 if mark == 'R' else 0})"

        options = {"methods": "plain", "traces": False, "retries": 0, "out": tmp_path / str(next(names))} | options
        return evaluate(tasks or write_tasks(tmp_path, len(marks)), model, **options).folder

    return run


def test_a_clear_lead_wins_from_either_side(run):
    a, b = run("RR" + "w" * 10), run("R" * 10 + "ww")
    ahead, behind = compare(a, b), compare(b, a)
    assert (ahead.difference, ahead.tasks, ahead.verdict) == (pytest.approx(8 / 12), 12, "B beats A.")
    assert 0 < ahead.interval[0] < ahead.difference < ahead.interval[1] <= 1 and ahead.p_value < 0.01
    assert (behind.difference, behind.p_value, behind.winner) == (-ahead.difference, ahead.p_value, "A")
    assert behind.interval == (-ahead.interval[1], -ahead.interval[0]) and not ahead.warnings


def test_equal_results_have_no_winner_and_an_interval_with_width(run):
    same = compare(run("RwRw"), run("RwRw"))
    assert (same.difference, same.p_value, same.winner) == (0, 1, None) and same.interval[0] < 0 < same.interval[1]


@pytest.mark.parametrize("count", [1, 5])
def test_few_tasks_prove_nothing_however_many_samples_they_have(run, count):
    once, often = (compare(run("w" * count, samples=n), run("R" * count, samples=n)) for n in (1, 4))
    assert once == often and (once.difference, once.winner) == (1, None)
    assert once.p_value > 0.05 and once.interval[0] < 0 and "at least 6 tasks" in once.verdict


def test_dropping_out_cannot_win_and_an_outage_cannot_lose(run):
    dropout = run("RR" + "-" * 8)
    assert compare(run("RR" + "w" * 8), dropout).difference == pytest.approx(-0.08)
    against_solver = compare(run("R" * 10), dropout)
    assert (against_solver.difference, against_solver.winner) == (pytest.approx(-0.88), None)
    assert "only because B's episodes" in against_solver.verdict and "8 episodes of B" in against_solver.warnings[0]
    assert compare(run("R" * 10), run("w" * 9 + "-")).winner == "A"


def test_tasks_are_paired_by_id_and_content_whatever_their_order(run, tmp_path):
    tasks = list(load_tasks(write_tasks(tmp_path, 5)))
    a, b = run("RwRww", tasks[:4]), run("wwRRR", tasks[:0:-1])
    overlap = compare(a, b)
    assert (overlap.tasks, overlap.difference) == (3, pytest.approx(1 / 3))
    assert overlap.warnings == [f"Left out: 1 task that only {side} ran." for side in "AB"]
    assert compare(a, run("RwRw", write_tasks(tmp_path, 4, contexts=2))).tasks == 2
    with pytest.raises(InputError, match=r"no task in common.*4 ids that A and B give to different tasks"):
        compare(a, run("RRRR", write_tasks(tmp_path, 4, ids=["t1", "t2", "t3", "t0"])))


def test_different_rubrics_have_no_winner(run, tmp_path):
    def paying(reward):
        return run("R" * 8, rubric=lambda action, observation: reward)

    own, fuzzy = run("w" * 8), run("R" * 8, load_tasks(write_tasks(tmp_path, 8), metric="fuzzy"))
    for a, b, named in [(paying(0), paying(1), "reward"), (own, paying(1), "task's own"), (own, fuzzy, "fuzzy")]:
        found = compare(a, b)
        assert (found.difference, found.winner) == (1, None) and "rubrics differ" in found.verdict
        assert named in found.verdict
    assert "same reward" in compare(paying(1), paying(1)).verdict


def test_methods_are_paired_by_name_or_chosen(run):
    a, b = run("ww", methods="plain,repl"), run("Rw", methods="repl,plain")
    both = compare(a, b)
    assert (both.tasks, both.difference, list(both.by_method)) == (2, 0.5, ["plain", "repl"])
    assert compare(a, b, method_a="plain").by_method == {}
    assert compare(b, b, method_a="plain", method_b="repl").difference == 0
    other = run("RR", methods="rlm")
    assert compare(run("ww"), other).difference == compare(a, other, method_a="repl").difference == 1
    with pytest.raises(ConfigError, match="--method-a"):
        compare(a, other)
    with pytest.raises(ConfigError, match="It has: rlm"):
        compare(a, other, method_b="plain")


def test_an_unfinished_folder_of_an_earlier_release_is_compared_with_warnings(run, tmp_path):
    found = compare(VERSION_1, run("RRRR", VERSION_1 / "tasks.jsonl"))
    assert (found.tasks, found.difference) == (4, 0.5)
    assert "yet to run 1 episode" in found.warnings[0] and "earlier release scored A" in found.warnings[1]
    assert "only ids and answers" in compare(VERSION_1, run("RRR")).warnings[0]
    with pytest.raises(InputError, match="no task in common"):
        compare(VERSION_1, run("RRRR", write_tasks(tmp_path, 4, contexts=2)))


def test_what_is_not_an_evaluation_or_has_no_results_is_refused(run, tmp_path):
    for other, cause in [(tmp_path / "absent", "not an evaluation's folder"), (run("-"), "no results")]:
        with pytest.raises(InputError, match=cause):
            compare(run("R"), other)


@pytest.mark.parametrize("count", [3, 8, 30])
@pytest.mark.parametrize(("gain", "loss"), [(0.05, 0), (0.1, 0.1), (0.4, 0.4), (0.3, 0.1), (0.9, 0)])
def test_the_interval_covers_the_truth_and_agrees_with_the_p_value(count, gain, loss):
    covered = 0.0
    for gains in range(count + 1):
        for losses in range(count + 1 - gains):
            ties = count - gains - losses
            (low, high), p_value = paired_test([1] * gains + [-1] * losses + [0] * ties)
            assert (p_value < 0.05) == (low > 0 or high < 0) and low <= (gains - losses) / count <= high
            ways = math.comb(count, gains) * math.comb(count - gains, losses)
            covered += (low <= gain - loss <= high) * ways * gain**gains * loss**losses * (1 - gain - loss) ** ties
    assert covered > 0.94


def test_a_small_steady_gain_is_found_and_noise_is_not():
    assert paired_test([0.02] * 10)[1] < 0.01
    noise = random.Random(0)
    alarms = statistics.fmean(paired_test([noise.gauss(0, 0.1) for _ in range(20)])[1] < 0.05 for _ in range(2000))
    assert 0.02 < alarms < 0.06
