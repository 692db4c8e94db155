"""This module says what the core needs to know of a rubric, and walks a tree of them.

The core is a stack of modules, each of which imports only from those above it in this list:

- `task`, `tree` and `score` define what is scored and what comes back.
- `user_code` decides which thread and which event loop a user's code runs on.
- `scoring` takes one call from `rubric(action, observation)` or `evaluate` to its `Score`. Start there.
- `settings`, `propagation` and `cloning` save, reset and copy a whole tree.
- `base` puts these behind the methods of `Rubric`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, ClassVar, TypeAlias, TypeVar

from rlmenv.concurrency import is_async
from rlmenv.rubrics.task import TaskInfo

Hook: TypeAlias = Callable[..., Any]

# Every call asks this of each rubric's `forward`, and inspecting a function costs about as much as a call does.
_is_async_function = functools.lru_cache(maxsize=1024)(is_async)


class Node(ABC):
    """A node is a rubric as the modules that `Rubric` is built from see it. `Rubric` is its only direct subclass.

    Private names are long, so that they stay clear of the ones that users' subclasses choose. OpenEnv's rubrics keep
    their children and hooks under the same names.
    """

    _rubric_settings: ClassVar[Mapping[str, Any]] = {}  # The constraint of each attribute that `state_dict` saves.
    _wraps_user_code: ClassVar[bool] = False  # Whether one of our classes scores by calling what a user gave it.

    last_score: float | None
    _rubric_children: Mapping[str, "Node"]
    _forward_pre_hooks: list[Hook]
    _forward_hooks: list[Hook]
    _rubric_times_scored: int = 0
    task_info: TaskInfo = TaskInfo()

    # `Rubric` defines and documents these methods.
    forward: Callable[[Any, Any], Any]
    named_rubrics: Callable[[], Iterator[tuple[str, "Node"]]]
    state_dict: Callable[[], dict[str, Any]]
    load_state_dict: Callable[[Mapping[str, Any]], None]

    @abstractmethod
    def _loads_own_state(self) -> bool:
        """Whether a `load_state_dict` other than ours restores this rubric."""

    @property
    def _rubric_label(self) -> str:
        """The rubric's name in messages and in print."""
        return type(self).__name__

    def _has_async_forward(self) -> bool:
        """Whether this rubric is async in itself, whatever its children are."""
        forward = self.forward
        return _is_async_function(forward.__func__) if isinstance(forward, MethodType) else is_async(forward)

    def _is_builtin(self) -> bool:
        """Whether `forward` is wholly our code, which is quick and never blocks."""
        is_ours = type(self).__module__.startswith("rlmenv.rubrics.")
        return is_ours and not self._wraps_user_code and "forward" not in vars(self)


N = TypeVar("N", bound=Node)


def walk(root: N) -> list[N]:
    """List `root` and all its descendants, depth first."""
    found: list[Any] = [root]
    for child in root._rubric_children.values():
        found += walk(child)
    return found


def contains(root: Node, rubric: object) -> bool:
    """Tell whether `rubric` is `root` or a descendant. It goes by identity, since a dataclass compares by value."""
    return any(node is rubric for node in walk(root))


def has_async_part(root: Node) -> bool:
    """Tell whether `root` or any descendant is async."""
    return any(node._has_async_forward() for node in walk(root))


def is_rubric(value: object) -> bool:
    """Tell whether `value` is one of our rubrics or one of OpenEnv's, which we never import."""
    return hasattr(type(value), "named_rubrics") and hasattr(value, "_rubric_children")
