"""What the readers of all formats share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.report import show_name
from rlmenv.text import one_line


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # Such as "tasks.csv, line 7".
    position: int  # What `Table.cell` needs to find the row again.
    values: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


class Table(Protocol):
    """A file of rows. It is small and picklable, and keeps nothing open."""

    @property
    def path(self) -> str: ...

    def rows(self) -> Iterator[Row]: ...

    def cell(self, position: int, column: str) -> Any: ...


def plain_name(column: str) -> str:
    """A column's name without differences of case and spacing: `Task Prompt` is `task_prompt`."""
    return re.sub(r"[\s_-]+", "_", column.replace("\ufeff", "").strip().casefold())


def shown(value: object) -> str:
    return f"'{show_name(one_line(str(value)))}'"


def is_blank(value: object) -> bool:
    """pandas writes a missing value as NaN, which is not equal to itself."""
    return value is None or value != value or (isinstance(value, str) and (not value or value.isspace()))


class Fields:
    """Finds the column of each field: the one that the user named, or else the first of its usual names."""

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
        present = {plain_name(column): column for column in reversed(columns)}
        found = {field: [present[name] for name in names if name in present] for field, names in self._names.items()}
        return {field: matches[0] for field, matches in found.items() if matches}

    def complaint(self, columns: Sequence[str]) -> str | None:
        """What these columns lack, and how to mend that."""
        found = self.find(columns)
        for needed in self._needed:
            choices = needed.split(" or ")
            if not any(field in found for field in choices):
                wanted = shown(self._named[needed]) if needed in self._named else needed
                there = ", ".join(map(shown, columns[:20])) or "none"
                return f"there is no column {wanted}, only {there}. Name the right one with columns.{choices[0]}=NAME."
        return None
