"""Find the fields of an input's records from its first few, and describe them with their values."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import islice
from os.path import commonprefix
from typing import Any

from rlmenv.text import one_line

PROFILED_RECORDS = 200

_FEW_VALUES = 6
_MOST_FIELDS = 20
_MOST_KEYS = 10


def quote(text: str, limit: int = 100) -> str:
    """Write the start of a text as a literal, which shows tabs and line ends and cannot pass for our own words."""
    return repr(text[:limit]) + ("..." if len(text) > limit else "")


def read_json(text: str) -> Any:
    """Give the value of a JSON text, or `None` for any other."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def json_objects(lines: Sequence[str]) -> list[dict[str, Any]]:
    """Give the first objects, if the lines are JSON Lines."""
    first = lines[:PROFILED_RECORDS]
    objects = [value for line in first if "{" in line and isinstance(value := read_json(line), dict)]
    return objects if _is_most(len(objects), len(first)) else []


def table_rows(head: str, delimiter: str) -> list[dict[str, str]]:
    """Give the first rows, if the text is a table with this delimiter and a header."""
    reader = filter(None, csv.reader(io.StringIO(head), delimiter=delimiter))
    try:
        if not _is_header(header := next(reader, [])):
            return []
        rows = list(islice(reader, PROFILED_RECORDS - 1))
    except (csv.Error, ValueError):
        return []
    rows = rows[:-1] or rows  # The last may have been cut.
    is_data = any(name and name == value for row in rows for name, value in zip(header, row, strict=False))
    if not is_data and _is_most(sum(len(row) == len(header) for row in rows), len(rows)):
        return [dict(zip(header, row, strict=False)) for row in rows]
    return []


def describe_fields(records: Sequence[dict[str, Any]], question: str) -> list[str]:
    """Give a line for each field. Of very many, those that the question names come first."""
    columns: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items():
            columns.setdefault(name, []).append(value)
    names, asked = list(columns), question[-500:].lower()
    if len(names) > _MOST_FIELDS:
        names.sort(key=lambda name: name.lower() not in asked)
    lines = []
    for name in names[:_MOST_FIELDS]:
        values = list(dict.fromkeys(one_line(repr(value), 80) for value in columns[name]))
        gaps = [gap for gap in ("None", "''") if gap in values and len(values) > _FEW_VALUES]
        notes = [f"; sometimes {gap}" for gap in gaps] + ["; often missing"] * (len(columns[name]) < len(records))
        shown = _examples([value for value in values if value not in gaps])
        lines.append(f"- {quote(name)}: such as {shown}{''.join(notes)}")
    return lines + [f"- and {len(names) - _MOST_FIELDS:,} more"] * (len(names) > _MOST_FIELDS)


def describe_words(lines: Sequence[str]) -> list[str]:
    """Give the code that reads each word which varies among lines like the first. Small models cannot count words."""
    width = len(lines[0].split()) if lines else 0
    if not 1 < width <= _MOST_FIELDS:
        return []
    rows = [words for line in lines if len(words := line.split()) == width]
    if len(rows) < _FEW_VALUES:
        return []
    columns = [list(dict.fromkeys(column)) for column in zip(*rows, strict=True)]
    fields = [_describe_word(place, words) for place, words in enumerate(columns) if len(words) > 1]
    which = "each line" if len(rows) == len(lines) else f"a line that has {width} words"
    return [f"The fields of {which}:", *fields] if fields else []


def outline(value: Any, room: int = 1200) -> str:
    """Write a value's structure in about `room` characters. Each list stands for its first item."""
    if not isinstance(value, dict | list | tuple):
        return quote(value, min(60, max(20, room))) if isinstance(value, str) else one_line(repr(value), 1000)
    if not value or room < 60:
        return f"a {type(value).__name__} of {len(value):,}"
    if not isinstance(value, dict):
        return f"[{outline(value[0], room - 20)}{f', ... {len(value):,} items' if len(value) > 1 else ''}]"
    shown = list(islice(value.items(), _MOST_KEYS))
    share = (room - 20) // max(1, sum(isinstance(item, dict | list | tuple) for _, item in shown))
    items = [f"{outline(key)}: {outline(item, share)}" for key, item in shown]
    return "{" + ", ".join(items + [f"... {len(value):,} keys"] * (len(value) > len(items))) + "}"


def _describe_word(place: int, words: list[str]) -> str:
    """Take off a name or a bracket that all the words start with, and punctuation that they end with."""
    prefix = re.sub(r"""[^=:(<\['"]*$""", "", re.split(r"\d", _shared_start(words))[0])
    suffix = re.split(r"\w", _shared_start([word[len(prefix) :][::-1] for word in words]))[0][::-1]
    code = f"line.split()[{place}]" + f".removeprefix({prefix!r})" * bool(prefix)
    code += f".removesuffix({suffix!r})" * bool(suffix)
    values = [word.removeprefix(prefix).removesuffix(suffix) for word in words]
    if all(re.fullmatch(r"0|[1-9][0-9]{0,17}", value) for value in values):
        return f"- int({code}): such as {_examples(values)}"
    return f"- {code}: such as {_examples([quote(value, 60) for value in values])}"


def _shared_start(words: list[str]) -> str:
    return commonprefix(words)[:40]  # noqa: RUF071


def _examples(values: list[str]) -> str:
    """List all of a field's values if they are few and short, or else two."""
    is_closed = len(values) <= _FEW_VALUES and sum(map(len, values)) <= 160
    return ", ".join(values if is_closed else values[:2])


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and len(set(cells)) == len(cells) and 2 * sum(map(_is_name, cells)) > len(cells)


def _is_name(cell: str) -> bool:
    """A column's name is a year, or short with a letter. A time marks a log, and a full stop a sentence."""
    return (
        len(cell) < 60
        and bool(re.search(r"[^\W\d]|^(?:19|20)\d\d$", cell))
        and not re.search(r"\d\W\d| .* .*\.$", cell)
    )


def _is_most(count: int, total: int) -> bool:
    """Real files have a few odd lines."""
    return count > 0 and 10 * count >= 9 * total
