"""Checking a context and turning it into bytes, a piece at a time so that other threads get their turn."""

import marshal
from collections.abc import Iterator
from itertools import islice
from typing import Any, Final

from rlmenv.errors import InputError

NO_CONTEXT: Final[Any] = object()
"""Passed as `context`, it leaves the variable undefined. (`None` is a valid context.)"""

MAX_CONTEXT_SIZE = 2**31
"""Characters of text, or bytes of any other value once encoded."""

_CHARS_PER_PIECE = 2**20
_ITEMS_PER_PIECE = 1024
_MAX_DEPTH = 200
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MARSHAL_VERSION = 2  # Later versions record which objects are shared, so equal values would give unequal bytes.


def require_size(size: int, unit: str) -> None:
    if size > MAX_CONTEXT_SIZE:
        raise InputError(
            f"The context has {size:,} {unit}, past the limit of {MAX_CONTEXT_SIZE:,}. "
            "Split it, or leave it in files and name their folder in readable_paths."
        )


def text_pieces(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), _CHARS_PER_PIECE):
        yield text[start : start + _CHARS_PER_PIECE].encode("utf-8", "surrogatepass")


def same_text(one: str, other: str) -> bool:
    starts = range(0, len(one), _CHARS_PER_PIECE)
    return len(one) == len(other) and all(one.startswith(other[at : at + _CHARS_PER_PIECE], at) for at in starts)


def value_pieces(value: object) -> list[bytes]:
    """A JSON-like value as marshalled parts: the first is the value, and each later one extends it."""
    pieces: list[bytes] = []
    size = 0
    for part in _parts(value):
        piece = marshal.dumps(_plain(part, 0), _MARSHAL_VERSION)
        size += len(piece)
        require_size(size, "bytes or more")
        pieces += [len(piece).to_bytes(8, "big"), piece]
    return pieces


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, list | dict) and value:
        kind, items = (dict, iter(value.items())) if isinstance(value, dict) else (list, iter(value))
        while part := kind(islice(items, _ITEMS_PER_PIECE)):
            yield part
    else:
        yield value


def _plain(value: object, depth: int) -> Any:
    """`value` with subclasses replaced by the built-in types, which are all that a worker can rebuild."""
    if type(value) in _SCALARS:
        return value
    if depth > _MAX_DEPTH:
        raise InputError(f"The context contains itself, or is nested more than {_MAX_DEPTH} levels deep.")
    depth += 1
    if isinstance(value, dict):
        return {
            key if type(key) is str else _plain(key, depth): item if type(item) in _SCALARS else _plain(item, depth)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [item if type(item) in _SCALARS else _plain(item, depth) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise InputError(
        f"The context holds a value of type {type(value).__name__}. It must be text or JSON-like: "
        "dicts, lists, strings, numbers, booleans and None. Convert that value first."
    )
