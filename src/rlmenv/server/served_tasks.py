"""This module offers the operator's tasks. Clients see the questions, and the answers stay on the server."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError, InputError
from rlmenv.sandbox.limits import SandboxOptions
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import FAMILIES, SPLITS, TaskSet, TaskSpec, load_tasks
from rlmenv.text import one_line

TaskSource: TypeAlias = str | os.PathLike[str] | TaskSet | Mapping[str, TaskSet]

_MAX_LISTED = 10_000
_LONGEST_LABEL = 200
_PUBLIC_METADATA = ("family", "size")  # Any other column of a task file might give its answer away.


class ServedTasks:
    """This is OpenEnv's `TaskProvider` for our tasks. A family offers all its splits; a file is the split `test`."""

    def __init__(self, source: TaskSource) -> None:
        if isinstance(source, TaskSet):
            self._splits = {_split_of(source): source}
        elif isinstance(source, Mapping):
            self._splits = dict(source)
        else:
            tasks = load_tasks(source)
            every = [load_tasks(source, split=split) for split in SPLITS] if _is_family(tasks) else [tasks]
            self._splits = {_split_of(tasks): tasks for tasks in every}

    def require_secret(self, sandbox: SandboxOptions, agents_files: Iterable[str | os.PathLike[str]]) -> None:
        """Raise `ConfigError` if a client could read the answers, from a cell or as an agent's `context`."""
        files = {file for tasks in self._splits.values() for file in tasks.files}
        require_out_of_reach(sandbox, files)
        shown = {path for pattern in agents_files for path in _matching(os.fspath(pattern))}
        for file in (Path(os.path.realpath(file)) for file in files):
            if not shown.isdisjoint([file, *file.parents]):
                raise ConfigError(f"--files would let clients read the answers in {file}. Keep that file elsewhere.")

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the methods below on a thread, because a family makes each task when it is asked for."""
        return await in_thread(getattr(self, method), *arguments)

    def list_splits(self) -> list[str]:
        return list(self._splits)

    def num_tasks(self, split: str) -> int:
        return len(self._split(split))

    def list_tasks(self, split: str) -> list[dict[str, Any]]:
        return self.get_task_range(split, None, None)

    def get_task(self, split: str, index: int) -> dict[str, Any]:
        return _public(self._split(split)[index])

    def get_task_range(self, split: str, start: int | None, stop: int | None) -> list[dict[str, Any]]:
        tasks = self._split(split)[start:stop]
        if len(tasks) > _MAX_LISTED:
            raise InputError(f"That is {len(tasks):,} tasks. Ask task_range for {_MAX_LISTED:,} at a time.")
        return [_public(task) for task in tasks]

    def find(self, task_id: object, split: object, index: object) -> TaskSpec:
        """Find a task by its id, in one split or any, or else by its split and index."""
        if task_id is None:
            tasks = self._split(split)
            if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < len(tasks):
                raise InputError(f"Give a task_id, or an index from 0 to {len(tasks) - 1:,}.")
            return tasks[index]
        if index is not None:
            raise ConfigError("Give reset either task_id or index, not both.")
        found, problem = [], InputError("The server has no tasks.")
        for tasks in self._splits.values() if split is None else [self._split(split)]:
            try:
                found.append(tasks.get(str(task_id)))
            except InputError as error:
                problem = error
        if not found:
            raise problem
        if any(task != found[0] for task in found):
            raise InputError("Several splits have a task with that id. Give split as well.")
        return found[0]

    def _split(self, split: object) -> TaskSet:
        if split is None and len(self._splits) == 1:
            (split,) = self._splits
        if not isinstance(split, str) or split not in self._splits:
            raise InputError(f"split must be one of {', '.join(self._splits)}, not {one_line(repr(split))}.")
        return self._splits[split]


def _matching(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    found = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
    return [Path(os.path.realpath(path)) for path in found]


def _is_family(tasks: TaskSet) -> bool:
    return bool(tasks) and all(name in FAMILIES for name in tasks.name.split(",")) and "split" in tasks[0].metadata


def _split_of(tasks: TaskSet) -> str:
    return str(tasks[0].metadata["split"]) if _is_family(tasks) else "test"


def _is_label(value: object) -> bool:
    return isinstance(value, str | int | float) and len(str(value)) <= _LONGEST_LABEL


def _public(task: TaskSpec) -> dict[str, Any]:
    facts = {name: task.metadata[name] for name in _PUBLIC_METADATA if _is_label(task.metadata.get(name))}
    return {"task_id": task.id, "task_prompt": task.task_prompt, "metric": task.metric, **facts}
