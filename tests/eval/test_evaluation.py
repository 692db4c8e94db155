import asyncio
import json
from dataclasses import dataclass

import pytest

from rlmenv import ConfigError, InputError, read_trace
from rlmenv.eval import Status, evaluate, evaluate_async
from rlmenv.tasks import TaskSpec, load_tasks
from tests.eval.support import SOLUTION, number_of, results_in, solver, solves_even_tasks, write_tasks
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl


def test_the_summary_accounts_for_every_episode(tmp_path, out):
    def reply(request):
        number = number_of(request.messages)
        text = [SOLUTION, SOLUTION, repl("FINAL(0)"), "I give up."][number]
        return Response(text, input_tokens=100 * number + 90, output_tokens=10)

    with ModelServer(reply) as server:
        options = {"base_url": server.base_url, "price": (1000, 1000), "max_iterations": 1}
        summary = evaluate(write_tasks(tmp_path), "m", out=out, samples=2, **options)
    assert summary.mean_reward == pytest.approx((1 + 1 + 0 - 0.1) / 4)
    assert (summary.tasks, summary.episodes, summary.scored, summary.errors, summary.missing) == (4, 8, 8, 0, 0)
    assert summary.stop_reasons == {"final": 6, "max_iterations": 2}
    assert (summary.components["outcome"].mean, summary.components["outcome"].episodes) == (pytest.approx(2 / 3), 6)
    assert (summary.tokens.median, summary.tokens.p95) == (250, 800)
    assert (summary.cost_usd.median, summary.usage.cost_usd, summary.usage.calls) == pytest.approx((0.25, 2.8, 10))
    assert json.loads((out / "summary.json").read_text())["mean_reward"] == summary.mean_reward
    for result in results_in(out):
        assert read_trace(out / result.trace).events[-1].reward == result.reward


def test_more_samples_do_not_narrow_the_interval(tmp_path):
    tasks = write_tasks(tmp_path)
    once, thrice = (evaluate(tasks, solves_even_tasks, samples=samples) for samples in (1, 3))
    assert thrice.episodes == 12 and thrice.interval == once.interval
    assert once.cost_usd is None and once.folder is None


async def test_episodes_overlap_up_to_the_bound(tmp_path):
    three_at_once, running, peak = asyncio.Barrier(3), 0, 0

    async def model(messages):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await three_at_once.wait()
        running -= 1
        return SOLUTION

    seen = []
    summary = await evaluate_async(write_tasks(tmp_path, 6), model, concurrency=3, on_progress=seen.append)
    assert (summary.mean_reward, peak) == (1, 3)
    assert [(progress.done, progress.total) for progress in seen] == [(done, 6) for done in range(7)]


def test_episodes_that_share_a_context_load_it_once():
    loads = []

    @dataclass
    class Source:
        key: str

        def load(self):
            loads.append(self.key)
            return "1 2"

    tasks = [TaskSpec(f"t{n}", "Add up.", "3", Source("ab"[n % 2])) for n in range(4)]
    assert evaluate(tasks, solver, samples=2, concurrency=3).mean_reward == 1
    assert sorted(loads) == ["a", "b"]


def test_samples_have_their_own_seeds_and_a_rerun_has_the_same(tmp_path):
    async def model(messages):
        return repl("import random\nFINAL(random.random())")

    def answers(name):
        evaluate(write_tasks(tmp_path, 1), model, samples=2, out=tmp_path / name, traces=False)
        return [result.final_answer for result in results_in(tmp_path / name)]

    first = answers("first")
    assert first == answers("second") and len(set(first)) == 2
    assert not (tmp_path / "first" / "traces").exists()


def test_each_task_is_scored_by_its_own_metric_unless_a_rubric_is_given(tmp_path):
    async def model(messages):
        return repl("FINAL('110 and more')")

    tasks = load_tasks(write_tasks(tmp_path, 1), metric="token_f1")
    assert evaluate(tasks, model).mean_reward == pytest.approx(0.5)
    assert evaluate(tasks, model, rubric=lambda action, observation: 0.25).mean_reward == 0.25


def test_a_family_is_grouped_by_its_sizes():
    summary = evaluate("needle?size=1KB,3KB&count=4", lambda messages: "FINAL(0)", methods="plain")
    assert {size: figures.tasks for size, figures in summary.by_size["plain"].items()} == {1000: 2, 3000: 2}


def test_task_ids_cannot_choose_where_traces_go(tmp_path, out):
    ids = ["../../escaped", "a/b", "a_b", "x" * 200]
    evaluate(write_tasks(tmp_path, ids=ids), solver, out=out)
    results = results_in(out)
    assert [result.task_id for result in results] == ids
    assert {(out / result.trace).parent for result in results} == {out / "traces" / "rlm"}
    assert len({result.trace for result in results}) == 4 and {result.status for result in results} == {Status.SCORED}


@pytest.mark.parametrize(
    "options",
    [{"samples": 0}, {"concurrency": 0}, {"retries": -1}, {"methods": "deep"}, {"methods": []}, {"trace": "t.jsonl"}],
)
def test_a_bad_option_is_refused_before_anything_is_written(tmp_path, out, options):
    with pytest.raises(ConfigError):
        evaluate(write_tasks(tmp_path), solver, out=out, **options)
    assert not out.exists()


@pytest.mark.parametrize("readable", ["tasks", "runs"])
def test_cells_may_read_neither_the_task_file_nor_the_folder(tmp_path, readable):
    for name in ("tasks", "runs"):
        (tmp_path / name).mkdir()
    tasks, out = load_tasks(write_tasks(tmp_path / "tasks")), tmp_path / "runs" / "out"
    with pytest.raises(ConfigError, match="would let cells read the answers"):
        evaluate(tasks, solver, out=out, readable_paths=[tmp_path / readable])
    assert not out.exists()


@pytest.mark.parametrize("tasks", [[], [{"id": "a"}], None])
def test_tasks_of_the_wrong_kind_are_refused(tasks):
    with pytest.raises(InputError):
        evaluate(tasks, solver)
