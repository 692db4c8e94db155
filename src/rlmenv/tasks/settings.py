"""The options of `load_tasks`, given as keywords or after a `?` in its source."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from rlmenv.checks import require_count
from rlmenv.errors import ConfigError
from rlmenv.tasks.metrics import require_metric
from rlmenv.tasks.sizes import parse_size

Sizes = str | int | Iterable[str | int]


@dataclass(frozen=True)
class Settings:
    split: str
    count: int | None
    sizes: tuple[int, ...]
    seed: int
    csv: str | None
    columns: Mapping[str, str]
    metric: str | None
    where: Mapping[str, str]

    def __post_init__(self) -> None:
        require_count("count", self.count, optional=True)
        require_count("seed", self.seed, minimum=0)
        if self.metric is not None:
            require_metric(self.metric)

    def with_query(self, query: str) -> "Settings":
        """These settings, overridden by text such as `size=1MB&count=50`."""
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
    if sizes is None:
        return ()
    if isinstance(sizes, str):
        sizes = sizes.split(",")
    return tuple(dict.fromkeys(map(parse_size, sizes if isinstance(sizes, Iterable) else [sizes])))
