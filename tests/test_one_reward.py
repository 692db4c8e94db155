"""Generated episodes, under generated rubrics, earn the same wherever they are played."""

import datetime
import enum
import os
import re
from pathlib import Path
from random import Random

import numpy
import pytest

from rlmenv import (
    CodeExecutionRubric,
    CustomMetricRubric,
    ExactMatchRubric,
    FuzzyMatchRubric,
    Gate,
    LocalREPLEnv,
    LocalRLMRunner,
    REPLEnv,
    REPLRubric,
    Sequential,
    TokenF1Rubric,
    WeightedSum,
    evaluate,
    read_trace,
    rescore_trace,
)
from rlmenv.eval import read_results
from rlmenv.eval.ray_connection import loopback_only
from rlmenv.server import create_repl_app
from rlmenv.tasks import load_tasks
from rlmenv.trace import events as ev
from rlmenv.train import REPLToolsFactory, RLMRollouts
from tests.support.scripts import Script, is_subcall, repl
from tests.support.serving import serving
from tests.support.traces import Plan, of_kind
from tests.train.fakes import scripted_policy

TURNS = 4
STEPS = ["x = len(context)", "1 / 0", "print(llm_query('a'))", "print('12')", "import os; os._exit(1)"]
ENDINGS = ["FINAL(7)", "FINAL(8)", "FINAL('about 7')", "FINAL([7])", "import os; os.kill(0, 9)"]
_random = Random(0)
PROGRAMS = [[*_random.choices(STEPS, k=_random.randrange(TURNS)), ending] for ending in ENDINGS]


def policy(messages):
    if is_subcall(messages):
        return "ok"
    program = PROGRAMS[int(re.search(r"Program (\d+)", messages[1]["content"])[1])]
    return repl(program[sum(message["role"] == "assistant" for message in messages)])


def early(action, observation):
    return 1 - observation.iteration / observation.max_iterations


def by_task(action, observation, task):
    return (task.metadata["weights"][-1] + len(task.id) + len(task.metric)) / 16


def ratio(expected, answer):
    return float(expected) / float(answer)


def printed(action, observation):
    return int(observation.result.stdout or 0) / 64


def outcome_of(random, depth):
    if depth == 0:
        leaves = [ExactMatchRubric(), FuzzyMatchRubric(), TokenF1Rubric(), CustomMetricRubric(ratio), early, by_task]
        return random.choice(leaves)
    first, second = outcome_of(random, depth - 1), outcome_of(random, depth - 1)
    return random.choice([WeightedSum([first, second], [0.75, 0.25]), Sequential(Gate(first, 0.25), second)])


def rubric_of(seed):
    random = Random(seed)
    process = [CodeExecutionRubric(0.125, -0.25), printed, early][seed % 3]
    return REPLRubric(outcome_of(random, 2), process, failure_reward=random.choice([-1, -0.5]))


@pytest.fixture
def tasks(tmp_path):
    rows = (
        f'{{"id": "p{number}", "question": "Program {number}", "context": "7", "answer": "7", "weights": [1, 2]}}\n'
        for number in range(len(PROGRAMS))
    )
    (tmp_path / "tasks.jsonl").write_text("".join(rows))
    return load_tasks(tmp_path / "tasks.jsonl")


def stepped(env, program):
    steps = [env.execute(cell) for cell in program]
    assert steps[-1].metadata["total_reward"] == sum(step.reward for step in steps)
    return steps[-1].reward, steps[-1].metadata["total_reward"]


def in_environment(tasks, rubric):
    with LocalREPLEnv(rubric=rubric, sub_model=policy, max_iterations=TURNS) as env:
        for task, program in zip(tasks, PROGRAMS, strict=True):
            env.reset(task.load_context(), task_info=task.as_task("").info())
            yield stepped(env, program)


def both(results):
    return [(result.reward, result.total_reward) for result in results]


def cut_after_first_step(path):
    lines = path.read_text().splitlines(keepends=True)
    first = next(number for number, line in enumerate(lines) if '"step_finished"' in line)
    path.write_text("".join(lines[: first + 1]))
    return path


@pytest.mark.parametrize("seed", range(3))
def test_every_way_to_play_an_episode_gives_one_reward(tmp_path, tasks, seed):
    rubric = rubric_of(seed)
    options = {"rubric": rubric, "max_iterations": TURNS}
    wanted = list(in_environment(tasks, rubric))
    assert len(set(wanted)) > 2

    app = create_repl_app(tasks=tasks, rubric=rubric, rubric_for_tasks=True, sub_model=policy)
    with serving(app) as url, REPLEnv(url).sync() as client:
        for task, program, rewards in zip(tasks, PROGRAMS, wanted, strict=True):
            client.reset(task_id=task.id, max_iterations=TURNS)
            assert stepped(client, program) == rewards

    evaluate(tasks, policy, out=tmp_path / "out", **options)
    results = sorted(read_results(tmp_path / "out"), key=lambda result: result.position)
    assert both(results) == wanted
    traces = [tmp_path / "out" / result.trace for result in results]
    assert both(rescore_trace(trace, rubric) for trace in traces) == wanted
    runner = LocalRLMRunner(policy, **options)
    assert both(runner.resume(cut_after_first_step(trace), context="7") for trace in traces) == wanted

    for column, is_summed in enumerate([False, True]):
        with REPLToolsFactory(tasks, sub_model=policy, step_rewards=is_summed, **options) as factory:
            tools = factory()
            for task, program, rewards in zip(tasks, PROGRAMS, wanted, strict=True):
                tools.reset(task_id=task.id)
                for cell in program:
                    tools.run_python(cell)
                assert tools.get_reward() == rewards[column]

        adapter = RLMRollouts(tasks, sub_model=policy, batch_size=8, step_rewards=is_summed, **options)
        rollouts = adapter._play([task.id for task in tasks], scripted_policy(policy))
        assert [rollout.outcome.reward for rollout in rollouts] == [rewards[column] for rewards in wanted]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_ray_gives_the_same_reward(tmp_path, tasks, monkeypatch):
    import ray

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with loopback_only():
        ray.init(include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    try:
        for seed in range(3):
            evaluate(tasks, policy, out=tmp_path / str(seed), ray=True, rubric=rubric_of(seed), max_iterations=TURNS)
            results = sorted(read_results(tmp_path / str(seed)), key=lambda result: result.position)
            assert both(results) == list(in_environment(tasks, rubric_of(seed)))
    finally:
        ray.shutdown()


class Colour(enum.Enum):
    RED = (1, 0)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ((1, 2), "(1, 2)"),
        ([(1, "a")], "[(1, 'a')]"),
        ({"b", "a"}, "['a', 'b']"),
        ({1: 2}, "{1: 2}"),
        ({"$tuple": 2}, "{'$tuple': 2}"),
        (float("inf"), "'inf'"),
        (numpy.array([1, 2]), "[1, 2]"),
        (Colour.RED, "(1, 0)"),
        (datetime.datetime(2024, 1, 2, 3), "'2024-01-02 03:00:00'"),
    ],
)
def test_a_trace_keeps_the_expected_answer_as_it_was(tmp_path, expected, answer):
    runner = LocalRLMRunner(Script(repl(f"FINAL({answer})")))
    run = runner.run("", "q", expected_answer=expected, task_metadata={"pair": (1, 2)}, trace=tmp_path)
    assert run.reward == rescore_trace(run.trace_path).reward == runner.resume(run.trace_path).reward == 1
    assert read_trace(run.trace_path).questions[0].task_metadata == {"pair": (1, 2)}


def test_a_tasks_trace_is_scored_by_the_tasks_own_metric(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"question": "q", "context": "x", "answer": "7", "metric": "numeric"}\n')
    assert evaluate(tmp_path / "t.jsonl", Script("FINAL(7.00)"), out=tmp_path / "out").mean_reward == 1
    [trace] = (tmp_path / "out").rglob("traces/*/*.jsonl")
    assert rescore_trace(trace).reward == LocalRLMRunner(Script()).resume(trace, context="x").reward == 1
    assert rescore_trace(trace, REPLRubric()).reward == 0


def test_a_resumed_runs_steps_see_the_usage_that_they_saw(tmp_path):
    def thrift(action, observation):
        return -observation.metadata["usage"]["calls"]

    plan = Plan(down=["root:3"], root=["llm_query('a')", "llm_query('b')", "FINAL(1)"])
    with pytest.raises(Exception, match="down"):
        LocalRLMRunner(plan, rubric=thrift).run("", "root", trace=tmp_path / "run")
    plan.down.clear()
    assert LocalRLMRunner(plan, rubric=thrift).resume(tmp_path / "run").total_reward == -2 - 4 - 6  # One call failed.
    assert [step.reward for step in of_kind(read_trace(tmp_path / "run"), ev.StepFinished)] == [-2, -4, -6]
    assert rescore_trace(tmp_path / "run", thrift).total_reward == -12
