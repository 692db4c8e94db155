"""`Rubric`, the base of every reward, and the two wrappers that let other things stand in for one."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from rlmenv.concurrency import is_async
from rlmenv.errors import ConfigError
from rlmenv.rubrics.calls import Call, current_call, run_async, run_sync
from rlmenv.rubrics.cloning import clone_tree, is_rubric
from rlmenv.rubrics.evaluation import explain
from rlmenv.rubrics.foreign import Mirror
from rlmenv.rubrics.recursion import wrap_overrides
from rlmenv.rubrics.score import Score
from rlmenv.rubrics.settings import Check

Hook = Callable[..., Any]

# Replaced whenever any tree changes shape. Children do not know their parents, so all outlines expire together.
_shape = object()


class _Outline(NamedTuple):
    shape: object
    is_async: bool
    is_builtin: bool  # All the way down.
    descendants: tuple["Rubric", ...]


def _expire_outlines() -> None:
    global _shape
    _shape = object()


class NotARubricError(ConfigError, TypeError):
    """Something that cannot score was given as a rubric."""


@dataclass(slots=True)
class HookHandle:
    """Removes its hook, through `remove()` or at the end of a `with` block."""

    _hooks: list[Hook]
    _hook: Hook

    def remove(self) -> None:
        """Stop calling the hook. A second call does nothing."""
        hooks, self._hooks = self._hooks, []
        if self._hook in hooks:
            hooks.remove(self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Rubric(ABC):
    """A reward. Write `forward(action, observation)`, sync or async. Rubrics set as attributes become children.

    Attributes:
        last_score: The latest score, or `None` if the latest call skipped this component.
        shared_attributes: Names of attributes that `clone` shares rather than copies, such as a large table.
    """

    shared_attributes: ClassVar[tuple[str, ...]] = ()

    # Private names are long, so that they stay clear of the ones that subclasses choose.
    _rubric_settings: ClassVar[Mapping[str, Check]] = {}
    _calls_user_code: ClassVar[bool] = False

    last_score: float | None
    _rubric_children: dict[str, "Rubric"]
    _forward_pre_hooks: list[Hook]
    _forward_hooks: list[Hook]
    _scored_at: int = 0
    _cached_outline: _Outline | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # Set up here, so that an `__init__` without `super()` works too.
        vars(self).update(last_score=None, _rubric_children={}, _forward_pre_hooks=[], _forward_hooks=[])
        return self

    def __init__(self) -> None:  # noqa: B027
        """Takes no arguments."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_overrides(cls)

    # Scoring

    @abstractmethod
    def forward(self, action: Any, observation: Any) -> Any:
        """The score of one step: a finite number."""

    def __call__(self, action: Any, observation: Any) -> Any:
        """Score one step, with hooks. Gives a float, or an awaitable of one if `is_awaitable`."""
        outline = self._cached_outline
        if outline is None or outline.shape is not _shape:
            outline = self._rubric_outline()
        return (run_async if outline.is_async else run_sync)(Call(self, current_call.get()), action, observation)

    async def evaluate(self, action: Any, observation: Any) -> Score:
        """Score one step and explain it, component by component. Never blocks the event loop on a user's code."""
        return (await explain(self, action, observation))[1]

    @property
    def is_awaitable(self) -> bool:
        """Whether this rubric or any descendant is async, so that a call must be awaited."""
        return self._rubric_outline().is_async

    def register_forward_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(rubric, action, observation)`, sync or async, before this rubric and its children score."""
        return self._add_hook(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(rubric, action, observation, score)`, sync or async, after this rubric scores."""
        return self._add_hook(self._forward_hooks, hook)

    def _add_hook(self, hooks: list[Hook], hook: Hook) -> HookHandle:
        if not callable(hook):
            raise ConfigError(f"A hook of {self._rubric_label} must be a function, not {reprlib.repr(hook)}.")
        hooks.append(hook)
        return HookHandle(hooks, hook)

    # The tree

    def children(self) -> Iterator["Rubric"]:
        """The direct children, in the order in which they were added."""
        return iter(self._rubric_children.values())

    def named_children(self) -> Iterator[tuple[str, "Rubric"]]:
        """The direct children, with their names."""
        return iter(self._rubric_children.items())

    def rubrics(self) -> Iterator["Rubric"]:
        """Every descendant, depth first."""
        return iter(self._rubric_outline().descendants)

    def named_rubrics(self, prefix: str = "") -> Iterator[tuple[str, "Rubric"]]:
        """Every descendant, depth first, with its dotted name."""
        for name, child in self._rubric_children.items():
            path = f"{prefix}.{name}" if prefix else name
            yield path, child
            yield from child.named_rubrics(path)

    def get_rubric(self, path: str) -> "Rubric":
        """The descendant with this dotted name."""
        found = dict(self.named_rubrics())
        if path not in found:
            raise KeyError(
                f"Rubric path not found: {path}. {self._rubric_label} has: {', '.join(found) or 'no children'}."
            )
        return found[path]

    def __setattr__(self, name: str, value: Any) -> None:
        if check := self._rubric_settings.get(name):
            try:
                value = check(value)
            except ValueError as problem:
                raise ConfigError(f"{self._rubric_label}: {name} {problem}, not {reprlib.repr(value)}.") from None
        elif is_rubric(value) or (name in self._rubric_children and callable(value)):
            value = self._adopt(value)
            self._set_children({**self._rubric_children, name: value})
        elif name in self._rubric_children:
            self._disown(name)
        super().__setattr__(name, value)
        if name == "forward":
            _expire_outlines()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._disown(name)

    def _adopt(self, value: object) -> "Rubric":
        """`value` as a rubric that may become a child of this one."""
        child = as_rubric(value)
        if any(rubric is self for rubric in child._rubric_tree()):
            raise ConfigError(
                f"{self._rubric_label} cannot contain itself. Keep a link to a parent in a `weakref.ref`."
            )
        return child

    def _disown(self, name: str) -> None:
        self._set_children({key: child for key, child in self._rubric_children.items() if key != name})

    def _set_children(self, children: dict[str, "Rubric"]) -> None:
        vars(self)["_rubric_children"] = children
        _expire_outlines()

    def _rubric_outline(self) -> _Outline:
        outline, shape = self._cached_outline, _shape
        if outline is None or outline.shape is not shape:
            waits, is_builtin = self._has_async_forward(), self._is_builtin()
            descendants: list[Rubric] = []
            for child in self._rubric_children.values():
                inner = child._rubric_outline()
                waits, is_builtin = waits or inner.is_async, is_builtin and inner.is_builtin
                descendants += (child, *inner.descendants)
            outline = vars(self)["_cached_outline"] = _Outline(shape, waits, is_builtin, tuple(descendants))
        return outline

    def _rubric_tree(self) -> tuple["Rubric", ...]:
        return (self, *self._rubric_outline().descendants)

    def _has_async_forward(self) -> bool:
        return is_async(self.forward)

    def _is_builtin(self) -> bool:
        """Whether `forward` is wholly our code, which is quick and never blocks."""
        is_ours = type(self).__module__.startswith("rlmenv.rubrics.")
        return is_ours and not self._calls_user_code and "forward" not in vars(self)

    def _runs_no_user_code(self) -> bool:
        outline = self._rubric_outline()
        for rubric in (self, *outline.descendants):
            if rubric._forward_hooks or rubric._forward_pre_hooks:
                return False
        return outline.is_builtin

    # Episodes and state. The first four reach every descendant, even from an override: see `recursion`.

    def reset(self) -> None:  # noqa: B027
        """Forget the episode, in the whole tree: trajectories and the expected answer."""

    def set_expected(self, expected: Any) -> None:  # noqa: B027
        """Give the whole tree this episode's right answer. `None` means that there is none."""

    def state_dict(self) -> dict[str, Any]:
        """The settings of the whole tree, a child's under its dotted name."""
        return {name: getattr(self, name) for name in self._rubric_settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load all or part of a `state_dict`. An unknown key or a bad value raises, and changes nothing."""
        for name in self._rubric_settings:
            if name in state:
                setattr(self, name, state[name])

    def _loads_own_state(self) -> bool:
        return type(self).load_state_dict is not Rubric.load_state_dict

    def clone(self) -> Self:
        """A copy for one episode. The tree and its data are copied; clients, functions, hooks and limiters are not."""
        return clone_tree(self, self._rubric_tree())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached_outline": None, "_scored_at": 0}  # Both mean nothing in another process.

    # Display

    @property
    def _rubric_label(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={reprlib.repr(getattr(self, name, None))}" for name in self._rubric_settings)
        below = [f"  {line}" for name, child in self.named_children() for line in f"{name}: {child!r}".splitlines()]
        return "\n".join([f"{self._rubric_label}({settings})", *below])


wrap_overrides(Rubric)


class FunctionRubric(Rubric):
    """A plain `fn(action, observation)`, sync or async, as a rubric."""

    _calls_user_code = True

    def __init__(self, fn: Callable[[Any, Any], Any]) -> None:
        self.fn = fn

    def forward(self, action: Any, observation: Any) -> Any:
        return self.fn(action, observation)

    def _has_async_forward(self) -> bool:
        return is_async(self.fn)

    @property
    def _rubric_label(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


class ForeignRubric(Mirror, Rubric):
    """One of OpenEnv's rubrics, or any callable object with episode state, as a rubric."""


def as_rubric(value: Any) -> Rubric:
    """A `Rubric` for a rubric, a plain `fn(action, observation)` or one of OpenEnv's rubrics."""
    if isinstance(value, Rubric):
        return value
    if isinstance(value, type):
        raise NotARubricError(f"{value.__name__} is a class. Pass an instance as the rubric: {value.__name__}().")
    if not callable(value):
        raise NotARubricError(
            f"A rubric must be a Rubric or a function of (action, observation), not {reprlib.repr(value)}."
        )
    keeps_state = hasattr(type(value), "reset") or hasattr(type(value), "set_expected")
    return ForeignRubric(value) if keeps_state else FunctionRubric(value)
