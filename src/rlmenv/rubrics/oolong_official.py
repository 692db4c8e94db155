"""Score answers as the script in OOLONG's repository, abertsch72/oolong, does."""

import re
from datetime import datetime
from typing import Any

from rlmenv.rubrics.answers import read_collection
from rlmenv.rubrics.oolong import decay, parse_date, python_dates
from rlmenv.rubrics.outcomes import OutcomeRubric

_SHORT = 20
_PHRASES = ("more common", "less common", "same frequency")
_EMPHASIS = str.maketrans("", "", "*[]")
_DATE = re.compile(r"\d\d/\d\d/\d{4}")
# Each matches whether or not the box is closed, so that unclosed boxes are passed over once and not once each.
_BOXES = (re.compile(r"\\boxed\{\\text\{([^}]*+)(\}\})?"), re.compile(r"\\boxed\{++([^}]*+)(\})?"))


class OolongOfficialRubric(OutcomeRubric):
    """This rubric gives the score of OOLONG's own script, so that figures compare with the paper's. Do not train on it.

    A list, or the text of one, is an answer of OOLONG-synth. Any other value is an answer of OOLONG-real. The script
    is strict about case and form, accepts only the first of tied answers, and ignores extra items in a list.
    """

    def compare(self, expected: Any, answer: str) -> float:
        listed = python_dates(expected, "'{month}/{day}/{year}'") if isinstance(expected, str) else expected
        if choices := read_collection(listed):
            return self._synth_score(choices[0], _synth_answer(answer))
        return _real_score(_real_value(str(expected)), _real_answer(answer))

    def _synth_score(self, gold: Any, given: str) -> float:
        if given == str(gold) or (given in _PHRASES and given in str(gold)):
            return 1.0
        if _DATE.fullmatch(str(gold)):
            default = datetime(1, 1, 1)
            return float((date := parse_date(given, default)) is not None and date == parse_date(gold, default))
        is_count = type(gold) is int and self.task_info.metadata.get("answer_type") != "ANSWER_TYPE.USER"
        number = _whole_number(given) if is_count else None
        return 0.0 if number is None else decay(gold - number)


def _synth_answer(reply: str) -> str:
    """The script takes what follows the last colon. With no colon, it takes a short reply whole, or the last word."""
    _, colon, tail = reply.rpartition(":")
    if not colon:
        return reply if len(reply) < _SHORT or reply.isspace() else reply.rsplit(None, 1)[-1]
    tail = tail.strip().translate(_EMPHASIS)
    return tail if len(tail) < _SHORT else next((phrase for phrase in _PHRASES if phrase in tail), tail)


def _real_answer(reply: str) -> int | list[str] | str:
    """The value in the first box. Outside a box, even a number is only text."""
    boxes = (box[1] for pattern in _BOXES for box in pattern.finditer(reply) if box[2])
    return next(map(_real_value, boxes), reply)


def _real_value(text: str) -> int | list[str] | str:
    if (number := _whole_number(text)) is not None:
        return number
    return list(filter(None, map(str.strip, text.split(",")))) if "," in text else text


def _real_score(gold: int | list[str] | str, given: int | list[str] | str) -> float:
    match gold, given:
        case int(wanted), int(number):
            return decay(wanted - number)
        case str(text), str(reply):
            return float(text.strip().lower() == reply.strip().lower())
        case list(items), list(listed) if items:
            return len(set(items).intersection(listed)) / len(items)
    return 0.0


def _whole_number(text: str) -> int | None:
    try:
        return int(text)  # Python refuses more than 4,300 digits, which would take quadratic time.
    except ValueError:
        return None
