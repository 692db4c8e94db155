"""Rows of JSON Lines."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlmenv.errors import InputError
from rlmenv.tasks.files.table import Row, shown
from rlmenv.tasks.files.text_file import TextFile

_ONE_TO_A_LINE = "Write one JSON object to a line"


@dataclass(frozen=True, slots=True)
class JsonLinesTable:
    file: TextFile

    @property
    def path(self) -> str:
        return self.file.path

    def rows(self) -> Iterator[Row]:
        with self.file.open() as text:
            for number in itertools.count(1):
                position, line = text.tell(), text.readline()
                if not line:
                    return
                if not line.isspace() and line != "\x1a":  # DOS tools end a file with Ctrl-Z.
                    place = f"{self.file.name}, line {number}"
                    yield Row(place, position, _parse(line, place))

    def cell(self, position: int, column: str) -> Any:
        with self.file.open(position) as text:
            return _parse(text.readline(), self.file.name).get(column)


def _parse(line: str, place: str) -> dict[str, Any]:
    line = line.lstrip("\ufeff")  # Joining files leaves their byte-order marks inside.
    if line[:100].lstrip().startswith("["):
        raise InputError(f"{place}: this is a JSON array. {_ONE_TO_A_LINE}, as `jq -c '.[]'` does.")
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise InputError(f"{place}: this is not valid JSON ({cause}). {_ONE_TO_A_LINE}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: this JSON cannot be used ({error}).") from None
    if not isinstance(value, dict):
        raise InputError(f"{place}: {shown(line)} is not a JSON object. {_ONE_TO_A_LINE}.")
    return value


def _without_repeats(members: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, member in members:
        if value.setdefault(key, member) is not member:
            raise ValueError(f"the key {shown(key)} comes twice; keep one")
    return value
