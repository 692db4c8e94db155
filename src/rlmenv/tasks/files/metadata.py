"""This module makes a task's metadata from the other columns of its row. Very long values stay in the file."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlmenv.tasks.files.rows import Row, StoredCell, Table, as_json, is_blank

_LONGEST_IN_MEMORY = 10_000


@dataclass(frozen=True, slots=True)
class _LongValue:
    """A cell, or one member of the object in a cell."""

    cell: StoredCell
    member: str | None

    def load(self) -> Any:
        value = self.cell.load()
        return as_json(value if self.member is None else value[self.member])


@dataclass(frozen=True, eq=False)
class _PartlyOnDisk(Mapping[str, Any]):
    """Metadata whose long values are read from the file each time that they are asked for."""

    _values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        return value.load() if isinstance(value, _LongValue) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def read_metadata(table: Table, row: Row, used: Collection[str], added: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `added`, the filled columns that are not `used`, and the members of an object called `metadata`.

    A value whose name is taken, such as a column `size`, is kept as `row_size`.
    """
    others = {column: value for column, value in row.values.items() if column not in used}
    nested = others.pop("metadata") if isinstance(others.get("metadata"), dict) else {}
    found = [("metadata", *member) for member in nested.items()] + [(column, None, others[column]) for column in others]
    values = dict(added)
    for column, member, value in found:
        if is_blank(value):
            continue
        name = column if member is None else member
        while name in values:
            name = f"row_{name}"
        is_long = characters(value) > _LONGEST_IN_MEMORY
        values[name] = _LongValue(StoredCell.of(table, row, column), member) if is_long else as_json(value)
    return _PartlyOnDisk(values) if any(isinstance(value, _LongValue) for value in values.values()) else values


def characters(value: Any) -> int:
    """Return the length of a text, or of any other value as JSON."""
    return len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
