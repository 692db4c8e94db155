"""A context as JSON that loses nothing, and its hash."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

_TUPLE, _PAIRS = "$tuple", "$pairs"
_CHARACTERS_PER_PIECE = 2**20


def context_sha256(context: Any) -> str:
    """The hash by which a trace knows its context: of the UTF-8 of a text, or of the stored JSON of any other value."""
    digest = hashlib.sha256()
    if isinstance(context, str):
        for piece in _pieces(context):
            digest.update(piece.encode("utf-8", "surrogatepass"))
    else:
        digest.update(b"json:")
        digest.update(json.dumps(tagged(context), separators=(",", ":")).encode())
    return digest.hexdigest()


def tagged(value: Any) -> Any:
    """`value` with tags on what JSON would change: tuples, and keys that are not text."""
    if isinstance(value, dict):
        if _TUPLE in value or _PAIRS in value or not all(isinstance(key, str) for key in value):
            return {_PAIRS: [[tagged(key), tagged(item)] for key, item in value.items()]}
        return {key: item if type(item) is str else tagged(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) is str else tagged(item) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    return value


def untag(value: dict[str, Any]) -> Any:
    """The `object_hook` that undoes `tagged`."""
    if _TUPLE in value:
        return tuple(value[_TUPLE])
    return dict(value[_PAIRS]) if _PAIRS in value else value


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + _CHARACTERS_PER_PIECE] for start in range(0, len(text), _CHARACTERS_PER_PIECE))
