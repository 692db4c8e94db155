"""Sequences of tasks."""

import reprlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

from rlmenv.errors import InputError
from rlmenv.tasks.digests import digest_all
from rlmenv.tasks.spec import TaskSpec


class TaskSet(Sequence[TaskSpec]):
    """Tasks in a fixed order, with distinct ids. It is picklable and holds no contexts. A slice is a `TaskSet` too."""

    name: str
    """The family's or the file's."""

    @staticmethod
    def of(name: str, tasks: Iterable[TaskSpec]) -> "TaskSet":
        """A set of tasks that were made or chosen in code."""
        return _ListedTasks(name, tasks)

    @abstractmethod
    def _at(self, position: int) -> TaskSpec:
        """The task at a position that is known to exist."""

    @abstractmethod
    def _position_of(self, task_id: str) -> int | None: ...

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the tasks, their order or their contexts do."""
        return digest_all([t.id, t.task_prompt, t.expected_answer, t.metric, t.context_key] for t in self)

    def get(self, task_id: str) -> TaskSpec:
        """The task with this id. Raises `InputError` if the set has none."""
        position = self._position_of(str(task_id))
        if position is None:
            ids = f"Its ids run from {self[0].id!r} to {self[-1].id!r}" if self else "It is empty"
            raise InputError(f"{self.name} has no task with the id {_SHORT.repr(task_id)}. {ids}.")
        return self._at(position)

    @overload
    def __getitem__(self, index: int) -> TaskSpec: ...

    @overload
    def __getitem__(self, index: slice) -> "TaskSet": ...

    def __getitem__(self, index: int | slice) -> "TaskSpec | TaskSet":
        if isinstance(index, slice):
            return _Slice(self, range(len(self))[index])
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self.name} has {len(self):,} tasks, so none has the index {index}.")
        return self._at(range(len(self))[index])

    def __iter__(self) -> Iterator[TaskSpec]:
        return map(self._at, range(len(self)))

    def __repr__(self) -> str:
        return f"<TaskSet {self.name}: {len(self):,} tasks>"


_SHORT = reprlib.Repr()
_SHORT.maxstring = 100


class _ListedTasks(TaskSet):
    def __init__(self, name: str, tasks: Iterable[TaskSpec]) -> None:
        self.name = name
        self._tasks = list(tasks)
        self._positions: dict[str, int] = {}
        for position, task in enumerate(self._tasks):
            if self._positions.setdefault(task.id, position) != position:
                raise InputError(f"{name} has two tasks with the id {task.id!r}. Give each its own.")

    def __len__(self) -> int:
        return len(self._tasks)

    def _at(self, position: int) -> TaskSpec:
        return self._tasks[position]

    def _position_of(self, task_id: str) -> int | None:
        return self._positions.get(task_id)


class _Slice(TaskSet):
    def __init__(self, whole: TaskSet, positions: range) -> None:
        self.name = whole.name
        self._whole = whole
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def _at(self, position: int) -> TaskSpec:
        return self._whole._at(self._positions[position])

    def _position_of(self, task_id: str) -> int | None:
        position = self._whole._position_of(task_id)
        return None if position is None or position not in self._positions else self._positions.index(position)
