"""This module names the ways to score a task's answer."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field

from rlmenv.rubrics import (
    ExactMatchRubric,
    FuzzyMatchRubric,
    NumericRubric,
    OolongRubric,
    OutcomeRubric,
    SetF1Rubric,
    TokenF1Rubric,
)
from rlmenv.rubrics.answers import fold, read_collection

_COMPARISON = re.compile(r"more common|less common|same frequency")
_BOXED = re.compile(r"\\boxed\{+(?:\\text\{)?([^}]*)\}")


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
        return float(len(given) == 1 and given <= wanted)


class OolongRealRubric(OolongRubric):
    """OOLONG-real's rule: the answer may be in `\\boxed{}`, and a list earns the share of expected items in it."""

    def compare(self, expected: Any, answer: str) -> float:
        if boxed := _BOXED.findall(answer):
            answer = boxed[-1]
        if "," not in str(expected):
            return super().compare(expected, answer)
        wanted = self._items(expected)
        return len(wanted & self._items(answer)) / max(1, len(wanted))

    def _items(self, value: Any) -> set[str]:
        return {fold(item) for item in read_collection(value) or str(value).split(",")} - {""}


METRICS: Mapping[str, Callable[[], OutcomeRubric]] = MappingProxyType(
    {
        "exact": ExactMatchRubric,
        "fuzzy": FuzzyMatchRubric,
        "numeric": NumericRubric,
        "set_f1": SetF1Rubric,
        "token_f1": TokenF1Rubric,
        "oolong": OolongRubric,
        "oolong_user": OolongUserRubric,
        "oolong_comparison": OolongComparisonRubric,
        "oolong_real": OolongRealRubric,
    }
)
"""This mapping gives the class of each metric's outcome rubric, by the metric's name."""

METRIC_NAME: Any = Annotated[Literal[tuple(METRICS)], Field(description=f"one of {', '.join(METRICS)}")]
"""This constraint, for `rlmenv.options.check`, accepts the names in `METRICS`."""
