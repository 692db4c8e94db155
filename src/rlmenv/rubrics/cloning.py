"""Copy a rubric for one episode: its tree and its data, but not the services that it talks to.

`copy.deepcopy` copies the data. It takes an object's entry in its memo for that object's copy, so each attribute is
first searched for what needs other treatment, and that is entered in the memo:

- A rubric is cloned in the same way.
- A service (a client, a lock, a module, a function) stands for itself.
- A function that holds a part of the tree is rebuilt around the clone's part. A `lambda` that uses `self` would
  otherwise score with the original, which knows nothing of the clone's episode.
"""

import copy
import functools
from collections import deque
from collections.abc import Iterable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from rlmenv.rubrics.task import TaskInfo
from rlmenv.rubrics.tree import N, is_rubric, walk

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag on the classes that are written in C.
_HOOK_LISTS = ("_forward_pre_hooks", "_forward_hooks")
_EMPTY_CELL = CellType()
_SERVICE_METHODS = ("complete", "close", "aclose", "__enter__", "__aenter__")


def clone_tree(root: N) -> N:
    """Copy `root` and its descendants. An object that is in several places stays one object."""
    members = {id(part) for node in walk(root) for part in (node, vars(node).get("_foreign", node))}
    clone: N = _Cloner(members).clone(root)
    return clone


class _Cloner:
    """The work of one `clone_tree`. It copies OpenEnv's rubrics too, which have the same private attributes."""

    def __init__(self, members: set[int]) -> None:
        self._members = members  # The ids of the rubrics in the tree, and of the objects that they wrap.
        self._memo: dict[int, Any] = {}
        self._has_rebuilt_function = False

    def clone(self, rubric: Any) -> Any:
        if id(rubric) in self._memo:
            return self._memo[id(rubric)]
        twin = self._memo[id(rubric)] = object.__new__(type(rubric))
        shared = getattr(type(rubric), "shared_attributes", ())
        for name, value in tuple(vars(rubric).items()):
            vars(twin)[name] = value if name in shared else self._copy_attribute(name, value)
        if isinstance(state := object.__getstate__(rubric), tuple):  # Its class has `__slots__` too.
            for name, value in state[1].items():
                object.__setattr__(twin, name, value if name in shared else self._copy_data(value))
        return twin

    def _copy_attribute(self, name: str, value: Any) -> Any:
        if type(value) in _ATOMS or type(value) is TaskInfo:
            return value
        if name == "_rubric_children":
            return {key: self.clone(child) for key, child in value.items()}
        if name == "_foreign":
            return self.clone(value)
        if name == "_trajectory" and type(value) is list:
            return list(value)  # Past steps do not change.
        if name in _HOOK_LISTS and not any(map(_is_rubric_method, value)):
            return value  # The list itself is shared, so that a hook's handle removes it from the clones too.
        return self._copy_data(value)

    def _copy_data(self, value: Any) -> Any:
        self._search(value, {})
        known = len(self._memo)
        twin = copy.deepcopy(value, self._memo)
        # From Python 3.14, `deepcopy` keeps a function without looking in the memo, so rebuilt ones are put in here.
        if self._has_rebuilt_function:
            for key, entry in list(self._memo.items())[known:]:
                if key not in (id(self._memo), id(entry)):  # Neither `deepcopy`'s own notes nor a shared object.
                    self._swap_functions_inside(entry)
        return self._with_functions_swapped(twin)

    # Telling data from services

    def _search(self, value: Any, seen: dict[int, bool]) -> bool:
        """Enter in the memo all that `deepcopy` must not copy itself. Gives whether `value` holds no service."""
        if type(value) in _ATOMS:
            return True
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = is_data = True
        if is_rubric(value):
            self.clone(value)
        elif _is_rubric_method(value):
            self.clone(value.__self__)
        elif isinstance(value, dict):
            is_data = self._search_all([*value, *value.values()], seen)
        elif isinstance(value, list | tuple | set | frozenset | deque):
            is_data = self._search_all(value, seen)
        elif callable(value) or isinstance(value, ModuleType):
            self._rebind(value)
        elif not (isinstance(value, bytearray) or hasattr(type(value), "__array__")):
            is_data = self._search_object(value, seen)
        seen[id(value)] = is_data
        return is_data

    def _search_all(self, values: Iterable[Any], seen: dict[int, bool]) -> bool:
        return all([self._search(value, seen) for value in values])  # noqa: C419 (each one must be searched)

    def _search_object(self, value: object, seen: dict[int, bool]) -> bool:
        """An object is copied only if we can see into it, and it neither is nor holds a service."""
        is_service = any(hasattr(type(value), method) for method in _SERVICE_METHODS)
        attributes = None if is_service else _attributes(value)
        if attributes is not None and self._search_all(attributes.values(), seen):
            return True
        self._memo.setdefault(id(value), value)
        return not is_service and attributes is None  # What holds an opaque value, such as a date, is still data.

    # Pointing functions at the clone

    def _rebind(self, value: Any) -> Any:
        """What the clone uses for a function, or for what one holds: `value` itself, unless it leads into the tree."""
        if id(value) in self._members:
            return self.clone(value)
        if isinstance(value, MethodType) and id(value.__self__) in self._members:
            return MethodType(value.__func__, self.clone(value.__self__))
        if is_rubric(value) or not (callable(value) or isinstance(value, ModuleType)):
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value  # A function may hold itself.
            if type(value) is functools.partial:
                self._memo[id(value)] = self._rebind_partial(value)
            elif isinstance(value, FunctionType):
                self._memo[id(value)] = self._rebind_function(value)
        return self._memo[id(value)]

    def _rebind_partial(self, fn: functools.partial[Any]) -> Any:
        func = self._rebind(fn.func)
        args = [self._rebind(arg) for arg in fn.args]
        keywords = {name: self._rebind(arg) for name, arg in fn.keywords.items()}
        if _are_same([func, *args, *keywords.values()], [fn.func, *fn.args, *fn.keywords.values()]):
            return fn
        return functools.partial(func, *args, **keywords)

    def _rebind_function(self, fn: FunctionType) -> FunctionType:
        old_closure, old_defaults = fn.__closure__ or (), fn.__defaults__ or ()
        closure = tuple(map(self._rebind_cell, old_closure))
        defaults = tuple(map(self._rebind, old_defaults))
        if _are_same(closure + defaults, old_closure + old_defaults):
            return fn
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, defaults or None, closure)
        twin.__kwdefaults__ = fn.__kwdefaults__
        vars(twin).update(vars(fn))
        self._has_rebuilt_function = True
        return twin

    def _rebind_cell(self, cell: CellType) -> CellType:
        if cell == _EMPTY_CELL:
            return cell
        contents = self._rebind(cell.cell_contents)
        return cell if contents is cell.cell_contents else CellType(contents)

    def _swap_functions_inside(self, copied: Any) -> None:
        """Replace the functions that a fresh copy holds as its items or attributes with the rebuilt ones."""
        if isinstance(copied, dict | list | set | deque):
            old = tuple(copied.items() if isinstance(copied, dict) else copied)
            if (new := self._with_functions_swapped(old)) is not old:
                copied.clear()
                if isinstance(copied, dict):
                    copied.update(dict(new))
                elif isinstance(copied, set):
                    copied.update(new)
                else:
                    copied.extend(new)
        for name, value in (_attributes(copied) or {}).items():
            if (swapped := self._with_functions_swapped(value)) is not value:
                object.__setattr__(copied, name, swapped)

    def _with_functions_swapped(self, value: Any) -> Any:
        """The same for what cannot be changed in place: a function, a tuple or a frozen set."""
        if type(value) is FunctionType:
            return self._memo.get(id(value), value)
        if isinstance(value, tuple | frozenset):
            items = [self._with_functions_swapped(item) for item in value]
            if not _are_same(items, value):
                return getattr(value, "_make", type(value))(items)  # A named tuple is built by `_make`.
        return value


def _are_same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))


def _is_rubric_method(value: object) -> bool:
    return isinstance(value, MethodType) and is_rubric(value.__self__)


def _attributes(value: object) -> dict[str, Any] | None:
    """What an ordinary object holds, or `None` for one that is opaque or has its own idea of a copy."""
    kind = type(value)
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    if not (isinstance(value, SimpleNamespace | BaseModel) or (is_ordinary and not kind.__flags__ & _IMMUTABLE_TYPE)):
        return None
    slots = [slot for base in kind.__mro__ for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
    return getattr(value, "__dict__", {}) | {slot.__name__: getattr(value, slot.__name__, None) for slot in slots}
