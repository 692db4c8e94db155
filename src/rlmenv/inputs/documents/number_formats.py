"""This module writes the numbers of workbooks and charts, whose formats make them dates, codes or amounts."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

_LITERAL = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].')  # The parts of a number format that stand for no digit.
_UNIT = re.compile(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*]|[_*].|([$£¥₠-₿])')
_CODE = re.compile(r"[0 ()/-]+|0[0# ()-]+")  # Such as 00000, 000-00-0000, or 0# ## ## for a telephone number.
_MOST_DAYS = 1000  # A larger number with the format of a time of day is a date, and a smaller one is a sum of hours.


def number_writer(number_format: str, is_1904: bool) -> Callable[[float], str]:
    """Return a function that writes a number with the meaning of its format, but without the format's rounding."""
    first = number_format.partition(";")[0]
    digits = _LITERAL.sub("", first).replace("General", "0")
    if is_date_format(first):
        epoch = MAC_EPOCH if is_1904 else WINDOWS_EPOCH
        is_duration, is_clock = is_timedelta_format(first), ":" in digits and not re.search("(?i)[dy]", digits)
        return lambda number: _date(number, epoch, is_duration or (is_clock and 1 <= number < _MOST_DAYS))
    if "%" in digits:
        return lambda number: f"{number * 100:.15g}%"
    if _CODE.fullmatch(digits) and len(re.findall("[0#]", digits)) > 1:
        return lambda number: _code(int(number), first) if number >= 0 and number % 1 == 0 else _plain(number)
    unit, *others = (_unit(each) for each in number_format.split(";")[:2])  # The second is for negative numbers.
    if unit and others in ([], [unit]) and re.search(r"[0#][^0#,]*$", digits):  # A last comma means thousands.
        return lambda number: f"{_plain(number)} {unit}"
    return _plain


def _unit(number_format: str) -> str:
    return "".join("".join(parts) for parts in _UNIT.findall(number_format)).strip(" \xa0()+-")


def _plain(number: float) -> str:
    return str(number) if isinstance(number, int) else f"{number:.15g}"  # Excel keeps 15 digits.


def _code(number: int, pattern: str) -> str:
    parts = ["0" if part == "#" else part for part in re.findall(f"{_LITERAL.pattern}|.", pattern)]
    digits = str(number).zfill(parts.count("0"))
    extra = len(digits) - parts.count("0")
    places = iter([digits[: extra + 1], *digits[extra + 1 :]])
    return "".join(next(places) if part == "0" else part.strip('"\\') for part in parts if part[0] not in "[_*")


def _date(number: float, epoch: datetime, is_duration: bool) -> str:
    with suppress(OverflowError, ValueError):
        value = from_excel(number, epoch, timedelta=is_duration)
        if isinstance(value, timedelta):
            hours, rest = divmod(abs(value), timedelta(hours=1))
            return f"{'-' * (number < 0)}{hours}{str(rest).removeprefix('0')}"
        return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
    return _plain(number)
