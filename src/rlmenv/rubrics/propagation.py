"""Make `reset`, `set_expected`, `state_dict` and `load_state_dict` reach a whole tree.

In OpenEnv these do nothing in the base class, so its users override them without calling `super()`. Each override is
therefore wrapped: it runs as written, and then the wrapper reaches whichever children it left out.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeAlias

from rlmenv.rubrics.settings import require_loadable, split_state
from rlmenv.rubrics.tree import Node, walk
from rlmenv.rubrics.user_code import resolve

_Method: TypeAlias = Callable[..., Any]
_Reached: TypeAlias = set[tuple[str, int]]  # Each is a method's name and a rubric's id.


def propagate_methods(cls: type) -> None:
    """Wrap each of the four methods of `cls` that is not wrapped already."""
    wrappers: dict[str, Callable[[_Method], _Method]] = {
        "reset": functools.partial(_broadcasting, "reset"),
        "set_expected": functools.partial(_broadcasting, "set_expected"),
        "state_dict": _saving,
        "load_state_dict": _loading,
    }
    for name, wrap in wrappers.items():
        method = getattr(cls, name)
        if not getattr(method, "_propagates", False):
            wrapper = functools.wraps(method)(wrap(method))
            vars(wrapper)["_propagates"] = True
            setattr(cls, name, wrapper)


@dataclass
class _Visit:
    """One method running on one rubric. All the visits of one outermost call share `reached`."""

    method: str
    rubric: Node
    reached: _Reached
    is_over: bool = False  # A task that an override starts inherits the visit, and may outlive it.


_visit: ContextVar[_Visit | None] = ContextVar("visit", default=None)


def _is_visiting(method: str, rubric: Node) -> bool:
    """Whether a call belongs to the visit in progress, as an override's call of `super()` does."""
    visit = _visit.get()
    return visit is not None and not visit.is_over and visit.method == method and visit.rubric is rubric


@contextmanager
def _visiting(method: str, rubric: Node) -> Iterator[_Reached]:
    outer = _visit.get()
    visit = _Visit(method, rubric, set() if outer is None or outer.is_over else outer.reached)
    token = _visit.set(visit)
    try:
        yield visit.reached
    finally:
        visit.is_over = True
        _visit.reset(token)


# `reset` and `set_expected`


def _broadcasting(name: str, method: _Method) -> _Method:
    def wrapper(self: Node, *args: Any, **kwargs: Any) -> Any:
        is_fresh_call = not _is_visiting(name, self)
        with _visiting(name, self) as reached:
            if is_fresh_call:  # An override may call a child again, as with an expected answer meant only for it.
                reached.difference_update((name, id(node)) for node in walk(self))
            reached.add((name, id(self)))
            result = resolve(method(self, *args, **kwargs))
            passed_on = (*args, *kwargs.values())[:1] if name == "set_expected" else ()
            for child in self._rubric_children.values():
                _call_unless_reached(reached, name, child, *passed_on)
            return result

    return wrapper


def _call_unless_reached(reached: _Reached, name: str, rubric: Node, *args: Any) -> None:
    if (name, id(rubric)) not in reached:
        with _visiting(name, rubric):
            getattr(rubric, name)(*args)


async def reset_async(root: Node) -> None:
    """Reset a tree from async code. A component that has a `reset_async` method gets that in place of `reset`."""
    with _visiting("reset_async", root) as reached:
        for rubric in walk(root):
            if hasattr(rubric, "reset_async") and ("reset", id(rubric)) not in reached:
                if isawaitable(result := rubric.reset_async()):
                    await result
                reached.add(("reset", id(rubric)))
        for rubric in walk(root):
            _call_unless_reached(reached, "reset", rubric)


# `state_dict` and `load_state_dict`


def _saving(method: _Method) -> _Method:
    def wrapper(self: Node) -> dict[str, Any]:
        state = dict(method(self))
        for name, child in self._rubric_children.items():
            state.update({f"{name}.{key}": value for key, value in child.state_dict().items()})
        return state

    return wrapper


def _loading(method: _Method) -> _Method:
    def load(self: Node, state: Mapping[str, Any]) -> None:
        own, by_child = split_state(self, state)
        method(self, own)
        for name, child_state in by_child.items():
            self._rubric_children[name].load_state_dict(child_state)

    def wrapper(self: Node, state: Mapping[str, Any]) -> None:
        if _is_visiting("load_state_dict", self):
            method(self, state)
            return
        with _visiting("load_state_dict", self):
            require_loadable(self, state)
            before = self.state_dict()
            try:
                load(self, state)
            except Exception:  # A bad value must leave the tree as it was.
                load(self, {key: value for key, value in before.items() if key in state})
                raise

    return wrapper
