"""Score answers to the OOLONG benchmark, as a person would read them. `oolong_official.py` follows its script."""

import re
from collections import deque
from datetime import datetime
from typing import Any

from rlmenv.rubrics.accepted import share_of
from rlmenv.rubrics.answers import fold, read_collection, unwrap_list
from rlmenv.rubrics.numerals import read_number
from rlmenv.rubrics.outcomes import DECORATION, PLAIN_NUMBER, OutcomeRubric

_LABEL = re.compile(r"\b(?:answer|label|user|date)\**:", re.IGNORECASE)
_BARE_GUESS = re.compile(r"\s*([^\s.!?,;]+(?: [^\s.!?,;]+){0,2}?)[,;]?(?: or| and| /)?\s*", re.IGNORECASE)
_PYTHON_DATE = re.compile(r"datetime\.date\((\d{1,4}), (\d{1,2}), (\d{1,2})\)")
_NO_PART_OF_A_DATE = re.compile(r"^'|'$|[\[\]*]|\b(?:the|in) ")
_COMPARISON = re.compile(r"more common|less common|same frequency")
_BOXED = re.compile(r"\\boxed\{++(?:\\text\{)?([^}]*+)\}")
_DECAY = 0.75
_LARGEST_ERROR = 10_000  # The score has long been 0.0 here, and a larger power could overflow.
_LONGEST_DATE = 100
_LONGEST_GUESS = 100
# A part of a date that comes out differently with these two defaults was not in the text.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 15))


class OolongRubric(OutcomeRubric):
    """This rubric follows OOLONG: 1.0 for a match, and `0.75 ** abs(error)` for a whole number.

    It reads the benchmark's own forms: an answer after `Answer:` or `Label:`, a list of equally right answers, and a
    date or a month in any usual spelling.
    """

    def compare(self, expected: Any, answer: str) -> float:
        given = _stated(answer)
        if given is None:
            return 0.0
        choices = read_collection(_with_iso_dates(expected) if isinstance(expected, str) else expected)
        if given == _bare(expected) or (choices and _is_same_list(choices, answer)):
            return 1.0
        return max(_score(_stated(str(choice)) or "", given) for choice in choices or [expected])


class OolongUserRubric(OolongRubric):
    """OOLONG's rule for a user's id, where a number close to the right one earns nothing."""

    def compare(self, expected: Any, answer: str) -> float:
        return float(super().compare(expected, answer) == 1.0)


class OolongComparisonRubric(OolongRubric):
    """OOLONG's rule for a comparison, where the answer must hold the right one of three phrases and no other."""

    def compare(self, expected: Any, answer: str) -> float:
        wanted = set(_COMPARISON.findall(fold(expected)))
        if not wanted:
            return super().compare(expected, answer)
        given = set(_COMPARISON.findall(fold(answer).rpartition("answer:")[2]))
        return float(len(given) == 1 and given <= wanted and not _guesses_twice(answer))


class OolongRealRubric(OolongRubric):
    """OOLONG-real's rule: the answer may be in `\\boxed{}`, and a list earns the share of expected items in it.

    A list with more items than are expected gets 0.0, so that extra guesses gain nothing.
    """

    def compare(self, expected: Any, answer: str) -> float:
        if boxed := _BOXED.match(answer, max(0, answer.rfind("\\boxed{"))):
            answer = boxed[1]
        if "," not in str(expected):
            return super().compare(expected, answer)
        return share_of(self._items(expected), self._items(answer))

    def _items(self, value: Any) -> set[str]:
        return {fold(item) for item in read_collection(value) or str(value).split(",")} - {""}


def decay(error: int) -> float:
    """Return OOLONG's credit for a whole number that is off by `error`."""
    return _DECAY ** min(abs(error), _LARGEST_ERROR)


def parse_date(text: str, default: datetime) -> datetime | None:
    """Read a date or give `None`. As in OOLONG's script, dateutil does it, so `01/06/2023` is in January."""
    from dateutil import parser  # type: ignore[import-untyped]  # Imported here, as few tasks need it.

    if len(text) > _LONGEST_DATE:
        return None
    try:
        # Without `tzinfos`, an unknown zone's name would raise a warning.
        date: datetime = parser.parse(text, default=default, tzinfos=lambda name, offset: offset)
    except (ValueError, ArithmeticError, TypeError):
        return None
    return date


def python_dates(text: str, spelling: str) -> str:
    """Replace each `datetime.date(2023, 1, 6)` by `spelling`, a template with the fields `year`, `month` and `day`."""
    return _PYTHON_DATE.sub(lambda at: spelling.format(year=at[1], month=at[2].zfill(2), day=at[3].zfill(2)), text)


def _with_iso_dates(text: str) -> str:
    return python_dates(text, "'{year}-{month}-{day}'")


def _score(wanted: str, given: str) -> float:
    if wanted == given:
        return 1.0
    if not PLAIN_NUMBER.fullmatch(wanted):
        date = _date_parts(wanted)
        return float(date is not None and date == _date_parts(given))
    target, number = read_number(wanted), read_number(given)
    if target is None or number is None:
        return 0.0
    if target.denominator != 1 or number.denominator != 1:
        return float(number == target)
    return decay(int(number - target))


def _is_same_list(choices: list[Any], answer: str) -> bool:
    listed = read_collection(unwrap_list(answer))
    return listed is not None and set(map(fold, listed)) == set(map(fold, choices))


def _date_parts(text: str) -> tuple[int | None, ...] | None:
    """The year, month and day in `text`, each `None` if it is not given. A text with no month is no date."""
    text = _NO_PART_OF_A_DATE.sub("", _with_iso_dates(text)) if len(text) <= _LONGEST_DATE else ""
    first, second = (parse_date(text, default) for default in _DEFAULTS)
    if first is None or second is None or first.month != second.month:
        return None
    return tuple(
        one if one == other else None for one, other in zip(first.timetuple()[:3], second.timetuple()[:3], strict=True)
    )


def _stated(answer: str) -> str | None:
    """What follows the last label, or `None` if that is one of several guesses or a line copied from the context."""
    labels = deque(_LABEL.finditer(answer), maxlen=1)
    if not labels:
        return _bare(answer)
    line = _first_line(answer[labels[0].end() :])  # An explanation may follow on later lines.
    return None if "||" in line or _guesses_twice(answer) else _bare(line) or fold(answer)


def _guesses_twice(answer: str) -> bool:
    """Whether the answer ends as `Label: ham or Label: spam` does. A correction has more words between the two."""
    labels = deque(_LABEL.finditer(answer), maxlen=2)
    if len(labels) < 2 or labels[0][0].lower() != labels[1][0].lower():
        return False
    between = answer[labels[0].end() : labels[1].start()].rstrip(DECORATION)
    guess = _BARE_GUESS.fullmatch(between) if len(between) < _LONGEST_GUESS else None
    return guess is not None and _bare(guess[1]) != _bare(_first_line(answer[labels[1].end() :]))


def _first_line(text: str) -> str:
    return text.strip(DECORATION + "\r\n").partition("\n")[0]


def _bare(value: Any) -> str:
    text = fold(value)
    return text.strip(DECORATION + "[]").removesuffix(".").removesuffix("!").strip(DECORATION + "[]") or text
