"""Score an answer against a list of which one member or all are wanted, or against a worked solution's result.

Benchmarks' own scorers look for the expected text anywhere in the answer, which pays a policy that lists every
candidate. These rubrics read what the answer commits to, and compare that.
"""

import re
from typing import Any

from rlmenv.rubrics.answers import SEPARATORS, fold, members_of, read_collection, split_items, unwrap_list
from rlmenv.rubrics.numerals import read_number
from rlmenv.rubrics.outcomes import DECORATION, PLAIN_NUMBER, ExactMatchRubric, NumericRubric, OutcomeRubric

_LEAD_IN = re.compile(r"(?:final )?answer\**:|(?:the|they) (?:[^.!?]{1,200}? )??(?:is|are)\b:?")
_BOXED = re.compile(r"\$?\\boxed\{(?:\\text\{(.*)\}|(.*))\}\$?\.?")
_ARTICLE = re.compile(r"(?:an?|the) (?=\w)")
_NUMBERING = re.compile(r"(?<!\S)\d{1,2}[.)] ")
_FILLER = {"and", "var", "-", "•", "*"}  # RULER writes a variable as "VAR ABCDE".
_FINAL_MARKS = (r"#### ?(?=[-$\d])", r"\\boxed(?=\{)", r"(?i)\banswer(?: is\b:?|\**:)")


class AnyOfRubric(OutcomeRubric):
    """This rubric gives 1.0 if the answer is one of a list of accepted answers, or a list of nothing else.

    It ignores case, quotes, a leading article, a last full stop, a number's form and a lead-in such as "The answer is".
    """

    def compare(self, expected: Any, answer: str) -> float:
        if _is_too_long(expected, answer):
            return 0.0
        accepted = set(map(_key, members_of(expected)))
        stated = _without_lead_in(answer)
        if _key(answer) in accepted or _key(stated) in accepted:
            return 1.0
        listed = read_collection(unwrap_list(stated))
        return 1.0 if listed and set(map(_key, listed)) <= accepted else ExactMatchRubric().compare(expected, answer)


class AllOfRubric(OutcomeRubric):
    """This rubric gives the share of the expected items that the answer lists, in any order.

    An answer with more items than are expected gets 0.0, so that extra guesses gain nothing.
    """

    def compare(self, expected: Any, answer: str) -> float:
        if _is_too_long(expected, answer):
            return 0.0
        members = members_of(expected)
        wanted = set(map(_key, members))
        if ExactMatchRubric().compare(expected, answer):
            return 1.0
        readings = (self._items(text, members) for text in (answer, _without_lead_in(answer)))
        return max(share_of(wanted, set(map(_key, items)) - (_FILLER - wanted)) for items in readings)

    def _items(self, text: str, members: list[Any]) -> list[Any]:
        """A space or a comma separates items unless an expected item holds one."""
        if (listed := read_collection(unwrap_list(text))) is not None:
            return listed
        inner = "".join(map(fold, members))
        text = _NUMBERING.sub("\n", text)
        if " and " not in inner:
            text = text.replace(" and ", "\n")
        return split_items(text, "".join(mark for mark in SEPARATORS + " " if mark not in inner))


class FinalNumberRubric(NumericRubric):
    """This is `NumericRubric` for what follows `####`, `\\boxed` or "the answer is", so working may come first."""

    def compare(self, expected: Any, answer: str) -> float:
        return super().compare(_final_part(str(expected)), _final_part(answer))


def share_of(wanted: set[Any], given: set[Any]) -> float:
    """Return the share of `wanted` that is in `given`, or 0.0 if more are given than wanted."""
    return len(wanted & given) / len(wanted) if 0 < len(given) <= len(wanted) else 0.0


def _final_part(text: str) -> str:
    """All that follows the first mark, so that a second guess after it is seen."""
    marks = (re.search(pattern, text) for pattern in _FINAL_MARKS)
    return next((text[mark.end() :] for mark in marks if mark), text)


def _is_too_long(expected: Any, answer: str) -> bool:
    """No right answer is this long, and reading each of a hundred thousand items as a number would take seconds."""
    return len(answer.strip()) > 2000 + 20 * len(str(expected))


def _without_lead_in(answer: str) -> str:
    text = answer.strip().lstrip(DECORATION).lower()
    for _ in range(2):  # As in "Answer: The codes are".
        if lead_in := _LEAD_IN.match(text):
            text = text[lead_in.end() :].lstrip(DECORATION + "\r\n")
    boxed = _BOXED.fullmatch(text)
    return boxed[boxed.lastindex or 0] if boxed else text


def _key(value: object) -> object:
    text = fold(value).strip(DECORATION).rstrip(".。").strip(DECORATION) or fold(value)
    if PLAIN_NUMBER.fullmatch(text) and (number := read_number(text)) is not None:
        return number
    return text[article.end() :] if (article := _ARTICLE.match(text)) else text
