"""Rows of CSV and its relatives, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from rlmenv.errors import InputError
from rlmenv.tasks.files.table import Fields, Row, is_blank, plain_name, shown
from rlmenv.tasks.files.text_file import TextFile

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 30
_LONGEST_HEADER = 1 << 16
_LONGEST_FIELD = 2**31 - 1


@dataclass(frozen=True, slots=True)
class DelimitedTable:
    file: TextFile
    header: tuple[str, ...]
    header_line: int
    delimiter: str
    is_spaced: bool  # A space follows each delimiter, as when typed.

    @classmethod
    def detect(cls, file: TextFile, fields: Fields) -> "DelimitedTable":
        """The header is the first line that, split by one of the usual delimiters, has the columns needed."""
        with file.open() as text:
            lines = [text.readline(_LONGEST_HEADER) for _ in range(_LINES_BEFORE_HEADER)]
        tables = []
        for (number, line), delimiter in itertools.product(enumerate(lines, start=1), _DELIMITERS):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                header = tuple(cell.strip() for cell in cells)
                tables.append(cls(file, header, number, delimiter, f"{delimiter} " in line))
        for table in tables:
            if not fields.complaint(table.header):
                table._refuse_repeated_columns()
                return table
        likeliest = max(tables, key=lambda t: (len(fields.find(t.header)), sum(map(bool, t.header)) > 1))
        raise InputError(f"{file.name}, line {likeliest.header_line}: {fields.complaint(likeliest.header)}")

    @property
    def path(self) -> str:
        return self.file.path

    def rows(self) -> Iterator[Row]:
        with self.file.open() as text:
            for _ in range(self.header_line):
                text.readline()
            reader = self._reader(text)
            while True:
                position, place = text.tell(), f"{self.file.name}, line {self.header_line + reader.line_num + 1}"
                cells = self._next(reader, place)
                if cells is None:
                    return
                if not self._is_padding(cells):
                    yield Row(place, position, self._values(cells, place))

    def cell(self, position: int, column: str) -> Any:
        with self.file.open(position) as text:
            cells = self._next(self._reader(text), self.file.name) or []
        return self._values(cells, self.file.name).get(column)

    def _reader(self, text: IO[str]) -> Any:
        csv.field_size_limit(_LONGEST_FIELD)  # The module has one limit, 128 KB by default, for the whole process.
        # Through `readline`, since iterating over a file turns its `tell` off.
        lines = iter(text.readline, "")
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=True)

    def _next(self, reader: Iterator[list[str]], place: str) -> list[str] | None:
        try:
            return next(reader, None)
        except csv.Error as error:
            raise InputError(
                f'{place}: the quotes of this row do not match ({error}). Close each one, and write a " inside as "".'
            ) from None

    def _is_padding(self, cells: list[str]) -> bool:
        """An empty row, a final Ctrl-Z, or the header again, where files were joined."""
        if all(is_blank(cell) or cell == "\x1a" for cell in cells):
            return True
        return len(cells) == len(self.header) and all(
            len(cell) < _LONGEST_HEADER and plain_name(cell) == plain_name(column)
            for cell, column in zip(cells, self.header, strict=True)
        )

    def _values(self, cells: list[str], place: str) -> dict[str, Any]:
        width = max(number for number, column in enumerate(self.header, start=1) if column)
        if not all(map(is_blank, cells[width:])):
            raise InputError(
                f"{place}: this row has {len(cells)} fields, and the header has {width}. "
                f"Put quotes around a field that holds {self.delimiter!r}."
            )
        return {column: cell for column, cell in itertools.zip_longest(self.header, cells, fillvalue="") if column}

    def _refuse_repeated_columns(self) -> None:
        seen = set()
        for column in filter(None, self.header):
            if plain_name(column) in seen:
                place = f"{self.file.name}, line {self.header_line}"
                raise InputError(f"{place}: the column {shown(column)} comes twice. Rename or remove one.")
            seen.add(plain_name(column))
