"""Read the task in a row of a trainer's dataset."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlmenv.errors import InputError
from rlmenv.inputs import load_context
from rlmenv.rubrics import Rubric, TaskInfo
from rlmenv.tasks import METRICS, TaskSet
from rlmenv.tasks.metrics import rubric_of_metric

_NOT_METADATA = ("prompt", "task_id", "context_file", "task_prompt", "expected_answer")


@dataclass(frozen=True)
class RowTask:
    """A row's task, with the rubric of its metric if it names one. Rows with equal keys share a context."""

    info: TaskInfo
    rubric: Rubric | None
    context_key: Hashable
    load_context: Callable[[], Any]


def task_in(row: Mapping[str, Any], tasks: TaskSet | None) -> RowTask:
    """Find the one of `tasks` that a row names, or make a task of its columns. Any other column is metadata."""
    task_id, path = row.get("task_id"), row.get("context_file")
    metadata = {name: value for name, value in row.items() if name not in _NOT_METADATA}
    if task_id is not None and tasks is not None:
        task = tasks.get(task_id)
        info = task.as_task(None).info()
        return RowTask(
            replace(info, metadata={**metadata, **info.metadata}), task.rubric(), task.context_key, task.load_context
        )
    if path is None or not row.get("task_prompt"):
        raise InputError(
            "A row needs `context_file` and `task_prompt`, or a `task_id` from the tasks of the factory or of its "
            f"server. This one has: {', '.join(name for name, value in row.items() if value is not None)}."
        )
    task_id = row.get("id") if task_id is None else task_id
    metric = row["metric"] if row.get("metric") in list(METRICS) else None
    name = None if task_id is None else str(task_id)
    info = TaskInfo(row["task_prompt"], row.get("expected_answer"), metadata, name, metric)
    rubric = None if metric is None else rubric_of_metric(metric)
    return RowTask(info, rubric, ("file", path), partial(load_context, path))
