"""This module reads rows from JSON, CSV and Parquet files, one at a time, since a file may exceed memory."""

import csv
import gzip
import importlib
import io
import itertools
import json
import logging
import os
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, cast

from rlmenv.errors import ConfigError, InputError, describe, install_command
from rlmenv.inputs.decoding import find_encoding, show_encoding
from rlmenv.inputs.notices import UnusableInput, show_name, unreadable
from rlmenv.inputs.reading import HEAD_BYTES, is_gzip, refuse_binary
from rlmenv.tasks.files.rows import ColumnFinder, Row, Table, is_blank, plain_name, quoted

_JSON_START = re.compile(r"\{|\[\s*(?:\{|$)")
_ONE_TO_A_LINE = "Write one JSON object to a line"

_BEFORE_ELEMENT = re.compile(r"\s*+(?:\[\s*+|,\s*+)?")
_ARRAY_CHUNK = 1 << 16

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 30
_LONGEST_HEADER = 1 << 16
_LONGEST_FIELD = 2**31 - 1

_PARQUET_BATCH_ROWS = 8  # One row may hold many megabytes.
_PARQUET_BUFFER_BYTES = 1 << 20


def open_table(path: str, finder: ColumnFinder) -> Table:
    """Open a file of rows in the format that its content shows. `finder` tells a CSV's header from a title."""
    name = show_name(path)
    with _as_input_errors(name):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError(f"{name} is a folder or a pipe, not a file. Name a saved file, or a glob of several.")
        with open(path, "rb") as stream:
            signature = stream.read(4)
    if signature == b"PAR1":
        return _ParquetTable(os.path.abspath(path), name)
    file = _TextFile.detect(os.path.abspath(path), name)
    with file.open() as text:
        start = next((part.lstrip() for part in iter(lambda: text.readline(1024), "") if part.strip()), "")
    if not start:
        raise InputError(f"{name} is empty. Check the path, or the command that wrote it.")
    if _JSON_START.match(start) or path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return _JsonArrayTable(file) if start.startswith("[") else _JsonLinesTable(file)
    return _CsvTable.detect(file, finder)


@contextmanager
def _as_input_errors(name: str) -> Iterator[None]:
    """Turn each way in which a file can fail into an `InputError`."""
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name} is a truncated or corrupt gzip file. Copy or download it again.") from None
    except UnusableInput as error:
        raise InputError(f"{name} {error.problem}") from None
    except OSError as error:
        raise InputError(f"{name} {unreadable(error).problem}") from None


@dataclass(frozen=True, slots=True)
class _TextFile:
    """A text file, perhaps gzipped, whose encoding is known."""

    path: str
    name: str
    encoding: str

    @classmethod
    def detect(cls, path: str, name: str) -> "_TextFile":
        with _as_input_errors(name), _open_bytes(path) as stream:
            refuse_binary(stream.read(HEAD_BYTES))
            stream.seek(0)
            encoding = find_encoding(
                stream, notify=lambda guess: logging.getLogger("rlmenv").warning("%s: %s", guess, name)
            )
        return cls(path, name, encoding)

    @contextmanager
    def open(self, position: int = 0) -> Iterator[IO[str]]:
        """Open the text at a position that `tell` gave, with every line end as "\\n"."""
        with _as_input_errors(self.name):
            try:
                with self._open_text("strict") as text:
                    text.seek(position)
                    yield text
            except UnicodeError:  # Unlike in a context file, a bad byte here could lie in an expected answer.
                with self._open_text("replace") as text:
                    number = next((number for number, line in enumerate(text, start=1) if "\ufffd" in line), 1)
                problem = f"this is not valid {show_encoding(self.encoding)}"
                raise InputError(f"{self.name}, line {number}: {problem}. Save the file as UTF-8.") from None

    @contextmanager
    def _open_text(self, errors: str) -> Iterator[IO[str]]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding  # This drops a byte-order mark.
        with _open_bytes(self.path) as stream, io.TextIOWrapper(stream, encoding, errors) as text:
            yield text


@contextmanager
def _open_bytes(path: str) -> Iterator[IO[bytes]]:
    with open(path, "rb") as stream:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_gzip(stream.peek(2)) else stream


@dataclass(frozen=True, slots=True)
class _TextTable:
    """A table in a text file."""

    file: _TextFile

    @property
    def path(self) -> str:
        return self.file.path


class _JsonLinesTable(_TextTable):
    """A file with one JSON object to a line."""

    def rows(self) -> Iterator[Row]:
        with self.file.open() as text:
            for number in itertools.count(1):
                position, line = text.tell(), text.readline()
                if not line:
                    return
                if not line.isspace() and line != "\x1a":  # DOS tools end a file with Ctrl-Z.
                    place = f"{self.file.name}, line {number}"
                    yield Row(place, position, _parse_json_line(line, place))

    def cell(self, position: int, column: str) -> Any:
        with self.file.open(position) as text:
            return _parse_json_line(text.readline(), self.file.name).get(column)


def _parse_json_line(line: str, place: str) -> dict[str, Any]:
    line = line.lstrip("\ufeff")  # Joining files leaves their byte-order marks inside.
    if line[:100].lstrip().startswith("["):
        raise InputError(f"{place}: this is a JSON array among other lines. {_ONE_TO_A_LINE}.")
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise InputError(f"{place}: this is not valid JSON ({cause}). {_ONE_TO_A_LINE}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this JSON cannot be used ({error}).") from None
    if not isinstance(value, dict):
        raise InputError(f"{place}: {quoted(line)} is not a JSON object. {_ONE_TO_A_LINE}.")
    return value


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, member in members:
        if value.setdefault(key, member) is not member:
            raise ValueError(f"the key {quoted(key)} comes twice; keep one")
    return value


class _JsonArrayTable(_TextTable):
    """A file that is one JSON array of objects. A position is a result of `tell`, and the characters to skip."""

    def rows(self) -> Iterator[Row]:
        return self._rows_from(0, 0)

    def cell(self, position: tuple[int, int], column: str) -> Any:
        return next((row.values.get(column) for row in self._rows_from(*position)), None)

    def _rows_from(self, mark: int, at: int) -> Iterator[Row]:
        """`at` is the place in `buffer` that has been parsed, and `marked` is the place that `mark` stands for."""
        decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        with self.file.open(mark) as text:
            buffer, marked = text.read(at + _ARRAY_CHUNK), 0
            for number in itertools.count(1):
                position, place = (mark, at - marked), f"{self.file.name}, item {number}"
                while True:
                    start = cast(re.Match[str], _BEFORE_ELEMENT.match(buffer, at)).end()
                    if buffer.startswith("]", start):
                        if (buffer[start + 1 :] + text.read(_ARRAY_CHUNK)).strip().strip("\x1a"):
                            raise InputError(f"{self.file.name} goes on after its JSON array. {_ONE_TO_A_LINE}.")
                        return
                    try:
                        value, at = decoder.raw_decode(buffer, start)
                        break
                    except json.JSONDecodeError as error:  # Unless the file has ended, the object is only unfinished.
                        mark, more = text.tell(), text.read(max(_ARRAY_CHUNK, 2 * (len(buffer) - at)))
                        if not more:
                            cause = f"{error.msg.removesuffix(' at')} at its character {error.pos - start + 1}"
                            raise InputError(f"{place}: this is not valid JSON ({cause}). Mend the file.") from None
                        buffer, marked, at = buffer[at:] + more, len(buffer) - at, 0
                    except (ValueError, RecursionError) as error:
                        raise InputError(f"{place}: this JSON cannot be used ({error}).") from None
                if not isinstance(value, dict):
                    raise InputError(f"{place}: {quoted(value)} is not a JSON object. Write one object for each row.")
                yield Row(place, position, value)


@dataclass(frozen=True, slots=True)
class _CsvTable(_TextTable):
    """A file of delimited rows, as spreadsheets save them."""

    header: tuple[str, ...]
    header_line: int
    delimiter: str
    is_spaced: bool  # A space follows each delimiter, as when typed.

    @classmethod
    def detect(cls, file: _TextFile, finder: ColumnFinder) -> "_CsvTable":
        """The header is the first line that, split by one of the usual delimiters, has the most of the fields."""
        with file.open() as text:
            lines = [text.readline(_LONGEST_HEADER) for _ in range(_LINES_BEFORE_HEADER)]
        tables = []
        for (number, line), delimiter in itertools.product(enumerate(lines, start=1), _DELIMITERS):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                header = tuple(cell.strip() for cell in cells)
                tables.append(cls(file, header, number, delimiter, f"{delimiter} " in line))
        if usable := [table for table in tables if not finder.missing_column(table.header)]:
            table = max(usable, key=lambda table: len(finder.find(table.header)))
            table._refuse_repeated_columns()
            return table
        likeliest = max(tables, key=lambda t: (len(finder.find(t.header)), sum(map(bool, t.header)) > 1))
        raise InputError(f"{file.name}, line {likeliest.header_line}: {finder.missing_column(likeliest.header)}")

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
                    yield Row(place, position, self._values(cells, place), self.delimiter)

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
        """Return whether this is an empty row, a final Ctrl-Z, or the header again, where files were joined."""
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
                raise InputError(f"{place}: the column {quoted(column)} comes twice. Rename or remove one.")
            seen.add(plain_name(column))


@dataclass(frozen=True, slots=True)
class _ParquetTable:
    """A Parquet file, read with pyarrow."""

    path: str
    name: str

    def rows(self) -> Iterator[Row]:
        with self._open() as file:
            for position, values in enumerate(_parquet_records(file)):
                yield Row(f"{self.name}, row {position + 1}", position, values)

    def cell(self, position: int, column: str) -> Any:
        with self._open() as file:
            for group in range(file.num_row_groups):
                length = file.metadata.row_group(group).num_rows
                if position < length:
                    records = _parquet_records(file, row_groups=[group], columns=[column])
                    return next(itertools.islice(records, position, None), {}).get(column)
                position -= length
        return None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            arrow, parquet = importlib.import_module("pyarrow"), importlib.import_module("pyarrow.parquet")
        except ImportError:
            raise ConfigError(f"{self.name} is a Parquet file. To read it, run {install_command('parquet')}.") from None
        try:
            with parquet.ParquetFile(self.path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (OSError, arrow.ArrowException) as error:
            raise InputError(f"{self.name} cannot be read ({describe(error)}). Copy or download it again.") from None


def _parquet_records(file: Any, **selection: Any) -> Iterator[dict[str, Any]]:
    for batch in file.iter_batches(batch_size=_PARQUET_BATCH_ROWS, use_threads=False, **selection):
        yield from batch.to_pylist()
