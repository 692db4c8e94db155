"""This module turns the rows of task files into tasks, and refuses a bad row before any model is called."""

import difflib
import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.context import digest
from rlmenv.errors import InputError
from rlmenv.inputs import load_as_release_1, load_context
from rlmenv.inputs.notices import show_name
from rlmenv.rubrics.numerals import is_expression, read_number
from rlmenv.tasks.files.answer_shapes import Shape, shape_of
from rlmenv.tasks.files.benchmarks import OOLONG_CONTEXT, OOLONG_LABELLED_CONTEXT, longbench_question, ruler_question
from rlmenv.tasks.files.choices import choices_of, with_choices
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

_USUAL_COLUMNS = {
    "id": ("id", "task_id"),
    "task_prompt": ("task_prompt", "question", "prompt", "input", "problem"),
    "expected_answer": ("expected_answer", "answer", "answers", "outputs"),
    "context": ("context", OOLONG_CONTEXT),
    "context_file": ("context_file",),
    "metric": ("metric",),
    "criteria": ("criteria",),
}
# A file may do without these two fields, but not if it has a column that was probably meant for one.
_LIKELY_COLUMNS = {
    "expected_answer": ("expected_answer", "answer", "expected", "correct_answer", "final_answer", "gold_answer"),
    "context": ("context", "text", "document", "doc", "passage", "article", "story", "input", "transcript", "file"),
}


@dataclass(frozen=True)
class _FileContext:
    """A context in files, folders or globs of its own. Its key is the digest of its content."""

    key: str
    paths: tuple[str, ...]

    def load(self) -> Any:
        context = load_context(self.paths, on_notice=lambda notice: None)  # `load_tasks` has logged them.
        if digest(context) != self.key:
            raise changed_on_disk(", ".join(self.paths))
        return context

    @functools.cached_property
    def first_release_key(self) -> str:
        """The first release read pages and documents otherwise, and its folders hold hashes of this key."""
        try:
            return digest(load_as_release_1(self.paths))
        except InputError:  # It could not have stored this task.
            return self.key


def read_tasks(paths: Sequence[str], options: LoadOptions) -> list[TaskSpec]:
    """Read the files once, holding one context at a time, and stop at `options.count` tasks. Log what was assumed."""
    reader, name = _TaskReader(options), show_name(", ".join(paths))
    tasks = list(itertools.islice(reader.tasks(paths), options.count))
    if not tasks:
        wanted = " and ".join(f"{column} is {quoted(value)}" for column, value in options.where.items())
        problem = f"no row where {wanted}. Check the values" if wanted else "no tasks. Add a row for each"
        raise InputError(f"{name} has {problem}.")
    for notice, count in reader.notices.items():
        logging.getLogger("rlmenv").warning("%s, %s of %s tasks: %s", name, f"{count:,}", f"{len(tasks):,}", notice)
    return tasks


class _TaskReader:
    def __init__(self, options: LoadOptions) -> None:
        self.notices: Counter[str] = Counter()
        self._options = options
        self._finder = ColumnFinder(_USUAL_COLUMNS, options.columns, ["task_prompt"])
        self._first_place: dict[tuple[str, bool], str] = {}  # Of a row with a field's column, and of one without.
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
        columns = self._finder.find_in(row)
        task_id = self._id(row, columns.get("id"), number)
        prompt = self._prompt(row, columns)
        named = self._named_metric(row, columns)
        shape = self._answer(row, columns, prompt, named)
        source, size = self._context(table, row, columns)
        added: dict[str, Any] = {"size": size}
        if (criteria := _criteria(row, columns)) is not None:
            added["criteria"] = criteria
        used = {*columns.values(), OOLONG_CONTEXT, OOLONG_LABELLED_CONTEXT}
        written = _value(row, columns, "expected_answer")
        if shape.metric == "final_number" and written != shape.answer:
            added["solution"] = as_json(written)
        metadata = read_metadata(table, row, used, added)
        former = _as_first_release_read(row, written, named, shape)
        return TaskSpec(task_id, prompt, as_json(shape.answer), source, shape.metric, metadata, table.path, former)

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

    def _prompt(self, row: Row, columns: dict[str, str]) -> str:
        column = columns["task_prompt"]
        prompt = (column == "input" and longbench_question(row)) or _filled(row, column)
        if not isinstance(prompt, str):
            raise row.error(f"{quoted(column)} must be text, not {quoted(prompt)}.")
        if _is_all_in_one(columns):
            prompt = ruler_question(prompt)
        if choices := choices_of(row):
            if str(_value(row, columns, "expected_answer")).strip().strip("().").upper() in choices:
                return with_choices(prompt, choices)
            if not all(text in prompt for text in choices.values()):
                self.notices[
                    "the choices are not shown to the model, because the answer is not one of their letters."
                ] += 1
        return prompt

    def _named_metric(self, row: Row, columns: dict[str, str]) -> str | None:
        own = _value(row, columns, "metric")
        named = self._options.metric or (None if own is None else plain_name(str(own)))
        if named is not None and named not in METRICS:
            raise row.error(f"the metric must be one of {', '.join(METRICS)}, not {quoted(named)}.")
        return named

    def _answer(self, row: Row, columns: dict[str, str], prompt: str, named: str | None) -> Shape:
        is_judged = _criteria(row, columns) is not None and _value(row, columns, "expected_answer") is None
        if is_judged or not self._has(row, "expected_answer", "expected_answer" in columns, columns):
            self.notices[
                "there is no expected answer, so only a rubric of your own can score them. "
                "If a column holds the answer, name it with columns.expected_answer=NAME."
            ] += 1
            return Shape(None, named or "exact")
        column = columns["expected_answer"]
        shape = shape_of(row, column, _filled(row, column), prompt, named)
        needs_number = shape.metric in ("numeric", "final_number")
        if needs_number and read_number(shape.answer) is None and not is_expression(shape.answer):
            raise row.error(f"the answer {quoted(shape.answer)} is not one number. Mend it, or use another metric.")
        if shape.reason:
            self.notices[f"scored by {shape.metric} ({shape.reason}). Choose another with metric=NAME."] += 1
        return shape

    def _has(self, row: Row, field: str, is_there: bool, columns: dict[str, str]) -> bool:
        """Return `is_there`. A field's column must be in every row or in none, so that a slip is not taken as meant."""
        if (field, is_there) in self._first_place:
            return is_there
        self._first_place[field, is_there] = row.place
        if (field, not is_there) in self._first_place:
            lacking, having = self._first_place[field, False], self._first_place[field, True]
            raise InputError(f"{lacking}: there is no column {field}, though {having} has one. Add it.")
        for column in () if is_there else [column for column in row.values if column not in columns.values()]:
            if difflib.get_close_matches(plain_name(column), _LIKELY_COLUMNS[field], cutoff=0.8):
                raise row.error(
                    f"there is no column {field}. If {quoted(column)} holds it, name it with "
                    f"columns.{field}={show_name(column)}. If not, rename that column."
                )
        return is_there

    def _context(self, table: Table, row: Row, columns: dict[str, str]) -> tuple[ContextSource, int]:
        fields = [field for field in ("context", "context_file") if field in columns]
        if not self._has(row, "context", bool(fields), columns):
            column = columns["task_prompt"]
            self.notices[
                f"there is no context column, so {quoted(column)} is the context too. "
                "If another column holds it, name that with columns.context=NAME."
            ] += 1
            return StoredCell.of(table, row, column), characters(row.values[column])
        fields = [field for field in fields if field in self._options.columns] or fields
        given = [field for field in fields if not is_blank(row.values[columns[field]])]
        if len(given) != 1:
            problem = "both a context and a context_file" if given else "no context"
            raise row.error(f"this task has {problem}. Fill in either context or context_file.")
        column = columns[given[0]]
        value = row.values[column]
        if given == ["context"]:
            return StoredCell.of(table, row, column), characters(value)
        listed = as_list(value)
        names = listed if isinstance(listed, list) and listed else [value]
        if not all(isinstance(name, str) and name.strip() for name in names):
            raise row.error(f"{quoted(column)} must be a path or a list of paths, not {quoted(value)}.")
        try:
            return self._read_files(tuple(_beside(table.path, name) for name in names))
        except InputError as error:
            raise row.error(str(error)) from None


def _as_first_release_read(row: Row, written: Any, named: str | None, shape: Shape) -> tuple[Any, str]:
    """Return the answer and the metric as they were before an answer's shape chose its metric."""
    if OOLONG_CONTEXT in row.values:
        return as_json(shape.answer), shape.metric
    metric = named or ("numeric" if isinstance(written, float) else "exact")
    return as_json(written.strip() if isinstance(written, str) else written), metric


def _is_all_in_one(columns: dict[str, str]) -> bool:
    """Return whether one column holds the context and then the question, as RULER's `input` does."""
    context = columns.get("context") or columns.get("context_file") or "input"
    return columns["task_prompt"] == context == "input" and columns.get("expected_answer") == "outputs"


def _value(row: Row, columns: dict[str, str], field: str) -> Any:
    """Return a field's value, or `None` if it has no column or is blank."""
    value = row.values[columns[field]] if field in columns else None
    return None if is_blank(value) else value


def _criteria(row: Row, columns: dict[str, str]) -> Any:
    return as_json(as_list(_value(row, columns, "criteria")))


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
