"""This module lays out the tables of every format as lines such as `North | Leeds | 5`."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from rlmenv.inputs.documents.marks import one_line
from rlmenv.inputs.notices import too_large

_LONGEST_GAP = 10  # More empty rows or columns than this in a row are shown as one.
_MERGED = "[merged]"
# A label is repeated in each row that it spans. An amount is not, or a sum of its column would count it again.
_LABEL = re.compile(r"(?![A-Z]{3} ?\d)[^\W\d].{0,99}")


class Table:
    """A `Table` holds only the cells that have text, so a far-away cell or a huge span costs no more than another."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._size = 0
        self._rows: defaultdict[int, dict[int, str]] = defaultdict(dict)
        self._spans: defaultdict[int, dict[int, tuple[int, int]]] = defaultdict(dict)

    def add(self, row: int, column: int, text: str) -> None:
        """Add text to a cell. Rows and columns count from 0."""
        if text := text.strip():
            self._count(len(text))
            cells = self._rows[row]
            cells[column] = f"{cells[column]} {text}" if column in cells else text

    def merge(self, row: int, column: int, height: int, width: int) -> None:
        """Make a cell cover this many rows and columns."""
        if height > 1 or width > 1:
            self._spans[row][column] = (row + height, column + width)

    def text(self) -> str:
        """Return a line for each row, all with the same number of columns."""
        columns = _with_short_gaps(sorted({column for cells in self._rows.values() for column in cells}))
        rows = _with_short_gaps(sorted(self._rows))
        self._count(2 * len(rows) * (len(columns) - 1))
        return "\n".join(self._lines(rows, columns)) if rows else ""

    def _lines(self, rows: list[int], columns: list[int]) -> Iterator[str]:
        places = {column: place for place, column in enumerate(columns)}
        spans: list[tuple[int, int, int, str]] = []  # The row where each ends, its places, and what its first holds.
        for row, next_row in zip(rows, [*rows[1:], rows[-1] + 1], strict=True):
            if next_row > row + 1:
                yield f"[{next_row - row:,} empty rows]"
                continue
            cells = self._rows.get(row, {})
            if len(columns) > 1:  # A table of one column is only a frame, so its cells keep their lines.
                cells = {column: one_line(text).replace("|", r"\|") for column, text in cells.items()}
            spans = [span for span in spans if span[0] > row]
            for column, (bottom, right) in self._spans.get(row, {}).items():
                if text := cells.get(column):
                    repeated = text if _LABEL.fullmatch(text) else _MERGED
                    spans.append((bottom, places[column], bisect_left(columns, right), repeated))
            line = [""] * len(columns)
            for _, start, end, repeated in spans:
                self._count(len(repeated) + len(_MERGED) * (end - start - 1))
                line[start:end] = [repeated] + [_MERGED] * (end - start - 1)
            for column, text in cells.items():
                line[places[column]] = text
            yield one_line(" | ".join(line)) if len(line) > 1 else line[0]

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._max_bytes:
            raise too_large(self._max_bytes, once="converted to text")


def _with_short_gaps(used: list[int]) -> list[int]:
    """Return the numbers from 0 to the last that is used, with only the first of each long stretch of unused ones."""
    kept: list[int] = []
    for number in used:
        start = kept[-1] + 1 if kept else 0
        kept.extend(range(start, number + 1) if number - start <= _LONGEST_GAP else (start, number))
    return kept
