"""This module chooses a row's metric from the shape of its answer."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlmenv.rubrics.answers import members_of, read_collection
from rlmenv.rubrics.choice import read_choices
from rlmenv.rubrics.numerals import read_number
from rlmenv.rubrics.oolong import python_dates
from rlmenv.tasks.files import benchmarks
from rlmenv.tasks.files.rows import Row, as_list, plain_name

_WORKED_SOLUTION = re.compile(r"#### ?(-?\$?\d[\d,]*(?:\.\d+)?)")
_DECIMAL = re.compile(r"-?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)?\.\d+(?:[eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:\.\d{3})+),(?!\d{3}$)\d+")  # 1,250 could be either.
_TEX = re.compile(r"\\(?:[dt]?frac|sqrt|pi)\b")
_LIST_COLUMNS = ("answers", "outputs")
_NUMBER_METRICS = ("final_number", "numeric", "math")


@dataclass(frozen=True, slots=True)
class Shape:
    """An expected answer and the metric for it. `reason` tells the user why, unless the answer is plain text."""

    answer: Any
    metric: str = "exact"
    reason: str | None = None


def shape_of(row: Row, column: str, answer: Any, prompt: str, metric: str | None) -> Shape:
    """Read the `answer` that `row` has in `column`. A `metric` that the user named wins, and no reason is given."""
    shape = _infer(row, column, answer, prompt)
    if metric is None:
        return shape
    if metric == "oolong_official" and row.values.get("answer_type") == "ANSWER_TYPE.USER":
        return Shape([str(user) for user in members_of(shape.answer)], metric)  # Not a count.
    if shape.metric == "final_number":
        is_converted = metric in _NUMBER_METRICS and (metric != "numeric" or read_number(answer) is None)
    else:
        wants_list = metric in ("any_of", "all_of") or (metric == "token_f1" and plain_name(column) in _LIST_COLUMNS)
        is_converted = wants_list or benchmarks.OOLONG_CONTEXT in row.values
    # Otherwise the user's metric is for the answer as it is written.
    return Shape(shape.answer if is_converted else answer, metric)


def _infer(row: Row, column: str, answer: Any, prompt: str) -> Shape:
    if oolong_metric := benchmarks.oolong_metric(row):
        if oolong_metric != "oolong_real" and isinstance(answer, str):  # The text of a Python list of right answers.
            spelt = python_dates(answer, "'{month}/{day}/{year}', '{year}-{month}-{day}'")
            choices = read_collection(as_list(spelt))
            answer = answer if choices is None else choices
        return Shape(answer, oolong_metric, "OOLONG rows; metric=oolong_official gives the paper's scores")
    # JSON and Parquet have lists of their own, so text there is text unless the column's name promises a list.
    members = as_list(answer) if row.delimiter or plain_name(column) in _LIST_COLUMNS else answer
    if isinstance(members, list) and members and all(isinstance(member, str | int | float) for member in members):
        return _list_shape(row, column, members, prompt) or Shape(answer, "exact", "the whole list is the answer")
    if isinstance(answer, float | Decimal):  # As text, 42.0 would not match 42.
        return Shape(answer, "numeric", "the answer is a decimal number")
    return _text_shape(row, answer, prompt) if isinstance(answer, str) else Shape(answer)


def _list_shape(row: Row, column: str, members: list[Any], prompt: str) -> Shape | None:
    if benchmarks.is_summary(row):
        return Shape(members, "token_f1", "the answer is a summary")
    if len(members) > 1 and benchmarks.wants_all(row, column, members, prompt):
        return Shape(members, "all_of", "every member of the list is wanted")
    if len(members) == 1 or plain_name(column) == "answers" or any(isinstance(member, str) for member in members):
        return Shape(members, "any_of", "any member of the list is right")
    return None  # Several numbers are no spellings of one answer.


def _text_shape(row: Row, answer: str, prompt: str) -> Shape:
    if answer.strip("().").upper() in read_choices(prompt):
        return Shape(answer, "choice", "the answer is the letter of a choice")
    if answer.count("####") == 1 and (result := _WORKED_SOLUTION.fullmatch(answer, answer.index("####"))):
        return Shape(result[1], "final_number", "the answer is a worked solution that ends in #### and a number")
    if row.delimiter and _DECIMAL.fullmatch(answer) and read_number(answer) is not None:
        return Shape(answer, "numeric", "the answer is a decimal number")
    if row.delimiter not in (None, ",") and _DECIMAL_COMMA.fullmatch(answer):
        with_point = answer.replace(".", "").replace(",", ".")
        spellings = dict.fromkeys([answer, with_point.replace(".", ",").rstrip("0").rstrip(","), with_point])
        return Shape(list(spellings), "any_of", "the answer is a number with a decimal comma")
    if _TEX.search(answer):
        return Shape(answer, "exact", "the answer is TeX; metric=math accepts equal mathematics")
    return Shape(answer)
