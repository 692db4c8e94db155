"""This module parses `FINAL(...)` and `FINAL_VAR(...)` in text that a cell printed or a model wrote."""

import re
from collections.abc import Iterator
from typing import NamedTuple

OPENING = re.compile(r"(?<!\w)FINAL(_VAR)?\(")
_BRACKET = re.compile(r"[()]")
_QUOTED = re.compile(r"""\s*(?:"(?:[^"\\\n]|\\.|(?!))*+"|'(?:[^'\\\n]|\\.|(?!))*+')\s*\)""")


class Marker(NamedTuple):
    """A marker found in a text. `value` stands between its brackets, and `text[start:end]` is all of it."""

    names_variable: bool
    value: str
    start: int
    end: int


def find_markers(text: str) -> Iterator[Marker]:
    """Yield every closed marker, in order. One inside another is part of its value."""
    position = 0
    partners: dict[int, int] | None = None
    while opening := OPENING.search(text, position):
        if partners is None:
            partners = _pair_brackets(text, opening.end() - 1)
        close = _closing_bracket(text, opening.end(), partners)
        if close is None:
            position = _line_end(text, opening.end())
        else:
            yield Marker(bool(opening[1]), text[opening.end() : close], opening.start(), close + 1)
            position = close + 1


def _pair_brackets(text: str, start: int) -> dict[int, int]:
    partners, opened = {}, []
    for bracket in _BRACKET.finditer(text, start):
        if bracket[0] == "(":
            opened.append(bracket.start())
        elif opened:
            partners[opened.pop()] = bracket.start()
    return partners


def _closing_bracket(text: str, start: int, partners: dict[int, int]) -> int | None:
    if quoted := _QUOTED.match(text, start):
        return quoted.end() - 1
    close = partners.get(start - 1)
    if close is None:
        # The value opens a bracket that it never closes, as in `FINAL(:( no)`. Only a line's end shows where it stops.
        line = text[start : _line_end(text, start)].rstrip()
        return start + len(line) - 1 if line.endswith(")") else None
    # The value may close a bracket that it never opened, as in `FINAL(1) tea)`.
    following = OPENING.search(text, close)
    depth = 0
    for bracket in _BRACKET.finditer(text, close + 1, _line_end(text, close, following.start() if following else None)):
        if bracket[0] == "(":
            depth += 1
        elif depth:
            depth -= 1
        else:
            close = bracket.start()
    return close


def _line_end(text: str, position: int, limit: int | None = None) -> int:
    limit = len(text) if limit is None else limit
    end = text.find("\n", position, limit)
    return limit if end < 0 else end
