"""This module defines a task and a set of tasks. Neither holds the text of a context."""

import reprlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, overload

from rlmenv.context import digest_all
from rlmenv.episode.episode import Task
from rlmenv.errors import InputError
from rlmenv.options import check
from rlmenv.rubrics import Rubric
from rlmenv.tasks.metrics import METRIC_NAME, rubric_of_metric

_SHORT = reprlib.Repr()
_SHORT.maxstring = 100


class ContextSource(Protocol):
    """A context source is a small, picklable object that loads a context. Equal keys mean equal contexts."""

    @property
    def key(self) -> str:
        """The key identifies the content, and changes when that does."""

    def load(self) -> Any:
        """Return the context, which is text or a JSON value."""


@dataclass(frozen=True, slots=True)
class TaskSpec:
    """A task is a question, its expected answer and a metric, with a context that is loaded on demand.

    Attributes:
        id: Unique within its set.
        task_prompt: The question.
        expected_answer: Text or a JSON value. It is `None` for a task that only a user's own rubric can score.
        context_source: What loads the context.
        metric: A name in `METRICS`.
        metadata: Facts about the task, such as its `size` and the other columns of its row. Only rubrics see them.
        file: The file that holds the answer, which cells must not be able to read.
    """

    id: str
    task_prompt: str
    expected_answer: Any = field(hash=False)
    context_source: ContextSource = field(hash=False)
    metric: str = "exact"
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    file: str | None = field(default=None, compare=False, repr=False)
    _former: tuple[Any, str] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check("metric", self.metric, METRIC_NAME)

    @property
    def context_key(self) -> str:
        """The key is equal for tasks that share a context. Reading it loads nothing."""
        return self.context_source.key

    def load_context(self) -> Any:
        """Generate or read the context, which is text or a JSON value. Each call does so again."""
        return self.context_source.load()

    def as_task(self, context: Any) -> Task:
        """Return the task as an episode plays it, given its loaded context."""
        return Task(
            context,
            self.task_prompt,
            self.expected_answer,
            metadata=dict(self.metadata),
            id=self.id,
            metric=self.metric,
        )

    def rubric(self) -> Rubric:
        """Return a new `REPLRubric` whose outcome is this task's metric. The episode supplies `expected_answer`."""
        return rubric_of_metric(self.metric)


class TaskSet(Sequence[TaskSpec]):
    """A task set is a sequence of tasks with distinct ids.

    It is picklable and holds no contexts. A slice is a `TaskSet` too.
    """

    name: str
    """The name is that of the family or the file."""

    @staticmethod
    def of(name: str, tasks: Iterable[TaskSpec]) -> "TaskSet":
        """Return a set of tasks that were made or chosen in code."""
        return _ListedTasks(name, tasks)

    @abstractmethod
    def _at(self, position: int) -> TaskSpec:
        """Return the task at a position that is known to exist."""

    @abstractmethod
    def _position_of(self, task_id: str) -> int | None:
        """Return the position of the task with this id, if there is one."""

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint is a hash that changes when the tasks, their order or their contexts do."""
        # Evaluation folders store this value, so the way it is computed must never change.
        return digest_all([t.id, t.task_prompt, t.expected_answer, t.metric, t.context_key] for t in self)

    @property
    def files(self) -> set[str]:
        """These files hold the tasks' answers."""
        return {task.file for task in self if task.file is not None}

    def get(self, task_id: str) -> TaskSpec:
        """Return the task with this id, or raise `InputError` if the set has none."""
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


def first_release_key(task: TaskSpec) -> str:
    """Return the context key that the first release gave a task. It differs for pages, documents and archives."""
    return getattr(task.context_source, "first_release_key", task.context_key)


def first_release_fingerprint(tasks: TaskSet) -> str:
    """Return the fingerprint that the first release stored for these tasks, so that its folders can be resumed."""
    if not any(task._former for task in tasks):
        return tasks.fingerprint
    return digest_all(
        [t.id, t.task_prompt, *(t._former or (t.expected_answer, t.metric)), first_release_key(t)] for t in tasks
    )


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

    @property
    def files(self) -> set[str]:
        return self._whole.files

    def _at(self, position: int) -> TaskSpec:
        return self._whole._at(self._positions[position])

    def _position_of(self, task_id: str) -> int | None:
        position = self._whole._position_of(task_id)
        return None if position is None or position not in self._positions else self._positions.index(position)
