"""This module parses and checks the options of `load_tasks`, given as keywords or after a `?` in its source."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from rlmenv.errors import ConfigError
from rlmenv.options import Checked, Count, CountOrZero, check
from rlmenv.tasks.metrics import METRIC_NAME

Sizes = str | int | Iterable[str | int]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"([0-9][0-9_]{0,19}(?:\.[0-9]{1,9})?) *([kmg]i?)?b?")


@dataclass(frozen=True)
class LoadOptions(Checked):
    """The options of one call of `load_tasks`, which documents them."""

    split: str
    count: Count | None
    sizes: tuple[int, ...]
    seed: CountOrZero
    csv: str | None
    columns: Mapping[str, str]
    metric: str | None
    where: Mapping[str, str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric is not None:
            check("metric", self.metric, METRIC_NAME)

    def with_query(self, query: str) -> "LoadOptions":
        """Return these options, overridden by text such as `size=1MB&count=50`."""
        changes: dict[str, Any] = {"columns": dict(self.columns), "where": dict(self.where)}
        seen = set()
        for setting in filter(None, query.split("&")):
            name, _, value = (unquote(part).strip() for part in setting.partition("="))
            name = "sizes" if name == "size" else name
            group, _, member = name.partition(".")
            if not value or name in seen:
                raise ConfigError(f"Give the setting {name!r} once and with a value, as in size=1KB,1MB&count=50.")
            seen.add(name)
            if member and group in ("columns", "where"):
                changes[group][member] = value
            elif name in ("count", "seed"):
                changes[name] = int(value) if re.fullmatch(r"[0-9]{1,18}", value) else value
            elif name == "sizes":
                changes[name] = parse_sizes(value)
            elif name in ("split", "csv", "metric"):
                changes[name] = value
            else:
                raise ConfigError(
                    f"{name!r} is not a setting of tasks. "
                    "Use split, count, size, seed, csv, metric, columns.FIELD or where.COLUMN."
                )
        return replace(self, **changes)


def parse_sizes(sizes: Sizes | None) -> tuple[int, ...]:
    """Return the different sizes, in bytes, among one size, a list, or text such as `"10KB,1MB"`."""
    if sizes is None:
        return ()
    if isinstance(sizes, str):
        sizes = sizes.split(",")
    return tuple(dict.fromkeys(map(parse_size, sizes if isinstance(sizes, Iterable) else [sizes])))


def parse_size(size: str | int) -> int:
    """Return the number of bytes in `"1MB"`, `"2.5 kb"`, `"64KiB"` or `4096`. KB and MB are powers of 1,000."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    amount = Fraction(match[1].replace("_", "")) * _UNITS[match[2] or ""] if match else Fraction(0)
    if amount < 1 or (amount.denominator != 1 and amount < 1000):  # 1.3GiB is no whole number of bytes.
        raise ConfigError(f"{size!r} is not a size. Write a whole number of bytes, such as 4096, 64KB or 1.5MB.")
    return int(amount)


def format_size(size: int) -> str:
    """Return the shortest exact spelling in B, KB or MB, which `parse_size` reads back."""
    for unit, scale in (("MB", 10**6), ("KB", 10**3)):
        if size % scale == 0:
            return f"{size // scale}{unit}"
    return f"{size}B"
