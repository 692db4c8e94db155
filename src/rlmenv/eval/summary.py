"""From stored results to the figures of an evaluation."""

import dataclasses
import math
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlmenv.eval.folder import latest, read_settings, stored_lines
from rlmenv.eval.records import EpisodeResult, Status
from rlmenv.eval.statistics import Spread, confidence_interval, spread_of
from rlmenv.text import one_line
from rlmenv.types import Usage

_MOST_SIZES = 12
_LISTED_ERRORS = 5


@dataclass(frozen=True, slots=True)
class Component:
    """The mean of one part of the rubric, over the `episodes` in which it gave a value."""

    mean: float
    episodes: int


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures of some episodes.

    `episodes` is `scored + unscored + errors`, and only the first have a reward.
    `mean_reward` weighs each of the `tasks` that have a score equally, and `interval` is its 95% interval over them.
    `tokens`, `cost_usd` and `duration_s` leave errors out; `cost_usd` is `None` if a price is unknown.
    """

    mean_reward: float | None
    interval: tuple[float, float] | None
    tasks: int
    episodes: int
    scored: int
    unscored: int
    errors: int
    components: dict[str, Component]
    stop_reasons: dict[str, int]
    tokens: Spread | None
    cost_usd: Spread | None
    duration_s: Spread | None


@dataclass(frozen=True, kw_only=True)
class EvalSummary(Figures):
    """The figures of all episodes together, then `by_method`, then `by_size` for each method.

    Attributes:
        missing: Episodes not yet run.
        failed_attempts: Tries that the infrastructure failed, whether or not a later one worked.
        error_messages: The most common messages of the `errors`, with their counts.
        usage: All that was consumed, failed attempts included.
    """

    missing: int
    failed_attempts: int
    error_messages: dict[str, int]
    usage: Usage
    by_method: dict[str, Figures]
    by_size: dict[str, dict[int, Figures]]
    folder: Path | None

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        return dataclasses.asdict(self) | {"folder": self.folder and str(self.folder)}


@dataclass
class _Tally:
    """A few numbers for each episode, so that memory stays small however many there are."""

    statuses: Counter[Status] = field(default_factory=Counter)
    stop_reasons: Counter[str] = field(default_factory=Counter)
    columns: defaultdict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    components: defaultdict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))

    def add(self, result: EpisodeResult) -> None:
        self.statuses[result.status] += 1
        self.stop_reasons[result.stop_reason.value] += 1
        if result.status is not Status.ERROR:
            self.columns["tokens"].append(result.usage.total_tokens)
            self.columns["cost"].append(math.nan if result.usage.cost_usd is None else result.usage.cost_usd)
            self.columns["time"].append(result.duration_s)
        if result.reward is not None:
            self.columns["position"].append(result.position)
            self.columns["reward"].append(result.reward)
            for name, value in result.scores.items():
                self.components[name].append(value)

    def figures(self) -> Figures:
        means = self._task_means()
        return Figures(
            mean_reward=math.fsum(means) / len(means) if means else None,
            interval=confidence_interval(means) if means else None,
            tasks=len(means),
            episodes=self.statuses.total(),
            scored=self.statuses[Status.SCORED],
            unscored=self.statuses[Status.UNSCORED],
            errors=self.statuses[Status.ERROR],
            components={name: Component(math.fsum(v) / len(v), len(v)) for name, v in sorted(self.components.items())},
            stop_reasons=dict(sorted(self.stop_reasons.items())),
            tokens=spread_of(self.columns["tokens"]),
            cost_usd=spread_of(self.columns["cost"]),
            duration_s=spread_of(self.columns["time"]),
        )

    def _task_means(self) -> list[float]:
        rewards = defaultdict(list)
        for position, reward in zip(self.columns["position"], self.columns["reward"], strict=True):
            rewards[position].append(reward)
        return [math.fsum(samples) / len(samples) for samples in rewards.values()]


def read_summary(folder: str | os.PathLike[str]) -> EvalSummary:
    """The figures of the results that a folder has so far."""
    path = Path(folder).expanduser()
    settings = read_settings(path)
    spending = _Spending()
    rounded = len(spending.read(stored_lines(path))) > _MOST_SIZES
    whole, messages = _Tally(), Counter[str]()
    methods = {method: _Tally() for method in settings["methods"]}
    sizes: dict[str, dict[int, _Tally]] = {method: defaultdict(_Tally) for method in methods}
    for result in _of_methods(latest(stored_lines(path)), methods):
        size = _round_size(result.context_size) if rounded else result.context_size
        for tally in (whole, methods[result.method], sizes[result.method][size]):
            tally.add(result)
        if result.status is Status.ERROR:
            messages[one_line(result.error or "", 400)] += 1
    figures = whole.figures()
    return EvalSummary(
        **vars(figures),
        missing=max(0, settings["task_count"] * settings["samples"] * len(methods) - figures.episodes),
        failed_attempts=spending.failed_attempts,
        error_messages=dict(messages.most_common(_LISTED_ERRORS)),
        usage=replace(spending.usage, cost_usd=spending.usage.cost_usd and round(spending.usage.cost_usd, 9)),
        by_method={method: tally.figures() for method, tally in methods.items()},
        by_size={name: {size: group[size].figures() for size in sorted(group)} for name, group in sizes.items()},
        folder=path,
    )


def _of_methods(results: Iterable[EpisodeResult], methods: Iterable[str]) -> Iterator[EpisodeResult]:
    return (result for result in results if result.method in methods)


@dataclass
class _Spending:
    usage: Usage = field(default_factory=Usage)
    failed_attempts: int = 0

    def read(self, lines: Iterable[EpisodeResult]) -> set[int]:
        """Add up every line. Returns their context sizes, or enough to show that there are too many."""
        sizes: set[int] = set()
        for result in lines:
            self.usage += result.usage + result.wasted
            self.failed_attempts += result.failed_attempts
            if len(sizes) <= _MOST_SIZES:
                sizes.add(result.context_size)
        return sizes


def _round_size(size: int) -> int:
    """The nearest of 1, 3, 10, 30, 100 and so on."""
    power, half = divmod(round(2 * math.log10(max(1, size))), 2)
    return int(10**power * (3 if half else 1))
