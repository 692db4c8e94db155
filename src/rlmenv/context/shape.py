"""This module describes a context without showing it: its size, its parts and its first characters."""

import json
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rlmenv.context.objects import Packed

_LISTED_PARTS = 100


@dataclass(frozen=True)
class ContextShape:
    """A shape is what a model is told about a context before it runs any code.

    Attributes:
        type_name: `str`, `dict`, `list` (for a tuple too), or a scalar's type.
        length: The characters of all its text and scalars.
        preview: The start of the text, or of the JSON of any other value.
        part_count: The number of top-level items, if it is a container.
        parts: The first top-level keys or indexes, each with the length of its item.
    """

    type_name: str
    length: int
    preview: str
    part_count: int | None = None
    parts: tuple[tuple[Any, int], ...] = ()

    @classmethod
    def of(cls, context: Any, preview_length: int) -> "ContextShape":
        """Describe a context that has passed `require_size`, with a preview of at most `preview_length` characters."""
        if isinstance(context, str):
            return cls("str", len(context), context[:preview_length])
        preview = _preview(context, preview_length)
        if isinstance(context, Packed):
            return cls("Python object", len(preview), preview)
        if not isinstance(context, dict | list | tuple):
            return cls(type(context).__name__, _length(context), preview)
        items = context.items() if isinstance(context, dict) else enumerate(context)
        parts = tuple((key, _length(item)) for key, item in islice(items, _LISTED_PARTS))
        return cls("dict" if isinstance(context, dict) else "list", _length(context), preview, len(context), parts)


def _length(context: Any) -> int:
    total, pending = 0, [context]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        else:
            total += len(str(value))
    return total


def _preview(value: Any, room: int) -> str:
    """Return the start of `value` as JSON, without encoding the rest."""
    if isinstance(value, Packed):
        return repr(value)[:room]
    if not isinstance(value, dict | list | tuple):
        return json.dumps(value[:room] if isinstance(value, str) else value, ensure_ascii=False)[:room]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    text = opening
    for item in value:
        if len(text) >= room:
            break
        text += ", " if text != opening else ""
        if isinstance(value, dict):
            text += _preview(str(item), room) + ": "
            item = value[item]
        text += _preview(item, max(0, room - len(text)))
    return (text + closing)[:room]
