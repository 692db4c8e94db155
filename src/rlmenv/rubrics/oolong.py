"""Score answers to the OOLONG benchmark."""

import re
from typing import Any

from rlmenv.rubrics.answers import fold, read_collection, read_number
from rlmenv.rubrics.outcomes import DECORATION, PLAIN_NUMBER, OutcomeRubric

_OOLONG_LABEL = re.compile(r"\b(?:answer|label|user|date)\**:", re.IGNORECASE)
_OOLONG_DATE = re.compile(r"datetime\.date\((\d+), (\d+), (\d+)\)")
_OOLONG_DECAY = 0.75
_OOLONG_LARGEST_ERROR = 10_000  # The score has long been 0.0 here, and a larger power could overflow.


class OolongRubric(OutcomeRubric):
    """This rubric follows OOLONG: 1.0 for a match, and `0.75 ** abs(error)` for a whole number.

    It reads the benchmark's own forms: an answer after `Answer:` or `Label:`, and a list of equally right answers.
    """

    def compare(self, expected: Any, answer: str) -> float:
        if isinstance(expected, str):
            expected = _OOLONG_DATE.sub(lambda date: f"'{date[1]}-{date[2]:0>2}-{date[3]:0>2}'", expected)
        return max(self._score(choice, answer) for choice in read_collection(expected) or [expected])

    def _score(self, expected: Any, answer: str) -> float:
        wanted, given = self._bare(expected), self._bare(answer)
        if wanted == given:
            return 1.0
        target = read_number(wanted) if PLAIN_NUMBER.fullmatch(wanted) else None
        number = read_number(given)
        if target is None or number is None:
            return 0.0
        if target.denominator != 1 or number.denominator != 1:
            return float(number == target)
        return _OOLONG_DECAY ** min(int(abs(number - target)), _OOLONG_LARGEST_ERROR)

    def _bare(self, value: Any) -> str:
        *before, text = _OOLONG_LABEL.split(str(value))
        if before:  # An explanation may follow on later lines.
            text = text.strip(DECORATION + "\r\n").partition("\n")[0]
        text = fold(text)
        return text.strip(DECORATION + "[]").removesuffix(".").strip(DECORATION + "[]") or fold(value)
