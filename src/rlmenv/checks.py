"""Checks for numeric options, so that a bad value fails where it is given and names its option."""

import math
import sys

from rlmenv.errors import ConfigError


def require_count(name: str, value: object, *, minimum: int = 1, optional: bool = False) -> None:
    """Require a whole number of at least `minimum`, or `None` where the option is `optional`."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_amount(name: str, value: object, *, allow_zero: bool = False, optional: bool = False) -> None:
    """Require a finite number above zero, or `None` where the option is `optional`."""
    if value is None and optional:
        return
    number = value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan
    if not (0 < number <= sys.float_info.max or (allow_zero and number == 0)):
        bound = "of at least 0" if allow_zero else "above 0"
        raise ConfigError(f"{name} must be a finite number {bound}, not {value!r}.")
