"""This module says where a piece of text stands in a context: in which source, on which page and on which line.

Code in the sandbox imports it too, so it imports little.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

# A line that the loader writes. One that begins a mail or an attachment ends the page before it.
# The bracket comes first because the regex engine scans for a literal far faster.
_KINDS = r"(?:page|slide) ([0-9]{1,9})|sheet (.{1,100})|attach(?:ment|ed) .{1,100}|message [0-9]+"
_MARKER = rf"(?m)\[(?<![^\n]\[)(?:{_KINDS})\]\r?$"
_LONGEST_MARKER = 120


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in a JSON-like value, with the keys and indexes that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(item, f"{path}/{key}" if path else str(key))


def places_in(text: str, positions: Iterable[int]) -> dict[int, tuple[int, int | None, str | None]]:
    """Give the line, the page and the sheet of each position, in one pass over `text`."""
    ordered = sorted(positions)
    markers = re.compile(_MARKER).finditer(text, 0, max(ordered, default=0) + _LONGEST_MARKER)
    marker = next(markers, None)
    places, line, page, sheet, counted = {}, 1, None, None, 0
    for position in ordered:
        line, counted = line + text.count("\n", counted, position), position
        while marker and marker.start() <= position:
            page, sheet = int(marker[1]) if marker[1] else None, marker[2]
            marker = next(markers, None)
        places[position] = line, page, sheet
    return places


def describe_place(source: str | None, line: int, page: int | None, sheet: str | None) -> str:
    """Say a place on one line, such as `report.pdf, page 3, line 41`."""
    parts = [source, None if page is None else f"page {page}", sheet and f"sheet {sheet}", f"line {line}"]
    return " ".join(", ".join(filter(None, parts)).splitlines())
