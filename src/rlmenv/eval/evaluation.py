"""`evaluate`, which plays many tasks with a model and sums up their rewards."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeAlias, TypeVar

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.errors import ConfigError, InputError, ModelAccessError
from rlmenv.eval.methods import RLM, parse_methods
from rlmenv.eval.plan import Job, Plan, Rules, describe_settings
from rlmenv.eval.player import Player, load_for
from rlmenv.eval.ray_cluster import Cluster
from rlmenv.eval.report import render_report
from rlmenv.eval.results import REPORT, SUMMARY, EpisodeResult, ResultsFolder
from rlmenv.eval.schedule import EvalProgress, EvalStoppedError, Schedule
from rlmenv.eval.summary import EvalSummary, read_summary
from rlmenv.llm.local import LocalClient
from rlmenv.options import Count, check
from rlmenv.rlm.models import ModelLike
from rlmenv.rubrics import Rubric, TaskInfo, as_rubric
from rlmenv.rubrics.checklist import require_criteria
from rlmenv.rubrics.fingerprint import Fingerprint, changed_parts, fingerprint
from rlmenv.runner.conversation import Setup
from rlmenv.runner.runner import make_setup
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.tasks.taskset import first_release_fingerprint

Tasks: TypeAlias = str | os.PathLike[str] | Iterable[TaskSpec]

DEFAULT_CONCURRENCY = 8

P = ParamSpec("P")
T = TypeVar("T")


async def evaluate_async(
    tasks: Tasks,
    model: ModelLike,
    *,
    out: str | os.PathLike[str] | None = None,
    methods: str | Iterable[str] = RLM,
    samples: int = 1,
    concurrency: int | None = None,
    retries: int = 2,
    timeout_s: float | None = None,
    truncate_to: int | None = None,
    seed: int = 0,
    rubric: Any = None,
    traces: bool = True,
    ray: bool | str = False,
    on_progress: Callable[[EvalProgress], object] | None = None,
    **runner_options: Any,
) -> EvalSummary:
    """Run `model` on each task and sum up the rewards.

    Args:
        tasks: Whatever `load_tasks` takes, a `TaskSet`, or `TaskSpec`s.
        model: Whatever `LocalRLMRunner` takes. `runner_options` go to it too, and its limits hold for each episode.
        out: The folder for results, traces and the report. One that has results is resumed. With none, nothing is kept.
        methods: Among "rlm" (the runner as it is set up), "plain", "repl", "depth1", "depth2" and so on.
        samples: Episodes for each task and method.
        concurrency: Episodes at once: 8 by default, or 1 with a local model.
        retries: Further tries for an episode that the infrastructure failed.
        timeout_s: For each episode. One that reaches it is scored as having no answer, unless its model or its rubric
            stalled.
        truncate_to: The most characters of context that the plain method shows. By default, all that fit.
        seed: Seeds each episode's REPL.
        rubric: Replaces every task's own. A folder is resumed only if its code and settings are unchanged.
        ray: `True` or a cluster's address, to run the episodes there.
        on_progress: Called at the start and after each episode. It must be quick.

    Raises:
        ModelAccessError: The key or the model's name was rejected.
        EvalStoppedError: Ten episodes in a row ended in an error.
        ConfigError: An option is invalid, `out` has other settings or is in use, or cells could read the answers.
    """
    rules = Rules(parse_methods(methods), samples, seed, timeout_s, truncate_to, retries, rubric)
    check("concurrency", concurrency, Count | None)
    if "trace" in runner_options:
        raise ConfigError("An evaluation names its own traces. Give it a folder as `out`, in place of `trace`.")
    task_set = await in_thread(_as_task_set, tasks)
    if rubric is not None:
        await in_thread(_require_criteria, as_rubric(rubric), task_set)
    setup = make_setup(model, runner_options | {"rubric": rubric})
    concurrency = concurrency or (1 if isinstance(setup.model.client, LocalClient) else DEFAULT_CONCURRENCY)

    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="rlmenv-eval-")) if out is None else out
        await in_thread(require_out_of_reach, setup.options.episode.sandbox, [path, *task_set.files])
        folder = stack.enter_context(ResultsFolder.open(Path(path).expanduser()))
        await _prepare(setup, on_cluster=bool(ray))
        parts = None if rubric is None or out is None else await in_thread(fingerprint, as_rubric(rubric))
        settings = await in_thread(describe_settings, task_set, setup, rules)
        await in_thread(folder.adopt, settings, parts, first_release_fingerprint(task_set))
        if parts is not None:
            stack.callback(_exempt_state, folder, rubric, parts)
        plan = Plan(task_set, rules)
        schedule = await in_thread(Schedule, plan, folder, on_progress)
        traces = traces and out is not None
        try:
            if ray and schedule.remaining:
                async with Cluster.open(None if ray is True else ray, setup, rules, plan, folder, traces=traces) as on:
                    await schedule.run(on.play, concurrency)
            else:
                player = Player(setup, rules, folder.path if traces else None)
                await schedule.run(functools.partial(_play_here, player), concurrency)
        except (EvalStoppedError, ModelAccessError):
            if out is not None:
                await in_thread(_publish, folder)
            raise
        if out is None:
            return replace(await in_thread(read_summary, folder.path), folder=None)
        return await in_thread(_publish, folder)


def _require_criteria(rubric: Rubric, tasks: TaskSet) -> None:
    """Mending a task's criteria later would make the folder, and all that was paid for it, unusable."""
    for task in tasks:
        require_criteria(rubric, TaskInfo(metadata=task.metadata, id=task.id))


def _blocking(function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @functools.wraps(function, assigned=("__module__", "__doc__"))
    def evaluate(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(function(*args, **kwargs))

    evaluate.__qualname__ = evaluate.__name__
    return evaluate


evaluate = _blocking(evaluate_async)
"""The blocking form of `evaluate_async`, with the same arguments."""


def _as_task_set(tasks: Tasks) -> TaskSet:
    if isinstance(tasks, str | os.PathLike):
        return load_tasks(tasks)
    if not isinstance(tasks, TaskSet):
        listed = list(tasks) if isinstance(tasks, Iterable) else [None]
        if not all(isinstance(task, TaskSpec) for task in listed):
            raise InputError("tasks is a family's name, a task file, a TaskSet or a list of TaskSpec.")
        tasks = TaskSet.of("tasks", listed)
    if not tasks:
        raise InputError("There are no tasks to evaluate.")
    return tasks


async def _prepare(setup: Setup, *, on_cluster: bool) -> None:
    """Learn the windows and prices, which are settings. Weights for a cluster load on its nodes only."""
    for model in filter(None, (setup.model, setup.sub_model)):
        if not (on_cluster and isinstance(model.client, LocalClient)):
            await model.client.prepare()


async def _play_here(player: Player, job: Job) -> EpisodeResult:
    return await player.play(job, lambda: in_thread(load_for, job))


def _exempt_state(folder: ResultsFolder, rubric: Any, before: Fingerprint) -> None:
    """Whatever changed in a rubric while it scored is a counter or a cache, and no edit of its user's."""
    folder.exempt(changed_parts(before, fingerprint(as_rubric(rubric))))


def _publish(folder: ResultsFolder) -> EvalSummary:
    summary = read_summary(folder.path)
    folder.write(SUMMARY, json.dumps(summary.to_dict(), indent=2).encode() + b"\n")
    folder.write(REPORT, render_report(folder.path, summary).encode())
    return summary
