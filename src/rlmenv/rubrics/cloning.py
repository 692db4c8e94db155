"""Copy a rubric for one episode: its tree and its data, but not the services that it talks to."""

import copy
from collections import deque
from collections.abc import Iterable
from types import MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag on the classes that are written in C.
_HOOK_LISTS = ("_forward_pre_hooks", "_forward_hooks")
_SERVICE_METHODS = ("complete", "close", "aclose", "__enter__", "__aenter__")


def is_rubric(value: object) -> bool:
    """Whether `value` is one of our rubrics or one of OpenEnv's, which we never import."""
    return hasattr(type(value), "named_rubrics") and hasattr(value, "_rubric_children")


def clone_node(node: T, memo: dict[int, Any]) -> T:
    """Copy `node` attribute by attribute. `memo` is `copy.deepcopy`'s, so what was one object stays one."""
    if id(node) in memo:
        return memo[id(node)]  # type: ignore[no-any-return]
    twin = memo[id(node)] = object.__new__(type(node))
    shared = getattr(type(node), "shared_attributes", ())
    state = vars(twin)
    for name, value in tuple(vars(node).items()):
        if type(value) in _ATOMS or name in shared:
            state[name] = value
        elif name == "_cached_outline":
            state[name] = None
        elif name == "_rubric_children":
            state[name] = {key: clone_node(child, memo) for key, child in value.items()}
        elif name == "_foreign":
            state[name] = clone_node(value, memo)
        elif name == "_trajectory" and type(value) is list:
            state[name] = list(value)  # Past steps do not change.
        elif name in _HOOK_LISTS and not any(map(_is_rubric_method, value)):
            state[name] = value
        else:
            state[name] = _copy(value, memo)
    if isinstance(stored := object.__getstate__(node), tuple):  # Its class has `__slots__` too.
        for name, value in stored[1].items():
            object.__setattr__(twin, name, value if name in shared else _copy(value, memo))
    return twin


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    _sort_out(value, memo, {})
    return copy.deepcopy(value, memo)


def _is_rubric_method(value: object) -> bool:
    return isinstance(value, MethodType) and is_rubric(value.__self__)


def _sort_out(value: Any, memo: dict[int, Any], seen: dict[int, bool]) -> bool:
    """Enter in `memo` all that `deepcopy` must not copy itself. Gives whether `value` holds no service."""
    if type(value) in _ATOMS:
        return True
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = is_data = True
    if is_rubric(value) or _is_rubric_method(value):
        clone_node(value if is_rubric(value) else value.__self__, memo)
    elif isinstance(value, list | tuple | set | frozenset | deque | dict):
        is_data = _sort_out_all([*value, *value.values()] if isinstance(value, dict) else value, memo, seen)
    elif callable(value) or isinstance(value, ModuleType):
        memo.setdefault(id(value), value)
    elif not (isinstance(value, bytearray) or hasattr(type(value), "__array__")):
        is_service = any(hasattr(type(value), method) for method in _SERVICE_METHODS)
        parts = None if is_service else _attributes(value)
        is_data = not is_service and (parts is None or _sort_out_all(parts, memo, seen))
        if parts is None or not is_data:
            memo.setdefault(id(value), value)
    seen[id(value)] = is_data
    return is_data


def _sort_out_all(values: Iterable[Any], memo: dict[int, Any], seen: dict[int, bool]) -> bool:
    return all([_sort_out(value, memo, seen) for value in values])  # noqa: C419 (each one must be visited)


def _attributes(value: object) -> list[Any] | None:
    """What an ordinary object holds, or `None` for one that is opaque or has its own idea of a copy."""
    kind = type(value)
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not (isinstance(value, SimpleNamespace | BaseModel) or (is_ordinary and not kind.__flags__ & _IMMUTABLE_TYPE)):
        return None
    slots = [slot for base in kind.__mro__ for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, slot.__name__, None) for slot in slots)]
