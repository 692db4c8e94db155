"""Short, stable names for contents."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

_CHUNK_CHARACTERS = 1 << 20


def digest(value: Any) -> str:
    """Equal for equal text or JSON values, on every platform."""
    return digest_all([value])


def digest_all(values: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for value in values:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        hasher.update(f"{isinstance(value, str)}:{len(text)}:".encode())
        for start in range(0, len(text), _CHUNK_CHARACTERS):  # In pieces, so that a large context is not copied.
            hasher.update(text[start : start + _CHUNK_CHARACTERS].encode("utf-8", "surrogatepass"))
    return hasher.hexdigest()[:32]
