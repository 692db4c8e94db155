"""A rubric's fingerprint: a digest of each piece of code and data that decides its scores.

It reads bytecode, because a function may have no source, or source that was edited after it was imported. So comments,
docstrings and the place of a file do not count. A user's own code is followed through all that it names. A library's
code is known by its name alone.
"""

import datetime
import dis
import functools
import hashlib
import json
import numbers
import operator
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from string import Template
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeAlias

from pydantic import BaseModel, PydanticUserError

from rlmenv.llm.request_options import RequestOptions
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.judge_base import Judge
from rlmenv.rubrics.loading import is_library, package_of
from rlmenv.rubrics.tree import is_rubric

Fingerprint: TypeAlias = Mapping[str, str | None]
"""The digest of each part, by a name such as `score.THRESHOLD`. It is `None` for a part that scoring itself changes."""

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_TOLD_BY_REPR = (
    *(str, bytes, numbers.Number, range, Enum, PurePath, datetime.date, datetime.time, datetime.timedelta),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller),
)
_HELD_BY: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    re.Pattern: ("pattern", "flags"),
    defaultdict: ("default_factory",),
    Template: ("template",),
}
# All that counts of a library's object: which function it is or wraps, or the model that it calls.
_LIBRARY_ATTRIBUTES = ("__name__", "__wrapped__", "model", "temperature", "max_tokens", "system_prompt")
_NOT_OF_THE_VERDICT = ("_price", "_cache", "_model_string")  # A judge's client has the model that the last one names.
_BOOKKEEPING = re.compile(r"last_score|task_info|_trajectory|_rubric_(children|times_scored)|_forward_\w*hooks")
_CONNECTION = re.compile(r"\w*(api_key|base_url)", re.IGNORECASE)  # These may change between runs.
_MOST_NAMED_ITEMS = 50  # A larger collection is one part.
_LONGEST_NAME = 600  # This bounds the depth of the search.


def fingerprint(rubric: Rubric) -> dict[str, str]:
    """Give the digest of each part of `rubric`, by its name. This calls none of the rubric's code."""
    return _Reader().read(rubric)


def changed_parts(before: Fingerprint, after: Fingerprint) -> list[str]:
    """Name the parts that differ. A part that only one side has is a change in the part that holds it."""
    return [name for name, was in before.items() if was is not None and after.get(name) not in (None, was)]


class _Reader:
    """The work of one `fingerprint`. Functions and classes are named as in their source, and data by its holder."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}
        self._seen: dict[int, tuple[str, object]] = {}  # The object is kept, so that its id is not used again.
        self._unread: deque[tuple[str, FunctionType | type]] = deque()
        self._namesakes = Counter[str]()
        self._packages: set[str] = set()  # Those that the rubric comes from, which count even if they are installed.

    def read(self, rubric: Rubric) -> dict[str, str]:
        self._add("rubric", rubric)
        while self._unread:
            name, definition = self._unread.popleft()
            if isinstance(definition, type):
                self._read_class(name, definition)
            else:
                self._read_function(name, definition)
        return self._parts

    def _add(self, name: str, value: Any) -> None:
        self._parts[name] = _digest(self._describe(name, value) if len(name) < _LONGEST_NAME else None)

    def _add_members(self, name: str, members: Mapping[str, Any]) -> list[str]:
        kept = sorted(key for key in list(members) if not _CONNECTION.fullmatch(key))
        for key in kept:
            self._add(f"{name}.{key}", members[key])
        return kept

    # Data

    def _describe(self, name: str, value: Any) -> object:
        """What tells `value` from another, apart from the parts that this adds for its members."""
        kind = type(value)
        if kind in _ATOMS or issubclass(kind, _TOLD_BY_REPR):
            return value
        if issubclass(kind, FunctionType | type):
            return self._name_definition(value)
        if issubclass(kind, ModuleType):
            return "module" if self._is_own(vars(value)) else value.__name__
        if not issubclass(kind, tuple | frozenset):  # Whether equal ones are the same object is Python's choice.
            if id(value) in self._seen:
                return self._seen[id(value)][0]
            self._seen[id(value)] = name, value
        if is_rubric(value):
            return self._describe_rubric(name, value)
        attributes = self._add_members(name, self._attributes(value))
        return self._name_definition(kind), attributes, self._describe_items(name, value)

    def _describe_rubric(self, name: str, rubric: Any) -> object:
        children = rubric._rubric_children
        attributes = {key: value for key, value in _all_attributes(rubric).items() if not _BOOKKEEPING.fullmatch(key)}
        if hasattr(type(rubric), "_expected"):  # The built-in rubrics keep the latest episode's answer there.
            attributes.pop("_expected", None)
        if isinstance(rubric, Judge):
            attributes = {key: value for key, value in attributes.items() if key not in _NOT_OF_THE_VERDICT}
        self._packages.add(package_of(_namespace(type(rubric))))
        self._packages |= {
            package_of(each.__globals__) for each in attributes.values() if isinstance(each, FunctionType)
        }
        self._add(f"{name}.__class__", type(rubric))
        own = self._add_members(name, {key: value for key, value in attributes.items() if key not in children})
        for key, child in children.items():
            self._add(f"{name}.{key}", child)
        return list(children), [key for key in own if not key.startswith("_")]

    def _attributes(self, value: object) -> dict[str, Any]:
        for kind, names in _HELD_BY.items():
            if issubclass(type(value), kind):
                return {name: getattr(value, name) for name in names}
        attributes, requests = _all_attributes(value), {}
        if type(attributes.get("request_options")) is RequestOptions:
            requests = attributes.pop("request_options").recorded()  # An unset one adds nothing, nor a header's value.
        if type(value) is SimpleNamespace or is_dataclass(type(value)) or self._is_own(_namespace(type(value))):
            return {"__class__": type(value), **attributes, **requests}
        if callable(value):
            attributes["__name__"] = getattr(value, "__name__", None)
        return {name: attributes[name] for name in _LIBRARY_ATTRIBUTES if name in attributes} | requests

    def _describe_items(self, name: str, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, set | frozenset):
            return sorted(map(self._digest_whole, list(value)))
        if hasattr(kind, "tobytes") and hasattr(kind, "dtype") and not value.dtype.hasobject:  # A NumPy array.
            return value.shape, hashlib.sha256(value.tobytes()).digest()
        if issubclass(kind, dict | MappingProxyType):
            keys, items = list(value), list(value.values())
        elif issubclass(kind, list | tuple | deque):
            keys, items = [], list(value)
        else:
            return None
        described_keys = list(map(self._digest_whole, keys))
        if len(items) > _MOST_NAMED_ITEMS or (not keys and _ATOMS.issuperset(map(type, items))):
            return described_keys, list(map(self._digest_whole, items))
        for index, item in enumerate(items):
            is_named = keys and isinstance(keys[index], str) and keys[index].isidentifier()
            self._add(f"{name}[{keys[index] if is_named else index}]", item)
        return described_keys, len(items)

    def _digest_whole(self, value: Any) -> str:
        """One digest for `value` and its members, which do not become parts."""
        if type(value) in _ATOMS:
            return repr(value)
        parts, self._parts = self._parts, {}
        self._add("", value)
        inner, self._parts = self._parts, parts
        return _digest(inner)

    # Code

    def _name_definition(self, definition: FunctionType | type) -> str:
        """The name of a function or a class, which is then read once."""
        if id(definition) not in self._seen:
            # A decorator copies `__qualname__` to its wrapper, whose code keeps its own.
            name = definition.__qualname__ if isinstance(definition, type) else definition.__code__.co_qualname
            name = name.rpartition("<locals>.")[2]
            if isinstance(definition, type) and not self._is_own(_namespace(definition)):
                return name
            self._namesakes[name] += 1
            name += f"#{count}" if (count := self._namesakes[name]) > 1 else ""
            self._seen[id(definition)] = name, definition
            self._unread.append((name, definition))
        return self._seen[id(definition)][0]

    def _read_class(self, name: str, cls: type) -> None:
        members = {key: value for key, value in vars(cls).items() if callable(value) or not key.startswith("__")}
        if issubclass(cls, BaseModel):  # Its fields are in none of its members.
            with suppress(PydanticUserError):
                members["schema"] = json.dumps(cls.model_json_schema(), default=str)
        bases = [self._name_definition(base) for base in cls.__bases__]
        self._parts[f"class {name}"] = _digest((bases, self._add_members(name, members)))

    def _read_function(self, name: str, function: FunctionType) -> None:
        code, held = function.__code__, dict(vars(function))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                held[variable] = cell.cell_contents
        if self._is_own(function.__globals__):
            self._parts[f"{name}()"] = _digest(_describe_code(code))
            instructions = list(_all_instructions(code))
            used = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            held |= _pick(function.__globals__, used)
            held |= self._module_members(held, {each.argval for each in instructions if each.opcode in dis.hasname})
            held |= {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        self._add_members(name, held)

    def _module_members(self, held: Mapping[str, Any], used: set[str]) -> dict[str, Any]:
        """What code that has the names `used` can reach in the user's modules, as in `helpers.LIMIT`."""
        found: dict[str, Any] = {}
        for name, value in held.items():
            if type(value) is ModuleType and self._is_own(vars(value)):
                members = {f"{name}.{key}": member for key, member in _pick(vars(value), used).items()}
                found |= members | self._module_members(members, used - set(name.split(".")))
        return found

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        """Whether the module with these globals is the user's."""
        package = package_of(namespace)
        return not is_library(namespace) or (
            package in self._packages and package != "rlmenv" and package not in sys.stdlib_module_names
        )


def _describe_code(code: CodeType) -> object:
    """The instructions and the parameters. A docstring is a constant that no instruction loads."""
    instructions = [
        (each.opname, _describe_constant(code.co_consts[each.arg or 0]) if each.opcode in dis.hasconst else each.argval)
        for each in dis.get_instructions(code)
    ]
    return instructions, code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_exceptiontable


def _describe_constant(value: object) -> object:
    if isinstance(value, CodeType):
        return _describe_code(value)
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value  # Each process orders a set its own way.


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_instructions(constant)


def _all_attributes(value: object) -> dict[str, Any]:
    """What an object has in its `__dict__` and its `__slots__`."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        attributes |= object.__getattribute__(value, "__dict__")
    with suppress(AttributeError, TypeError):
        if isinstance(state := object.__getstate__(value), tuple):
            attributes |= state[1]
    return attributes


def _pick(namespace: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace and not name.startswith("__")}


def _namespace(cls: type) -> Mapping[str, Any]:
    """The globals of the module that has `cls`. A class that `exec` made says that it is a built-in."""
    module = sys.modules.get(cls.__module__)
    is_from_exec = cls.__module__ == "builtins" and "__module__" in vars(cls)
    return {} if module is None or is_from_exec else vars(module)


def _digest(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:12]
