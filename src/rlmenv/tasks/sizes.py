"""Sizes as people write them."""

import re
from fractions import Fraction

from rlmenv.errors import ConfigError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"([0-9][0-9_]{0,19}(?:\.[0-9]{1,9})?) *([kmg]i?)?b?")


def parse_size(size: str | int) -> int:
    """The bytes in `"1MB"`, `"2.5 kb"`, `"64KiB"` or `4096`. KB and MB are powers of 1,000."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    amount = Fraction(match[1].replace("_", "")) * _UNITS[match[2] or ""] if match else Fraction(0)
    if amount < 1 or amount.denominator != 1:
        raise ConfigError(f"{size!r} is not a size. Write a whole number of bytes, such as 4096, 64KB or 1.5MB.")
    return int(amount)


def format_size(size: int) -> str:
    """The shortest exact spelling in B, KB or MB, which `parse_size` reads back."""
    for unit, scale in (("MB", 10**6), ("KB", 10**3)):
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"
