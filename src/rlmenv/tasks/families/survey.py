"""Contexts made of labelled texts, whose labels are left out: `Date: 2024-03-05 || User: 48213 || Text: ...`"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rlmenv.errors import ConfigError, InputError
from rlmenv.tasks.digests import digest
from rlmenv.tasks.families.draws import Draws
from rlmenv.tasks.families.recipe import Recipe
from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.sizes import format_size

INTRODUCTION = (
    "Each line of the context has a date, a user and a text. Each text belongs to exactly one of these labels, "
    "which the line does not show: {labels}. Every line counts, even if its text is repeated."
)
YEAR = 2024

_USERS = {"train": range(10_000, 55_000), "test": range(55_000, 100_000)}
_MOST_LABELS = 6
_MOST_USERS = 24
_FEWEST_LINES = 6
_FRAME_BYTES = len("Date: 2024-03-05 || User: 48213 || Text: \n")
_DATES = [[f"{YEAR}-{month:02}-{day:02}" for day in range(1, 29)] for month in range(1, 13)]


@dataclass(frozen=True)
class _Pool:
    texts: list[str]
    line_bytes: int  # The mean, with the date and the user.


@dataclass(frozen=True)
class Survey:
    """How many lines each user has of each label. Every answer follows from this table, without the texts."""

    recipe: Recipe
    labels: list[str]
    counts: dict[int, dict[str, int]]
    month: int  # From 0.
    in_month: dict[str, int]

    @classmethod
    def draw(cls, recipe: Recipe, draws: Draws) -> "Survey":
        pools = _pools_of(recipe)
        room = recipe.size // max(pool.line_bytes for pool in pools.values())
        labels = sorted(draws.sample(list(pools), min(len(pools), _MOST_LABELS, max(2, room // 4))))
        users = sorted(draws.sample(_USERS[recipe.side], min(_MOST_USERS, max(4, room // 6))))
        popularity = dict(zip(labels, draws.choices(range(2, 10), len(labels)), strict=True))
        cells = list(itertools.product(users, labels))
        tastes = draws.choices(range(1, 12), len(cells))
        weights = {cell: popularity[cell[1]] * taste**2 for cell, taste in zip(cells, tastes, strict=True)}
        weighted_bytes = sum(weight * pools[label].line_bytes for (_, label), weight in weights.items())

        counts: dict[int, dict[str, int]] = {user: {} for user in users}
        remainder = 0  # Carried on, so that rounding loses no lines.
        for (user, label), weight in weights.items():
            counts[user][label], remainder = divmod(weight * recipe.size + remainder, weighted_bytes)
        totals = {label: sum(row[label] for row in counts.values()) for label in labels}
        in_month = {label: draws.between(total // 24, min(total, total // 6 + 2)) for label, total in totals.items()}
        return cls(recipe, labels, counts, draws.below(len(_DATES)), in_month)

    @property
    def label_list(self) -> str:
        return ", ".join(f'"{label}"' for label in self.labels)

    def total(self, label: str) -> int:
        return sum(row[label] for row in self.counts.values())

    def write(self) -> str:
        draws, pools = self.recipe.draws("context"), _pools_of(self.recipe)
        other_dates = [date for month, dates in enumerate(_DATES) if month != self.month for date in dates]
        lines: list[str] = []
        for label in self.labels:
            users = [user for user, row in self.counts.items() for _ in range(row[label])]
            draws.shuffle(users)
            dates = draws.choices(_DATES[self.month], self.in_month[label])
            dates += draws.choices(other_dates, len(users) - len(dates))
            texts = _deal(draws, pools[label].texts, len(users))
            lines += [f"Date: {d} || User: {u} || Text: {t}\n" for d, u, t in zip(dates, users, texts, strict=True)]
        draws.shuffle(lines)
        return "".join(lines)


def surveys(recipe: Recipe) -> Iterator[Survey]:
    """Tables without end, for a family to take the first that gives its questions one clear answer."""
    draws = recipe.draws("plan")
    while True:
        yield Survey.draw(recipe, draws)


def require_room(recipe: Recipe) -> None:
    needed = _FEWEST_LINES * max(pool.line_bytes for pool in _pools_of(recipe).values())
    if recipe.size < needed:
        raise ConfigError(
            f"A context of {format_size(recipe.size)} holds too few of these texts. "
            f"Use a size of at least {format_size(-(-needed // 1000) * 1000)}."
        )


def _deal(draws: Draws, texts: list[str], count: int) -> list[str]:
    """No text comes twice until all have come once."""
    rounds, rest = divmod(count, len(texts))
    return texts * rounds + draws.sample(texts, rest)


def _pools_of(recipe: Recipe) -> dict[str, _Pool]:
    assert recipe.labelled is not None
    return _pools(recipe.labelled, recipe.side)


@functools.lru_cache(maxsize=4)
def _pools(labelled: LabelledFile, side: str) -> dict[str, _Pool]:
    """One side's half of each label's texts. The order of the file's rows plays no part."""
    pools = {}
    for label, texts in labelled.read().items():
        if len(texts) >= 2:
            half = sorted(texts, key=digest)[side == "test" :: 2]
            pools[label] = _Pool(half, _FRAME_BYTES + sum(len(text.encode()) for text in half) // len(half))
    if len(pools) < 2:
        raise InputError(
            f"{labelled.name} needs at least two labels that have two or more different texts each. "
            "Add rows, or check which column holds the labels."
        )
    return pools
