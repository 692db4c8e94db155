"""This module finds where a quotation stands in a context."""

from typing import Any

from rlmenv.types import Evidence


def locate(context: Any, quote: str, source: str | None = None, name: str | None = None) -> Evidence:
    """Find `quote` in `context`, or in its part `source`. A text is called `name`. Raises `ValueError` if it is absent."""
    for key, text in context.items() if isinstance(context, dict) else [(name, context)]:
        if isinstance(text, str) and source in (None, key) and (start := text.find(quote)) >= 0:
            return Evidence(key, text.count("\n", 0, start) + 1, quote)
    raise ValueError("That quotation is not in the input.")
