"""This module packs what a Python caller may put in a context besides JSON-like data: frames, arrays, bytes and paths.

The host only ever pickles. A packed value is opaque here, also when it comes from a trace, and only a worker that is
already confined unpacks it.
"""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlmenv.errors import InputError, describe

_MAX_DEPTH = 200
_DATA_LIBRARIES = frozenset({"numpy", "pandas", "polars", "pyarrow"})
_PICKLE_PROTOCOL = 5
_NAMED_COLUMNS = 30


@dataclass(frozen=True)
class Packed:
    """A value on its way to the REPL. `kind` is "bytes", "path" or "pickle", and a model is shown `description`."""

    kind: str
    data: bytes = field(repr=False)
    description: str

    def __repr__(self) -> str:
        return f"<{self.description}>"


def pack_objects(value: Any, place_of: Callable[[str], str], depth: int = 0) -> Any:
    """Return `value` with each such object in it packed. `place_of` gives the path that a file has in the REPL.

    A value that holds none comes back as the same object. Other types are left for the encoders to refuse.
    """
    if value is None or isinstance(value, str | int | float):
        return value
    depth = deeper(depth, "context")
    if not isinstance(value, dict | list | tuple):
        return _pack(value, place_of)
    items = list(value.values() if isinstance(value, dict) else value)
    packed = [item if type(item) is str else pack_objects(item, place_of, depth) for item in items]
    if all(new is old for new, old in zip(packed, items, strict=True)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, packed, strict=True))
    return packed if isinstance(value, list) else tuple(packed)


def has_packed(value: Any) -> bool:
    """Return whether anything in `value` is packed."""
    if not isinstance(value, dict | list | tuple):
        return isinstance(value, Packed)
    items = value.values() if isinstance(value, dict) else value
    return any(has_packed(item) for item in items if type(item) is not str)


def deeper(depth: int, what: str) -> int:
    """Return the depth of the next level of a value, or raise `InputError` if there are too many."""
    if depth > _MAX_DEPTH:
        raise InputError(f"The {what} contains itself, or is nested more than {_MAX_DEPTH} levels deep.")
    return depth + 1


def _pack(value: Any, place_of: Callable[[str], str]) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return Packed("bytes", data := bytes(value), f"{len(data):,} bytes")
    if isinstance(value, os.PathLike):
        place = place_of(os.fsdecode(value))
        return Packed("path", os.fsencode(place), f"Path {place!r}")
    if _DATA_LIBRARIES.isdisjoint(kind.__module__.partition(".")[0] for kind in type(value).__mro__):
        return value
    try:
        return Packed("pickle", pickle.dumps(value, _PICKLE_PROTOCOL), _describe(value))
    except Exception as error:  # Each object in a column has its own way to refuse.
        problem = f"The context's {type(value).__name__} cannot be sent to the REPL ({describe(error)})"
        raise InputError(f"{problem}. Convert the objects in it to text or numbers.") from None


def _describe(value: Any) -> str:
    parts = [f"{type(value).__module__.partition('.')[0]} {type(value).__name__}"]
    if shape := getattr(value, "shape", None):
        parts.append(f"of shape {shape}")
    if hasattr(type(value), "columns") and hasattr(type(value), "dtypes"):
        columns = [f"{name!r} {kind}" for name, kind in zip(value.columns[:_NAMED_COLUMNS], value.dtypes, strict=False)]
        parts.append(f"with columns {', '.join(columns)}{', ...' * (len(value.columns) > _NAMED_COLUMNS)}")
    elif hasattr(type(value), "dtype"):
        parts.append(f"with dtype {value.dtype}")
    return " ".join(parts)
