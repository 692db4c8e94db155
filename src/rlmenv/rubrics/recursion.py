"""Make `reset`, `set_expected` and the state methods reach a whole tree.

In OpenEnv these do nothing in the base class, so its users override them without calling `super()`. Each override is
therefore wrapped: it runs as written, and then the wrapper reaches whichever children it left out.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from rlmenv.errors import ConfigError
from rlmenv.rubrics.calls import wait

if TYPE_CHECKING:
    from rlmenv.rubrics.base import Rubric

Method = Callable[..., Any]
Visit = tuple[str, int]  # A method's name and a rubric's id.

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


@dataclass
class _Sweep:
    """One outermost call: where it has been, and which visit is its own next step."""

    reached: set[Visit] = field(default_factory=set)
    current: Visit | None = None
    is_over: bool = False  # A task that an override starts inherits the sweep, and may outlive it.

    def visit(self, name: str, rubric: "Rubric", *args: Any) -> None:
        if (name, id(rubric)) not in self.reached:
            self.current = (name, id(rubric))
            getattr(rubric, name)(*args)


_sweep: ContextVar[_Sweep | None] = ContextVar("sweep", default=None)


@contextmanager
def _sweeping() -> Iterator[_Sweep]:
    outer = _sweep.get()
    sweep = _Sweep() if outer is None or outer.is_over else outer
    token, before = _sweep.set(sweep), sweep.current
    try:
        yield sweep
    finally:
        sweep.current, sweep.is_over = before, sweep is not outer
        _sweep.reset(token)


def _broadcasting(name: str, method: Method) -> Method:
    def wrapper(self: "Rubric", *args: Any, **kwargs: Any) -> Any:
        with _sweeping() as sweep:
            visit = (name, id(self))
            if sweep.reached and visit != sweep.current:  # An override calls this itself, perhaps with another value.
                sweep.reached.difference_update((name, id(rubric)) for rubric in self._rubric_tree())
            sweep.current = visit
            sweep.reached.add(visit)
            if isawaitable(result := method(self, *args, **kwargs)):
                result = wait(result)
            passed_on = (*args, *kwargs.values())[:1] if name == "set_expected" else ()
            for child in self._rubric_children.values():
                sweep.visit(name, child, *passed_on)
            return result

    return wrapper


async def reset_async(root: "Rubric") -> None:
    """Reset a tree, through `reset_async` for each component that has one."""
    with _sweeping() as sweep:
        for rubric in root._rubric_tree():
            if hasattr(rubric, "reset_async") and ("reset", id(rubric)) not in sweep.reached:
                if isawaitable(result := rubric.reset_async()):
                    await result
                sweep.reached.add(("reset", id(rubric)))
        for rubric in root._rubric_tree():
            sweep.visit("reset", rubric)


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
    component = f"{path} ({rubric._rubric_label})" if path else rubric._rubric_label
    if not isinstance(state, Mapping):
        raise ConfigError(f"The state of {component} must be a dict, not {type(state).__name__}.")
    own, by_child = _split(rubric, state)
    saved = _split(rubric, rubric.state_dict())[0] if own else {}
    for key, value in own.items():
        if key not in saved and (saved or not rubric._loads_own_state()):
            choices = ", ".join([*map(str, saved), *(f"{name}.*" for name in rubric._rubric_children)]) or "none"
            raise StateKeyError(f"Rubric {component} cannot load the unknown state key {key!r}. Its keys: {choices}.")
        if key not in rubric._rubric_settings and not rubric._loads_own_state() and value != saved[key]:
            raise ConfigError(f"Rubric {component} saves {key!r}, but has no load_state_dict to restore it.")
    for name, child_state in by_child.items():
        _check_keys(rubric._rubric_children[name], child_state, f"{path}.{name}" if path else name)


_WRAPPERS: dict[str, Callable[[str, Method], Method]] = {
    "reset": _broadcasting,
    "set_expected": _broadcasting,
    "state_dict": _saving,
    "load_state_dict": _restoring,
}
