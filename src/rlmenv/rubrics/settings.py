"""Checks for a rubric's settings. Each returns the value to keep, or raises `ValueError` with what is required."""

from collections.abc import Callable
from typing import Any, TypeAlias

from rlmenv.rubrics.score import to_finite

Check: TypeAlias = Callable[[Any], Any]


def finite(value: object) -> float:
    if (number := to_finite(value)) is None:
        raise ValueError("must be a finite number")
    return number


def positive(value: object) -> float:
    if (number := to_finite(value)) is None or number <= 0:
        raise ValueError("must be a finite number above 0")
    return number


def non_negative(value: object) -> float:
    if (number := to_finite(value)) is None or number < 0:
        raise ValueError("must be a finite number of at least 0")
    return number


def fraction(value: object) -> float:
    if (number := to_finite(value)) is None or not 0 <= number <= 1:
        raise ValueError("must be in [0, 1]")
    return number


def flag(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("must be True or False")
    return bool(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value
