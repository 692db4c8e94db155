"""This module names the ways to score a task's answer."""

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
    REPLRubric,
    SetF1Rubric,
    TokenF1Rubric,
)
from rlmenv.rubrics.accepted import AllOfRubric, AnyOfRubric, FinalNumberRubric
from rlmenv.rubrics.choice import ChoiceRubric
from rlmenv.rubrics.equal_math import MathRubric
from rlmenv.rubrics.oolong import OolongComparisonRubric, OolongRealRubric, OolongUserRubric
from rlmenv.rubrics.oolong_official import OolongOfficialRubric

METRICS: Mapping[str, Callable[[], OutcomeRubric]] = MappingProxyType(
    {
        "exact": ExactMatchRubric,
        "fuzzy": FuzzyMatchRubric,
        "numeric": NumericRubric,
        "set_f1": SetF1Rubric,
        "token_f1": TokenF1Rubric,
        "math": MathRubric,
        "any_of": AnyOfRubric,
        "all_of": AllOfRubric,
        "choice": ChoiceRubric,
        "final_number": FinalNumberRubric,
        "oolong": OolongRubric,
        "oolong_user": OolongUserRubric,
        "oolong_comparison": OolongComparisonRubric,
        "oolong_real": OolongRealRubric,
        "oolong_official": OolongOfficialRubric,
    }
)
"""This mapping gives the class of each metric's outcome rubric, by the metric's name."""

METRIC_NAME: Any = Annotated[Literal[tuple(METRICS)], Field(description=f"one of {', '.join(METRICS)}")]
"""This constraint, for `rlmenv.options.check`, accepts the names in `METRICS`."""


def rubric_of_metric(name: str) -> REPLRubric:
    """Make the rubric that scores an episode by one of `METRICS`."""
    return REPLRubric(outcome=METRICS[name]())
