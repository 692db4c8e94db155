"""This module defines a file of rows, whatever its format, and finds the columns that hold each field."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlmenv.context import digest
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.notices import show_name
from rlmenv.rubrics.answers import read_collection, unwrap_list
from rlmenv.text import one_line


@dataclass(frozen=True, slots=True)
class Row:
    """One row of a file, with its values by column."""

    place: str  # Such as "tasks.csv, line 7".
    position: Any  # What `Table.cell` needs to find the row again.
    values: dict[str, Any]
    delimiter: str | None = None  # Set in a CSV file, where every value is text.

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


class Table(Protocol):
    """A file of rows. It is small and picklable, and keeps nothing open."""

    @property
    def path(self) -> str: ...

    def rows(self) -> Iterator[Row]:
        """Read the rows one at a time."""

    def cell(self, position: Any, column: str) -> Any:
        """Read one value again, from the row that had this position."""


@dataclass(frozen=True, slots=True)
class StoredCell:
    """A value that stays in its file until it is needed. Its key is the digest of its content."""

    key: str
    table: Table
    position: Any
    column: str

    @classmethod
    def of(cls, table: Table, row: Row, column: str) -> "StoredCell":
        return cls(digest(row.values[column]), table, row.position, column)

    def load(self) -> Any:
        try:
            value = self.table.cell(self.position, self.column)
        except InputError as error:
            raise changed_on_disk(self.table.path) from error
        if digest(value) != self.key:
            raise changed_on_disk(self.table.path)
        return value


def changed_on_disk(path: str) -> InputError:
    """Return the error for a file that differs from what `load_tasks` read."""
    return InputError(f"{show_name(path)} has changed or gone since the tasks were loaded. Load them again.")


def plain_name(column: str) -> str:
    """Return a column's name without differences of case and spacing: `Task Prompt` is `task_prompt`."""
    return re.sub(r"[\s_-]+", "_", column.replace("\ufeff", "").strip().casefold())


def quoted(value: object) -> str:
    """Return a value in quotes, short and safe to print in a message."""
    return f"'{show_name(one_line(str(value)))}'"


def is_blank(value: object) -> bool:
    """Return whether a value is missing. pandas writes one as NaN, which is not equal to itself."""
    return value is None or value != value or (isinstance(value, str) and (not value or value.isspace()))


def as_json(value: Any) -> Any:
    """Return a value with Parquet's dates and decimals as text, since results could not be saved with them."""
    return value if isinstance(value, str) else json.loads(json.dumps(value, default=str))


def as_list(value: Any) -> Any:
    """Return the list that a cell spells out, as JSON, Python or NumPy write one. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    members = read_collection(unwrap_list(value))
    return value if members is None else members


class ColumnFinder:
    """A finder of each field's column, which is the one that the user named or else the first of its usual names."""

    def __init__(self, usual: Mapping[str, Sequence[str]], named: Mapping[str, str], needed: Sequence[str]) -> None:
        """Each of `needed` is a field, or several with " or " between them."""
        for field in named.keys() - usual.keys():
            raise ConfigError(f"columns maps a field ({', '.join(usual)}) to a column, and {field!r} is not a field.")
        taken = {plain_name(column) for column in named.values()}
        self._names = {
            field: [plain_name(named[field])] if field in named else [name for name in names if name not in taken]
            for field, names in usual.items()
        }
        self._named = named
        self._needed = [*named, *needed]

    def find(self, columns: Sequence[str]) -> dict[str, str]:
        """Return the column of each field that has one."""
        present = {plain_name(column): column for column in reversed(columns)}
        found = {field: [present[name] for name in names if name in present] for field, names in self._names.items()}
        return {field: matches[0] for field, matches in found.items() if matches}

    def find_in(self, row: Row) -> dict[str, str]:
        """Do as `find` does for a row's columns, and raise `InputError` if a needed one is missing."""
        if problem := self.missing_column(list(row.values)):
            raise row.error(problem)
        return self.find(list(row.values))

    def missing_column(self, columns: Sequence[str]) -> str | None:
        """Return a message that says which needed column is missing and how to name it, or `None`."""
        found = self.find(columns)
        for needed in self._needed:
            choices = needed.split(" or ")
            if not any(field in found for field in choices):
                wanted = quoted(self._named[needed]) if needed in self._named else needed
                there = ", ".join(map(quoted, columns[:20])) or "none"
                return f"there is no column {wanted}, only {there}. Name the right one with columns.{choices[0]}=NAME."
        return None
