"""What a context looks like from outside: its size, its shape and its first characters."""

import json
from dataclasses import dataclass
from itertools import islice
from typing import Any

_LISTED_PARTS = 100


@dataclass(frozen=True)
class ContextShape:
    """`length` counts the characters of text and scalars. `parts` gives the first top-level keys with their lengths."""

    type_name: str
    length: int
    preview: str
    part_count: int | None = None
    parts: tuple[tuple[Any, int], ...] = ()

    @classmethod
    def of(cls, context: Any, preview_length: int) -> "ContextShape":
        if isinstance(context, str):
            return cls("str", len(context), context[:preview_length])
        preview = _preview(context, preview_length)
        if not isinstance(context, dict | list | tuple):
            return cls(type(context).__name__, _length(context), preview)
        items = context.items() if isinstance(context, dict) else enumerate(context)
        parts = tuple((key, _length(item)) for key, item in islice(items, _LISTED_PARTS))
        return cls("dict" if isinstance(context, dict) else "list", _length(context), preview, len(context), parts)


def as_text(context: Any) -> str:
    """A context for a reader that has no REPL."""
    return context if isinstance(context, str) else json.dumps(context, ensure_ascii=False)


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
    """The start of `value` as JSON, without encoding the rest."""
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
