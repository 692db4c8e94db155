"""Turn the rows of task files into tasks, and refuse a bad one before any model is called."""

import functools
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from rlmenv.errors import InputError
from rlmenv.inputs import load_context
from rlmenv.inputs.report import show_name
from rlmenv.rubrics.text import read_number
from rlmenv.tasks.digests import digest
from rlmenv.tasks.files import oolong
from rlmenv.tasks.files.contexts import CellContext, FileContext
from rlmenv.tasks.files.opening import open_table
from rlmenv.tasks.files.table import Fields, Row, Table, is_blank, plain_name, shown
from rlmenv.tasks.metrics import METRICS
from rlmenv.tasks.settings import Settings
from rlmenv.tasks.spec import ContextSource, TaskSpec

_USUAL_COLUMNS = {
    "id": ("id", "task_id"),
    "task_prompt": ("task_prompt", "question", "prompt"),
    "expected_answer": ("expected_answer", "answer"),
    "context": ("context", oolong.CONTEXT_COLUMN),
    "context_file": ("context_file",),
    "metric": ("metric",),
}
_NEEDED = ("task_prompt", "expected_answer", "context or context_file")
_LONGEST_METADATA = 200


def read_tasks(paths: Sequence[str], settings: Settings) -> list[TaskSpec]:
    """Read the files once, holding one context at a time, and stop at `settings.count` tasks."""
    tasks = list(itertools.islice(_Reader(settings).tasks(paths), settings.count))
    if not tasks:
        wanted = " and ".join(f"{column} is {shown(value)}" for column, value in settings.where.items())
        problem = f"no row where {wanted}. Check the values" if wanted else "no tasks. Add a row for each"
        raise InputError(f"{show_name(', '.join(paths))} has {problem}.")
    return tasks


class _Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fields = Fields(_USUAL_COLUMNS, settings.columns, _NEEDED)
        self._place_of_id: dict[str, str] = {}
        self._read_files = functools.cache(_read_files)

    def tasks(self, paths: Sequence[str]) -> Iterator[TaskSpec]:
        numbers = itertools.count(1)
        for path in paths:
            table = open_table(path, self._fields)
            for row, number in zip(table.rows(), numbers, strict=False):
                if self._is_wanted(row):
                    yield self._task(table, row, number)

    def _is_wanted(self, row: Row) -> bool:
        if not self._settings.where:
            return True
        values = {plain_name(column): value for column, value in row.values.items()}
        for column, wanted in self._settings.where.items():
            if plain_name(column) not in values:
                raise row.error(f"there is no column {shown(column)} to pick rows by. Check its name.")
            if str(values[plain_name(column)]).strip().casefold() != wanted.casefold():
                return False
        return True

    def _task(self, table: Table, row: Row, number: int) -> TaskSpec:
        if complaint := self._fields.complaint(list(row.values)):
            raise row.error(complaint)
        columns = self._fields.find(list(row.values))
        task_id = self._id(row, columns.get("id"), number)
        prompt = _filled(row, columns["task_prompt"])
        if not isinstance(prompt, str):
            raise row.error(f"{shown(columns['task_prompt'])} must be text, not {shown(prompt)}.")
        answer, metric = self._answer_and_metric(row, columns)
        source, size = self._context(table, row, columns)
        return TaskSpec(task_id, prompt, answer, source, metric, _metadata(row, columns) | {"size": size})

    def _id(self, row: Row, column: str | None, number: int) -> str:
        value = number if column is None else _filled(row, column)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise row.error(f"the id must be text or a whole number, not {shown(value)}.")
        task_id = str(value)
        if task_id in self._place_of_id:
            raise row.error(
                f"the id {shown(task_id)} is taken by {self._place_of_id[task_id]}. Give each task its own."
            )
        self._place_of_id[task_id] = row.place
        return task_id

    def _answer_and_metric(self, row: Row, columns: dict[str, str]) -> tuple[Any, str]:
        answer = _filled(row, columns["expected_answer"])
        metric = "numeric" if isinstance(answer, float) else "exact"  # As text, 42.0 would not match 42.
        if oolong.CONTEXT_COLUMN in row.values:
            answer, metric = oolong.answer_and_metric(row.values, answer)
        if not is_blank(own := row.values.get(columns.get("metric", ""))):
            metric = plain_name(str(own))
        metric = self._settings.metric or metric
        if metric not in METRICS:
            raise row.error(f"the metric must be one of {', '.join(METRICS)}, not {shown(metric)}.")
        if metric == "numeric" and read_number(answer) is None:
            raise row.error(f"the answer {shown(answer)} is not one number. Mend it, or use another metric.")
        # Parquet also has dates and decimals, which results could not be saved with.
        return json.loads(json.dumps(answer, default=str)), metric

    def _context(self, table: Table, row: Row, columns: dict[str, str]) -> tuple[ContextSource, int]:
        fields = [field for field in ("context", "context_file") if field in columns]
        fields = [field for field in fields if field in self._settings.columns] or fields
        given = [field for field in fields if not is_blank(row.values[columns[field]])]
        if len(given) != 1:
            problem = "both a context and a context_file" if given else "no context"
            raise row.error(f"this task has {problem}. Fill in either context or context_file.")
        column = columns[given[0]]
        value = row.values[column]
        if given == ["context"]:
            return CellContext(digest(value), table, row.position, column), _characters(value)
        names = value if isinstance(value, list) and value else [value]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise row.error(f"{shown(column)} must be a path or a list of paths, not {shown(value)}.")
        try:
            return self._read_files(tuple(_beside(table.path, name) for name in names))
        except InputError as error:
            raise row.error(str(error)) from None


def _filled(row: Row, column: str) -> Any:
    value = row.values[column]
    if is_blank(value):
        raise row.error(f"{shown(column)} is empty. Fill it in, or remove the row.")
    return value.strip() if isinstance(value, str) else value


def _beside(task_file: str, name: str) -> str:
    path = os.path.join(os.path.dirname(task_file), os.path.expanduser(name.strip()))
    return path if os.path.lexists(path) else path.replace("\\", "/")  # The task file may come from Windows.


def _read_files(paths: tuple[str, ...]) -> tuple[FileContext, int]:
    for path in paths:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise InputError(f"{show_name(path)} is a pipe or a device, which cannot be read twice. Save it to a file.")
    context = load_context(paths)
    return FileContext(digest(context), paths), _characters(context)


def _characters(context: Any) -> int:
    return len(context if isinstance(context, str) else json.dumps(context, ensure_ascii=False, default=str))


def _metadata(row: Row, columns: dict[str, str]) -> dict[str, Any]:
    """The short values of the columns that are not fields, and of an object called `metadata`."""
    nested = row.values.get("metadata")
    left_out = {*columns.values(), oolong.CONTEXT_COLUMN, oolong.LABELLED_CONTEXT_COLUMN}
    others = {column: value for column, value in row.values.items() if column not in left_out}
    return {
        column: value
        for column, value in (others | (nested if isinstance(nested, dict) else {})).items()
        if isinstance(value, str | int | float) and not is_blank(value) and len(str(value)) <= _LONGEST_METADATA
    }
