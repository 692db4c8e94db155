import math
from decimal import Decimal
from fractions import Fraction

import numpy
import pytest

from rlmenv import ConfigError, Gate, LLMJudge, NumericRubric
from tests.rubrics.parts import Fixed, Length, Scripted


def owner_of(setting):
    rubrics = [Gate(Fixed()), Length(), NumericRubric(), LLMJudge("{action}", Scripted("1"))]
    return next(rubric for rubric in rubrics if setting in rubric.state_dict())


@pytest.mark.parametrize(
    ("setting", "given", "kept"),
    [
        *[("threshold", given, 1.0) for given in (1, True, Decimal(1), Fraction(1), numpy.float32(1))],
        ("gamma", 0, 0.0),
        ("gamma", 1, 1.0),
        ("tolerance", 0, 0.0),
        ("scale", 10, 10.0),
        ("normalize", 0, False),
        ("normalize", numpy.bool_(True), True),
        ("score_pattern", "", None),
        ("on_error", "default", "default"),
    ],
)
def test_a_setting_is_kept_as_a_plain_value(setting, given, kept):
    rubric = owner_of(setting)
    setattr(rubric, setting, given)
    saved = rubric.state_dict()[setting]
    assert (type(saved), saved) == (type(kept), kept)


@pytest.mark.parametrize(
    ("setting", "given", "requirement"),
    [
        *[("threshold", given, "a finite number") for given in ("1", None, math.nan, math.inf, 10**400, [1])],
        ("tolerance", -1, "a finite number of at least 0"),
        ("scale", 0, "a finite number above 0"),
        *[("normalize", given, "True or False") for given in ("true", "1", 2, 0.5, None)],
        *[("prompt_template", given, "a string") for given in (b"{action}", None)],
        *[("score_pattern", given, "a regular expression") for given in ("(", 1)],
        *[("on_error", given, '"raise" or "default"') for given in ("skip", None, ["raise"])],
    ],
)
def test_a_bad_setting_is_refused_by_name(setting, given, requirement):
    rubric = owner_of(setting)
    before = rubric.state_dict()
    with pytest.raises(ConfigError, match=f"{type(rubric).__name__}: {setting} must be {requirement}"):
        setattr(rubric, setting, given)
    assert rubric.state_dict() == before
