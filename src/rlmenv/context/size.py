"""This module refuses a context that is too large or too deep, before anything copies it."""

import sys
from collections.abc import Collection
from typing import Any

from rlmenv.context.objects import Packed, deeper
from rlmenv.errors import InputError
from rlmenv.memory import largest_text, largest_value

_BYTES_PER_ITEM = 5  # This is about what any encoding spends on a number, or on the marks around a text.
_BYTES_PER_ENTRY = 16  # A dict's entry also has a key, which is nearly always short.
_WORTH_REMEMBERING = 256
_SEQUENCES = (list, tuple, set, frozenset)
_SMALL = frozenset({int, float, bool, type(None)})


def require_size(value: Any, what: str = "context") -> None:
    """Raise `InputError` if a text or a value is past the limit for this machine, or contains itself."""
    limit = largest_text() if isinstance(value, str) else largest_value()
    if (sys.getsizeof(value) if isinstance(value, str) else _size(value, limit, {}, 0, what)) > limit:
        kind = "text" if isinstance(value, str) else "a value, in which a repeated part counts each time"
        raise InputError(
            f"The {what} is larger than {limit:,} bytes, this machine's limit for {kind}. "
            "Split it, or leave it in files and name their folder in readable_paths."
        )


def _size(value: Any, limit: int, known: dict[int, int], depth: int, what: str) -> int:
    """Give about the bytes of a value's encoding, or any number past `limit`. A large part is measured only once."""
    items: Collection[Any]
    if isinstance(value, dict):
        size, items = _BYTES_PER_ENTRY * len(value), value.values()
    elif isinstance(value, _SEQUENCES):
        size, items = _BYTES_PER_ITEM * len(value), value
    else:
        data = value.data if isinstance(value, Packed) else value
        size = len(data) if isinstance(data, str | bytes | bytearray) else getattr(data, "nbytes", 0)
        return size if isinstance(size, int) else 0
    if id(value) in known:
        return known[id(value)]
    depth = deeper(depth, what)
    for item in items:
        if size > limit:
            break
        if type(item) is str:
            size += len(item)
        elif type(item) not in _SMALL:
            size += _size(item, limit, known, depth, what)
    if size > _WORTH_REMEMBERING:
        known[id(value)] = size
    return size
