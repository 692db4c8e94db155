"""An evaluation's summary: its mean rewards, intervals and costs, computed from the stored results."""

import dataclasses
import math
import os
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlmenv.eval.results import EpisodeResult, ResultsFolder, Status
from rlmenv.text import one_line
from rlmenv.types import Usage

_MOST_SIZES = 12
_LISTED_ERRORS = 5
_Z = 1.959964  # The normal distribution's 97.5th percentile.


@dataclass(frozen=True, slots=True)
class Spread:
    """The mean, median and 95th percentile of a quantity over episodes."""

    mean: float
    median: float
    p95: float


@dataclass(frozen=True, slots=True)
class Component:
    """The mean of one part of the rubric, over the `episodes` in which it gave a value."""

    mean: float
    episodes: int


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The mean reward, counts and costs of a group of episodes.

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
    """The summary of an evaluation. It has the figures of all episodes, `by_method`, and `by_size` for each method.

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
        """Return the summary as JSON data."""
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
            mean_reward=statistics.fmean(means) if means else None,
            interval=confidence_interval(means) if means else None,
            tasks=len(means),
            episodes=self.statuses.total(),
            scored=self.statuses[Status.SCORED],
            unscored=self.statuses[Status.UNSCORED],
            errors=self.statuses[Status.ERROR],
            components={name: Component(statistics.fmean(v), len(v)) for name, v in sorted(self.components.items())},
            stop_reasons=dict(sorted(self.stop_reasons.items())),
            tokens=spread_of(self.columns["tokens"]),
            cost_usd=spread_of(self.columns["cost"]),
            duration_s=spread_of(self.columns["time"]),
        )

    def _task_means(self) -> list[float]:
        rewards = defaultdict(list)
        for position, reward in zip(self.columns["position"], self.columns["reward"], strict=True):
            rewards[position].append(reward)
        return [statistics.fmean(samples) for samples in rewards.values()]


def read_summary(folder: str | os.PathLike[str]) -> EvalSummary:
    """Summarise the results that a folder has so far."""
    stored = ResultsFolder(Path(folder).expanduser())
    settings = stored.settings()
    usage, failed_attempts, has_many_sizes = _add_up(stored.records())
    whole, messages = _Tally(), Counter[str]()
    methods = {method: _Tally() for method in settings["methods"]}
    sizes: dict[str, dict[int, _Tally]] = {method: defaultdict(_Tally) for method in methods}
    for result in stored.latest():
        if result.method not in methods:
            continue
        size = _round_size(result.context_size) if has_many_sizes else result.context_size
        for tally in (whole, methods[result.method], sizes[result.method][size]):
            tally.add(result)
        if result.status is Status.ERROR:
            messages[one_line(result.error or "", 400)] += 1
    figures = whole.figures()
    return EvalSummary(
        **vars(figures),
        missing=max(0, settings["task_count"] * settings["samples"] * len(methods) - figures.episodes),
        failed_attempts=failed_attempts,
        error_messages=dict(messages.most_common(_LISTED_ERRORS)),
        usage=replace(usage, cost_usd=usage.cost_usd and round(usage.cost_usd, 9)),
        by_method={method: tally.figures() for method, tally in methods.items()},
        by_size={name: {size: group[size].figures() for size in sorted(group)} for name, group in sizes.items()},
        folder=stored.path,
    )


def spread_of(values: Sequence[float]) -> Spread | None:
    """Return the spread of `values`, or `None` if there are none or any is unknown (NaN)."""
    if not values or math.isnan(mean := statistics.fmean(values)):
        return None
    p95 = statistics.quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else values[0]
    return Spread(mean, statistics.median(values), p95)


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean of independent rewards: Agresti and Coull's, applied to any bounded values.

    It adds about two imagined values at each end of the range. The usual interval would have no width when, say,
    every one of ten tasks fails. The range is 0 to 1, widened to hold every value.
    """
    low, high = min(0.0, min(values)), max(1.0, max(values))
    imagined = _Z**2 / 2
    count = len(values) + 2 * imagined
    centre = (math.fsum(values) + imagined * (low + high)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += imagined * ((low - centre) ** 2 + (high - centre) ** 2)
    reach = _Z * math.sqrt(squares) / count
    return max(low, centre - reach), min(high, centre + reach)


def _add_up(results: Iterable[EpisodeResult]) -> tuple[Usage, int, bool]:
    """The usage and failed attempts of all results, and whether they have too many context sizes to list each."""
    usage, failed_attempts, sizes = Usage(), 0, set[int]()
    for result in results:
        usage += result.usage + result.wasted
        failed_attempts += result.failed_attempts
        if len(sizes) <= _MOST_SIZES:
            sizes.add(result.context_size)
    return usage, failed_attempts, len(sizes) > _MOST_SIZES


def _round_size(size: int) -> int:
    """The nearest of 1, 3, 10, 30, 100 and so on."""
    power, half = divmod(round(2 * math.log10(max(1, size))), 2)
    return int(10**power * (3 if half else 1))
