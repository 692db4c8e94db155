"""This module turns the rows of task files into tasks, and refuses a bad row before any model is called."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.context import digest
from rlmenv.errors import InputError
from rlmenv.inputs import load_context
from rlmenv.inputs.notices import show_name
from rlmenv.rubrics.answers import read_collection, read_number
from rlmenv.tasks.files.formats import open_table
from rlmenv.tasks.files.metadata import characters, read_metadata
from rlmenv.tasks.files.rows import (
    ColumnFinder,
    Row,
    StoredCell,
    Table,
    as_json,
    as_list,
    changed_on_disk,
    is_blank,
    plain_name,
    quoted,
)
from rlmenv.tasks.load_options import LoadOptions
from rlmenv.tasks.metrics import METRICS
from rlmenv.tasks.taskset import ContextSource, TaskSpec

# The published OOLONG data sets, oolongbench/oolong-synth and oolongbench/oolong-real, load with no mapping.
_OOLONG_CONTEXT = "context_window_text"
_OOLONG_LABELLED_CONTEXT = "context_window_text_with_labels"
_OOLONG_METRICS = {"ANSWER_TYPE.USER": "oolong_user", "ANSWER_TYPE.COMPARISON": "oolong_comparison"}
_OOLONG_DATE = re.compile(r"datetime\.date\((\d+), (\d+), (\d+)\)")

_USUAL_COLUMNS = {
    "id": ("id", "task_id"),
    "task_prompt": ("task_prompt", "question", "prompt"),
    "expected_answer": ("expected_answer", "answer"),
    "context": ("context", _OOLONG_CONTEXT),
    "context_file": ("context_file",),
    "metric": ("metric",),
    "criteria": ("criteria",),
}
_NEEDED = ("task_prompt", "expected_answer or criteria", "context or context_file")


@dataclass(frozen=True, slots=True)
class _FileContext:
    """A context in files, folders or globs of its own. Its key is the digest of its content."""

    key: str
    paths: tuple[str, ...]

    def load(self) -> Any:
        context = load_context(self.paths, on_notice=lambda notice: None)  # `load_tasks` has logged them.
        if digest(context) != self.key:
            raise changed_on_disk(", ".join(self.paths))
        return context


def read_tasks(paths: Sequence[str], options: LoadOptions) -> list[TaskSpec]:
    """Read the files once, holding one context at a time, and stop at `options.count` tasks."""
    tasks = list(itertools.islice(_TaskReader(options).tasks(paths), options.count))
    if not tasks:
        wanted = " and ".join(f"{column} is {quoted(value)}" for column, value in options.where.items())
        problem = f"no row where {wanted}. Check the values" if wanted else "no tasks. Add a row for each"
        raise InputError(f"{show_name(', '.join(paths))} has {problem}.")
    if unanswered := sum(task.expected_answer is None for task in tasks):
        logging.getLogger("rlmenv").warning(
            "%s: tasks with no expected answer: %d. They are unscored unless you give a rubric, with --rubric.",
            show_name(", ".join(paths)),
            unanswered,
        )
    return tasks


class _TaskReader:
    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._finder = ColumnFinder(_USUAL_COLUMNS, options.columns, _NEEDED)
        self._place_of_id: dict[str, str] = {}
        self._read_files = functools.cache(_read_files)

    def tasks(self, paths: Sequence[str]) -> Iterator[TaskSpec]:
        numbers = itertools.count(1)
        for path in paths:
            table = open_table(path, self._finder)
            for row, number in zip(table.rows(), numbers, strict=False):
                if self._is_wanted(row):
                    yield self._task(table, row, number)

    def _is_wanted(self, row: Row) -> bool:
        if not self._options.where:
            return True
        values = {plain_name(column): value for column, value in row.values.items()}
        for column, wanted in self._options.where.items():
            if plain_name(column) not in values:
                raise row.error(f"there is no column {quoted(column)} to pick rows by. Check its name.")
            if str(values[plain_name(column)]).strip().casefold() != wanted.casefold():
                return False
        return True

    def _task(self, table: Table, row: Row, number: int) -> TaskSpec:
        if problem := self._finder.missing_column(list(row.values)):
            raise row.error(problem)
        columns = self._finder.find(list(row.values))
        task_id = self._id(row, columns.get("id"), number)
        prompt = _filled(row, columns["task_prompt"])
        if not isinstance(prompt, str):
            raise row.error(f"{quoted(columns['task_prompt'])} must be text, not {quoted(prompt)}.")
        criteria = as_list(row.values.get(columns.get("criteria", "")))
        added = {} if is_blank(criteria) else {"criteria": as_json(criteria)}
        if added and is_blank(row.values.get(columns.get("expected_answer", ""))):
            answer, metric = None, "exact"
        elif "expected_answer" in columns:
            answer, metric = self._answer_and_metric(row, columns)
        else:
            raise row.error("this task has neither an answer nor criteria. Fill in one, or remove the row.")
        source, size = self._context(table, row, columns)
        used = {*columns.values(), _OOLONG_CONTEXT, _OOLONG_LABELLED_CONTEXT}
        return TaskSpec(
            task_id, prompt, answer, source, metric, read_metadata(table, row, used, added | {"size": size})
        )

    def _id(self, row: Row, column: str | None, number: int) -> str:
        value = number if column is None else _filled(row, column)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise row.error(f"the id must be text or a whole number, not {quoted(value)}.")
        task_id = str(value)
        if task_id in self._place_of_id:
            raise row.error(
                f"the id {quoted(task_id)} is taken by {self._place_of_id[task_id]}. Give each task its own."
            )
        self._place_of_id[task_id] = row.place
        return task_id

    def _answer_and_metric(self, row: Row, columns: dict[str, str]) -> tuple[Any, str]:
        answer = _filled(row, columns["expected_answer"])
        metric = "numeric" if isinstance(answer, float) else "exact"  # As text, 42.0 would not match 42.
        if _OOLONG_CONTEXT in row.values:
            answer, metric = _oolong_answer_and_metric(row.values, answer)
        if not is_blank(own := row.values.get(columns.get("metric", ""))):
            metric = plain_name(str(own))
        metric = self._options.metric or metric
        if metric not in METRICS:
            raise row.error(f"the metric must be one of {', '.join(METRICS)}, not {quoted(metric)}.")
        if metric == "numeric" and read_number(answer) is None:
            raise row.error(f"the answer {quoted(answer)} is not one number. Mend it, or use another metric.")
        return as_json(answer), metric

    def _context(self, table: Table, row: Row, columns: dict[str, str]) -> tuple[ContextSource, int]:
        fields = [field for field in ("context", "context_file") if field in columns]
        fields = [field for field in fields if field in self._options.columns] or fields
        given = [field for field in fields if not is_blank(row.values[columns[field]])]
        if len(given) != 1:
            problem = "both a context and a context_file" if given else "no context"
            raise row.error(f"this task has {problem}. Fill in either context or context_file.")
        column = columns[given[0]]
        value = row.values[column]
        if given == ["context"]:
            return StoredCell.of(table, row, column), characters(value)
        names = value if isinstance(value, list) and value else [value]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise row.error(f"{quoted(column)} must be a path or a list of paths, not {quoted(value)}.")
        try:
            return self._read_files(tuple(_beside(table.path, name) for name in names))
        except InputError as error:
            raise row.error(str(error)) from None


def _filled(row: Row, column: str) -> Any:
    value = row.values[column]
    if is_blank(value):
        raise row.error(f"{quoted(column)} is empty. Fill it in, or remove the row.")
    return value.strip() if isinstance(value, str) else value


def _beside(task_file: str, name: str) -> str:
    path = os.path.join(os.path.dirname(task_file), os.path.expanduser(name.strip()))
    return path if os.path.lexists(path) else path.replace("\\", "/")  # The task file may come from Windows.


def _read_files(paths: tuple[str, ...]) -> tuple[_FileContext, int]:
    for path in paths:
        if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
            raise InputError(f"{show_name(path)} is a pipe or a device, which cannot be read twice. Save it to a file.")
    context = load_context(paths)
    return _FileContext(digest(context), paths), characters(context)


def _oolong_answer_and_metric(values: Mapping[str, Any], answer: Any) -> tuple[Any, str]:
    """oolong-synth stores the text of a Python list of right answers. oolong-real has no `answer_type`."""
    if "answer_type" not in values:
        return answer, "oolong_real"
    if isinstance(answer, str):
        # Its questions ask for a date as MM/DD/YYYY.
        spelt = _OOLONG_DATE.sub(lambda d: f"'{d[2]:0>2}/{d[3]:0>2}/{d[1]}', '{d[1]}-{d[2]:0>2}-{d[3]:0>2}'", answer)
        choices = read_collection(spelt)
        answer = answer if choices is None else choices
    return answer, _OOLONG_METRICS.get(str(values["answer_type"]), "oolong")
