"""This module gives a cell the lines of a text that is too large to split at once."""

import io
from collections.abc import Iterator
from itertools import chain, pairwise
from operator import methodcaller

_SLICE_CHARS = 2**16


def iter_lines(text: str, keepends: bool = False) -> Iterator[str]:
    """Give the lines of `text` one at a time, with no copy of it. A line feed ends one, and `keepends` keeps it."""
    if not isinstance(text, str):
        raise TypeError(f"iter_lines takes one str, not a {type(text).__name__}. Call it on each text in turn.")
    cuts = [0]
    while cuts[-1] < len(text):
        cuts.append(text.find("\n", cuts[-1] + _SLICE_CHARS) + 1 or len(text))
    slices = [slice(start, end - (not keepends and text[end - 1] == "\n")) for start, end in pairwise(cuts)]
    # No Python code may run from here on. A step's timeout could strike in it, and would end the iterator for good.
    pieces = map(text.__getitem__, slices)
    return chain.from_iterable(map(io.StringIO, pieces) if keepends else map(methodcaller("split", "\n"), pieces))
