"""This module refuses a context that is too large or too deep, before anything copies it."""

import sys
from itertools import chain
from typing import Any

from rlmenv.context.objects import Packed, deeper
from rlmenv.errors import InputError
from rlmenv.memory import largest_text, largest_value

_BYTES_PER_ITEM = 5  # This is about what any encoding spends on a number, or on the marks around a text.
_CONTAINERS = (dict, list, tuple, set, frozenset)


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
    """Give about the bytes of a value's encoding, or any number past `limit`. A repeated part is measured once."""
    if not isinstance(value, _CONTAINERS):
        data = value.data if isinstance(value, Packed) else value
        if isinstance(data, str | bytes | bytearray):
            return len(data)
        return size if isinstance(size := getattr(data, "nbytes", 0), int) else 0
    if id(value) not in known:
        size, depth = _BYTES_PER_ITEM * len(value), deeper(depth, what)
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            if size > limit:
                break
            if type(item) is str:
                size += len(item)
            elif type(item) not in (int, float):
                size += _size(item, limit, known, depth, what)
        known[id(value)] = size
    return known[id(value)]
