"""`Rubric` is the base class of every reward, and two wrappers let other things stand in for one.

They share a module because each needs the other: a wrapper is a `Rubric`, and a `Rubric` wraps its children.
"""

import inspect
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from rlmenv.concurrency import is_async
from rlmenv.errors import ConfigError
from rlmenv.rubrics.cloning import clone_tree
from rlmenv.rubrics.propagation import propagate_methods
from rlmenv.rubrics.score import Score
from rlmenv.rubrics.scoring import CallRecord, call, current_record, explain, must_be_awaited
from rlmenv.rubrics.settings import checked_setting
from rlmenv.rubrics.task import TaskInfo
from rlmenv.rubrics.tree import Hook, Node, contains, has_async_part, is_rubric, walk
from rlmenv.rubrics.user_code import resolve


class NotARubricError(ConfigError, TypeError):
    """Something that cannot score was given as a rubric."""


@dataclass(slots=True)
class HookHandle:
    """A handle removes its hook, through `remove()` or at the end of a `with` block."""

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


class Rubric(Node):
    """A rubric scores one step of an episode.

    Write `forward(action, observation)`, sync or async. Rubrics that are set as attributes become children.

    Attributes:
        last_score: The latest score, or `None` if the latest call skipped this component.
        task_info: The `TaskInfo` of the episode that is being scored.
        shared_attributes: Names of attributes that `clone` shares rather than copies, such as a large table.
    """

    shared_attributes: ClassVar[tuple[str, ...]] = ()

    last_score: float | None
    _rubric_children: Mapping[str, "Rubric"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # Set up here, so that an `__init__` without `super()` works too.
        vars(self).update(last_score=None, _rubric_children={}, _forward_pre_hooks=[], _forward_hooks=[])
        return self

    def __init__(self) -> None:
        """The base class takes no arguments."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        propagate_methods(cls)

    # Scoring

    @abstractmethod
    def forward(self, action: Any, observation: Any) -> Any:
        """Return the score of one step, as a finite number."""

    def __call__(self, action: Any, observation: Any) -> Any:
        """Score one step, with hooks. The result is a float, or an awaitable of one if `is_awaitable`."""
        return call(self, action, observation)

    async def evaluate(self, action: Any, observation: Any) -> Score:
        """Score one step and explain it, component by component. A user's sync code never blocks the event loop."""
        _, score = await explain(self, action, observation)
        return score

    @property
    def is_awaitable(self) -> bool:
        """This is true if the rubric or any descendant is async, so that a call must be awaited."""
        return has_async_part(self)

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
        """Iterate over the direct children, in the order in which they were added."""
        return iter(self._rubric_children.values())

    def named_children(self) -> Iterator[tuple[str, "Rubric"]]:
        """Iterate over the direct children, with their names."""
        return iter(self._rubric_children.items())

    def rubrics(self) -> Iterator["Rubric"]:
        """Iterate over every descendant, depth first."""
        return iter(walk(self)[1:])

    def named_rubrics(self, prefix: str = "") -> Iterator[tuple[str, "Rubric"]]:
        """Iterate over every descendant, depth first, with its dotted name."""
        for name, child in self._rubric_children.items():
            path = f"{prefix}.{name}" if prefix else name
            yield path, child
            yield from child.named_rubrics(path)

    def get_rubric(self, path: str) -> "Rubric":
        """Find the descendant with this dotted name."""
        found = dict(self.named_rubrics())
        if path not in found:
            raise KeyError(
                f"Rubric path not found: {path}. {self._rubric_label} has: {', '.join(found) or 'no children'}."
            )
        return found[path]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._rubric_settings:
            value = checked_setting(self, name, value)
        elif is_rubric(value) or (name in self._rubric_children and callable(value)):
            value = self._as_child(value)
            self._set_children({**self._rubric_children, name: value})
        elif name in self._rubric_children:
            self._remove_child(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._remove_child(name)

    def _as_child(self, value: object) -> "Rubric":
        """`value` as a rubric that may become a child of this one."""
        child = as_rubric(value)
        if contains(child, self):
            raise ConfigError(
                f"{self._rubric_label} cannot contain itself. Keep a link to a parent in a `weakref.ref`."
            )
        return child

    def _remove_child(self, name: str) -> None:
        self._set_children({key: child for key, child in self._rubric_children.items() if key != name})

    def _set_children(self, children: Mapping[str, "Rubric"]) -> None:
        vars(self)["_rubric_children"] = children  # Replaced whole, so that a walk in progress is not disturbed.

    # Episodes and state. `propagation` takes `reset`, `set_expected` and the state to every descendant.

    def reset(self) -> None:
        """Make the whole tree forget the episode: its trajectories and its expected answer."""

    def set_expected(self, expected: Any) -> None:
        """Give the whole tree this episode's right answer. `None` means that there is none."""

    def set_task_info(self, task: TaskInfo) -> None:
        """Give the whole tree this episode's task, as `self.task_info`. An episode does this for its rubric."""
        for node in walk(self):
            if isinstance(getattr(node, "task_info", None), TaskInfo):  # A subclass may use the name for its own data.
                vars(node)["task_info"] = task

    def state_dict(self) -> dict[str, Any]:
        """Return the settings of the whole tree, with a child's under its dotted name."""
        return {name: getattr(self, name) for name in self._rubric_settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load all or part of a `state_dict`. An unknown key or a bad value raises, and changes nothing."""
        for name in self._rubric_settings:
            if name in state:
                setattr(self, name, state[name])

    def _loads_own_state(self) -> bool:
        return type(self).load_state_dict is not Rubric.load_state_dict

    def clone(self) -> Self:
        """Make a copy for one episode. It has its own tree and data, but shares clients, functions and hooks."""
        return clone_tree(self)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={reprlib.repr(getattr(self, name, None))}" for name in self._rubric_settings)
        below = [f"  {line}" for name, child in self.named_children() for line in f"{name}: {child!r}".splitlines()]
        return "\n".join([f"{self._rubric_label}({settings})", *below])


propagate_methods(Rubric)


def as_rubric(value: Any) -> Rubric:
    """Turn a plain `fn(action, observation)` or one of OpenEnv's rubrics into a `Rubric`. Ours are left as they are."""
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


# An evaluation folder's identity hashes the class names of a rubric's parts, so these two names must stay.


class FunctionRubric(Rubric):
    """This rubric scores with a plain `fn(action, observation)`, sync or async.

    A function that also has a parameter `task`, with no default, gets the `TaskInfo` in it.
    """

    _wraps_user_code = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self._takes_task = _takes_task(fn)

    def forward(self, action: Any, observation: Any) -> Any:
        return self.fn(action, observation, **({"task": self.task_info} if self._takes_task else {}))

    def _has_async_forward(self) -> bool:
        return is_async(self.fn)

    @property
    def _rubric_label(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def _takes_task(fn: Callable[..., Any]) -> bool:
    try:
        further = list(inspect.signature(fn).parameters.values())[2:]
        inspect.signature(fn, follow_wrapped=False).bind_partial(task=None)  # A wrapper may supply it itself.
    except (TypeError, ValueError):  # Also, some built-in functions have no signature.
        return False
    return any(parameter.name == "task" and parameter.default is parameter.empty for parameter in further)


class ForeignRubric(Rubric):
    """This rubric wraps one of OpenEnv's, or any callable object with episode state.

    Attributes and items read and write through to the wrapped object, whose children become the wrapper's.
    """

    _wraps_user_code = True
    _foreign: Any

    def __init__(self, wrapped: Any) -> None:
        vars(self)["_foreign"] = wrapped
        self._find_children()

    def _find_children(self) -> None:
        """OpenEnv does not register our rubrics as children, so this looks at the wrapped object's attributes too."""
        members = {**getattr(self._foreign, "_rubric_children", {}), **getattr(self._foreign, "__dict__", {})}
        known = {id(getattr(child, "_foreign", child)): child for child in self._rubric_children.values()}
        children = {
            name: known[id(member)] if id(member) in known else self._as_child(member)
            for name, member in members.items()
            if is_rubric(member)
        }
        self._set_children(children)
        for child in children.values():
            if isinstance(child, ForeignRubric) and _record_foreign_score not in child._foreign._forward_hooks:
                child._foreign.register_forward_hook(_record_foreign_score)

    def forward(self, action: Any, observation: Any) -> Any:
        result = self._foreign(action, observation)
        # Inside an event loop, OpenEnv's `Sequential` gives an awaitable even when nothing in it is async.
        return result if must_be_awaited(self) else resolve(result)

    def reset(self) -> None:
        self._find_children()
        super().reset()
        if hasattr(self._foreign, "reset"):
            self._foreign.reset()

    def set_expected(self, expected: Any) -> None:
        super().set_expected(expected)  # Children first, so that a parent that routes the answer has the last word.
        if hasattr(self._foreign, "set_expected"):
            self._foreign.set_expected(expected)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._foreign.state_dict()) if hasattr(self._foreign, "state_dict") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._foreign.load_state_dict(state)

    def _loads_own_state(self) -> bool:
        return hasattr(self._foreign, "load_state_dict") and bool(self._foreign.state_dict())

    def _has_async_forward(self) -> bool:
        return is_async(self._foreign) or is_async(getattr(self._foreign, "forward", None))

    @property
    def _rubric_label(self) -> str:
        return type(self._foreign).__name__

    def __getattr__(self, name: str) -> Any:
        if name == "_foreign" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._foreign, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._foreign, name, value)
        self._find_children()

    def __getitem__(self, key: Any) -> Any:
        return self._foreign[key]

    def __setitem__(self, key: Any, rubric: Any) -> None:
        self._foreign[key] = rubric
        self._find_children()

    def __iter__(self) -> Iterator[Any]:
        yield from self._foreign

    def __len__(self) -> int:
        return len(self._foreign)

    def __bool__(self) -> bool:
        return True


def _record_foreign_score(wrapped: Any, action: Any, observation: Any, score: Any) -> None:
    """A hook on OpenEnv's inner rubrics. Their parents call them and not our wrappers, so no record is made."""
    if (outer := current_record.get()) is not None:
        for rubric in walk(outer.rubric):
            if isinstance(rubric, ForeignRubric) and rubric._foreign is wrapped:
                CallRecord(rubric, outer).finish(score)
                return
