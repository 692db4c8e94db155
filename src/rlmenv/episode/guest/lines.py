"""This module gives a cell the lines of a text that is too large to split at once."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain

_SLICE_CHARS = 2**16


def iter_lines(text: str, keepends: bool = False) -> Iterator[str]:
    """Give the lines of `text` one at a time, with no copy of it. A line feed ends one, and `keepends` keeps it."""
    if not isinstance(text, str):
        raise TypeError(f"iter_lines takes one str, not a {type(text).__name__}. Call it on each text in turn.")
    return chain.from_iterable(_batches(text, keepends))


def _batches(text: str, keepends: bool) -> Iterator[Iterable[str]]:
    end = 0
    while end < len(text):
        start, end = end, text.find("\n", end + _SLICE_CHARS) + 1 or len(text)
        yield io.StringIO(text[start:end]) if keepends else text[start:end].removesuffix("\n").split("\n")
