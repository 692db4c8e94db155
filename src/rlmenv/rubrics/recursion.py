"""Make `reset`, `set_expected` and the state methods reach a whole tree.

In OpenEnv these do nothing in the base class, so its users override them without calling `super()`. Each override is
therefore wrapped: it runs as written, and then the wrapper reaches whichever children it left out.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from rlmenv.errors import ConfigError
from rlmenv.rubrics.calls import wait

if TYPE_CHECKING:
    from rlmenv.rubrics.base import Rubric

Method = Callable[..., Any]

_reached: ContextVar[set[tuple[str, int]] | None] = ContextVar("reached", default=None)
_loading: ContextVar[tuple[int, ...]] = ContextVar("loading", default=())


class StateKeyError(ConfigError, KeyError):
    """A state holds a key that no component has."""

    __str__ = Exception.__str__


def wrap_overrides(cls: type) -> None:
    for name, wrap in _WRAPPERS.items():
        method = getattr(cls, name)
        if not getattr(method, "_reaches_tree", False):
            wrapper = functools.wraps(method)(wrap(name, method))
            wrapper._reaches_tree = True  # type: ignore[attr-defined]
            setattr(cls, name, wrapper)


def _broadcasting(name: str, method: Method) -> Method:
    def wrapper(self: "Rubric", *args: Any, **kwargs: Any) -> Any:
        reached = _reached.get()
        token = None if reached is not None else _reached.set(reached := set())
        try:
            reached.add((name, id(self)))
            if isawaitable(result := method(self, *args, **kwargs)):
                result = wait(result)
            passed_on = (*args, *kwargs.values())[:1] if name == "set_expected" else ()
            for child in tuple(self._rubric_children.values()):
                if (name, id(child)) not in reached:
                    getattr(child, name)(*passed_on)
            return result
        finally:
            if token is not None:
                _reached.reset(token)

    return wrapper


@contextmanager
def _tracking() -> Iterator[set[tuple[str, int]]]:
    reached: set[tuple[str, int]] = set()
    token = _reached.set(reached)
    try:
        yield reached
    finally:
        _reached.reset(token)


async def reset_async(root: "Rubric") -> None:
    """Reset a tree, through `reset_async` for each component that has one."""
    rubrics = (root, *root.rubrics())
    with _tracking() as reached:
        for rubric in rubrics:
            if hasattr(rubric, "reset_async") and ("reset", id(rubric)) not in reached:
                if isawaitable(result := rubric.reset_async()):
                    await result
                reached.add(("reset", id(rubric)))
        for rubric in rubrics:
            if ("reset", id(rubric)) not in reached:
                rubric.reset()


def _saving(_: str, method: Method) -> Method:
    def wrapper(self: "Rubric") -> dict[str, Any]:
        state = dict(method(self))
        for name, child in self.named_children():
            state.update({f"{name}.{key}": value for key, value in child.state_dict().items()})
        return state

    return wrapper


def _restoring(_: str, method: Method) -> Method:
    def load(self: "Rubric", state: Mapping[str, Any]) -> None:
        own, by_child = _split(self, state)
        method(self, own)
        for name, child_state in by_child.items():
            self._rubric_children[name].load_state_dict(child_state)

    def wrapper(self: "Rubric", state: Mapping[str, Any]) -> None:
        outer = _loading.get()
        if id(self) in outer:  # An override calling `super()`.
            method(self, state)
            return
        token = _loading.set((*outer, id(self)))
        try:
            if outer:
                load(self, state)
                return
            _check_keys(self, state, "")
            before = self.state_dict()
            try:
                load(self, state)
            except Exception:
                load(self, {key: value for key, value in before.items() if key in state})
                raise
        finally:
            _loading.reset(token)

    return wrapper


def _split(rubric: "Rubric", state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A state's own keys, and those of each child."""
    own: dict[str, Any] = {}
    by_child: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        owners = [name for name in rubric._rubric_children if str(key).startswith(f"{name}.")]
        if owner := max(owners, key=len, default=None):  # A `RubricDict` key may hold dots itself.
            by_child.setdefault(owner, {})[key[len(owner) + 1 :]] = value
        else:
            own[key] = value
    return own, by_child


def _check_keys(rubric: "Rubric", state: Mapping[str, Any], path: str) -> None:
    component = f"{path} ({rubric._label})" if path else rubric._label
    if not isinstance(state, Mapping):
        raise ConfigError(f"The state of {component} must be a dict, not {type(state).__name__}.")
    own, by_child = _split(rubric, state)
    known = list(rubric._settings)
    if rubric._loads_own_state():
        known = list(_split(rubric, rubric.state_dict())[0] or own)
    for key in own:
        if key not in known:
            choices = ", ".join([*map(str, known), *(f"{name}.*" for name in rubric._rubric_children)]) or "none"
            raise StateKeyError(f"Rubric {component} cannot load the unknown state key {key!r}. Its keys: {choices}.")
    for name, child_state in by_child.items():
        _check_keys(rubric._rubric_children[name], child_state, f"{path}.{name}" if path else name)


_WRAPPERS: dict[str, Callable[[str, Method], Method]] = {
    "reset": _broadcasting,
    "set_expected": _broadcasting,
    "state_dict": _saving,
    "load_state_dict": _restoring,
}
