"""Copy a rubric for one episode: its tree and its data, but not the services that it talks to."""

import copy
import functools
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag on the classes that are written in C.
_HOOK_LISTS = ("_forward_pre_hooks", "_forward_hooks")
_EMPTY_CELL = CellType()
_MEMBERS = -1  # In a memo, where no object has this id: the ids of the rubrics in the tree.
_SERVICE_METHODS = ("complete", "close", "aclose", "__enter__", "__aenter__")


def is_rubric(value: object) -> bool:
    """Whether `value` is one of our rubrics or one of OpenEnv's, which we never import."""
    return hasattr(type(value), "named_rubrics") and hasattr(value, "_rubric_children")


def clone_tree(root: T, members: Iterable[object]) -> T:
    ids = {id(part) for member in members for part in (member, vars(member).get("_foreign", member))}
    return _clone_node(root, {_MEMBERS: ids})


def _clone_node(node: T, memo: dict[int, Any]) -> T:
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
            state[name] = {key: _clone_node(child, memo) for key, child in value.items()}
        elif name == "_foreign":
            state[name] = _clone_node(value, memo)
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
    known = len(memo)
    twin = copy.deepcopy(value, memo)
    # From Python 3.14, `deepcopy` keeps a function without looking in the memo.
    if any(type(entry) is FunctionType and id(entry) != key for key, entry in memo.items()):
        for fresh in [entry for key, entry in list(memo.items())[known:] if key not in (id(memo), id(entry))]:
            _put_rebound_in(fresh, memo)
    return _rebound(twin, memo)


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """`value` with the clone's functions, if it is one or is an immutable holder of some."""
    if type(value) is FunctionType:
        return memo.get(id(value), value)
    if isinstance(value, tuple | frozenset):
        items = [_rebound(item, memo) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value


def _put_rebound_in(fresh: Any, memo: dict[int, Any]) -> None:
    if isinstance(fresh, dict | list | set | deque):
        held = tuple(fresh.items() if isinstance(fresh, dict) else fresh)
        if (items := _rebound(held, memo)) is not held:
            fresh.clear()
            if isinstance(fresh, dict):
                fresh.update(dict(items))
            else:
                (fresh.update if isinstance(fresh, set) else fresh.extend)(items)
    for name, item in (_attributes(fresh) or {}).items():
        if (rebound := _rebound(item, memo)) is not item:
            object.__setattr__(fresh, name, rebound)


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
        _clone_node(value if is_rubric(value) else value.__self__, memo)
    elif isinstance(value, list | tuple | set | frozenset | deque | dict):
        is_data = _sort_out_all([*value, *value.values()] if isinstance(value, dict) else value, memo, seen)
    elif callable(value) or isinstance(value, ModuleType):
        _rebind(value, memo)
    elif not (isinstance(value, bytearray) or hasattr(type(value), "__array__")):
        is_service = any(hasattr(type(value), method) for method in _SERVICE_METHODS)
        parts = None if is_service else _attributes(value)
        is_data = not is_service and (parts is None or _sort_out_all(parts.values(), memo, seen))
        if parts is None or not is_data:
            memo.setdefault(id(value), value)
    seen[id(value)] = is_data
    return is_data


def _rebind(value: Any, memo: dict[int, Any]) -> Any:
    """What a clone uses for a function or for something that one holds: `value`, unless it leads back into the tree.

    A `lambda` that uses `self` would otherwise score with the original, which knows nothing of the clone's episode.
    """
    if id(value) in memo[_MEMBERS]:
        return _clone_node(value, memo)
    if isinstance(value, MethodType) and id(value.__self__) in memo[_MEMBERS]:
        return MethodType(value.__func__, _clone_node(value.__self__, memo))
    if is_rubric(value) or not (callable(value) or isinstance(value, ModuleType)):
        return value
    if id(value) not in memo:
        memo[id(value)] = value  # A function may hold itself.
        if type(value) is functools.partial:
            memo[id(value)] = _rebind_partial(value, memo)
        elif isinstance(value, FunctionType):
            memo[id(value)] = _rebind_function(value, memo)
    return memo[id(value)]


def _rebind_all(values: Iterable[Any], memo: dict[int, Any]) -> list[Any] | None:
    """`None` if nothing changes."""
    pairs = [(value, _rebind(value, memo)) for value in values]
    return None if all(old is new for old, new in pairs) else [new for _, new in pairs]


def _rebind_partial(fn: functools.partial[Any], memo: dict[int, Any]) -> Any:
    if (parts := _rebind_all([fn.func, *fn.args, *fn.keywords.values()], memo)) is None:
        return fn
    count = 1 + len(fn.args)
    return functools.partial(parts[0], *parts[1:count], **dict(zip(fn.keywords, parts[count:], strict=True)))


def _rebind_function(fn: FunctionType, memo: dict[int, Any]) -> Any:
    cells = fn.__closure__ or ()
    held = [None if cell == _EMPTY_CELL else cell.cell_contents for cell in cells]
    if (parts := _rebind_all([*held, *(fn.__defaults__ or ())], memo)) is None:
        return fn
    closure = tuple(cell if old is new else CellType(new) for cell, old, new in zip(cells, held, parts, strict=False))
    twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, tuple(parts[len(cells) :]) or None, closure)
    twin.__kwdefaults__ = fn.__kwdefaults__
    vars(twin).update(vars(fn))
    return twin


def _sort_out_all(values: Iterable[Any], memo: dict[int, Any], seen: dict[int, bool]) -> bool:
    return all([_sort_out(value, memo, seen) for value in values])  # noqa: C419 (each one must be visited)


def _attributes(value: object) -> dict[str, Any] | None:
    """What an ordinary object holds, or `None` for one that is opaque or has its own idea of a copy."""
    kind = type(value)
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not (isinstance(value, SimpleNamespace | BaseModel) or (is_ordinary and not kind.__flags__ & _IMMUTABLE_TYPE)):
        return None
    slots = [slot for base in kind.__mro__ for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
    return getattr(value, "__dict__", {}) | {slot.__name__: getattr(value, slot.__name__, None) for slot in slots}
