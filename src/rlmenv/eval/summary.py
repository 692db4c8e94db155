"""An evaluation's summary: its mean rewards, intervals and costs, computed from the stored results."""

import bisect
import dataclasses
import math
import os
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlmenv.eval.results import SCORING_VERSION, EpisodeResult, ResultsFolder, Status
from rlmenv.eval.sizes import group_sizes
from rlmenv.rubrics.repl import FAILURE_REWARD
from rlmenv.tasks.families import TaskParams
from rlmenv.text import one_line
from rlmenv.types import Usage

_MOST_SIZES = 12  # Of the exact sizes that can be keys of `by_size`.
_LISTED_ERRORS = 5
Z = 1.959964  # The normal distribution's 97.5th percentile.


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
    `strict_mean_reward` is the same mean with every unscored episode and error counted as a failure.
    `mean_total_reward` is the same mean of the sums of all the steps' rewards.
    `forfeits` are the scored episodes that counted as failures because the rubric could not score what the policy did.
    `tokens`, `cost_usd` and `duration_s` leave errors out; `cost_usd` is `None` if a price is unknown.
    `size_range` is the smallest and the largest context size among the episodes, if any is known.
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
    strict_mean_reward: float | None = None
    mean_total_reward: float | None = None
    forfeits: int = 0
    size_range: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class SizeGroup:
    """The tasks whose contexts are close in size. The groups are the same for every method.

    Attributes:
        size_range: The smallest and the largest context size in the group.
        tasks: How many tasks it has, whether or not they were scored.
        by_method: The figures of each method that has an episode on one of them.
    """

    size_range: tuple[int, int]
    tasks: int
    by_method: dict[str, Figures]


@dataclass(frozen=True, kw_only=True)
class EvalSummary(Figures):
    """The summary of an evaluation. It has the figures of all episodes, and the same `by_method` and by size.

    Attributes:
        size_groups: The groups of close sizes that the report shows, from the smallest up.
        by_size: Each method's figures by exact size. With more than 12 sizes, the keys are rounded to 1, 3, 10, 30 and
            so on, and each entry's `size_range` says what it holds.
        missing: Episodes not yet run.
        failed_attempts: Tries that the infrastructure failed, whether or not a later one worked.
        error_messages: The most common messages of the `errors`, with their counts.
        usage: All that the model consumed, failed attempts included.
        judge_usage: All that the rubric's judges consumed, which is no part of `usage`.
        failure_reward: What `strict_mean_reward` gives an episode that has no reward: the rubric's reward for no
            answer, or the lowest reward in the evaluation if that is lower, and never more than 0.
        forfeit_messages: The most common causes of the `forfeits`, with their counts.
        outdated: Episodes that an earlier release ran, under scoring rules that have since been corrected.
    """

    missing: int
    failed_attempts: int
    error_messages: dict[str, int]
    usage: Usage
    by_method: dict[str, Figures]
    by_size: dict[str, dict[int, Figures]]
    folder: Path | None
    judge_usage: Usage = field(default_factory=Usage)
    failure_reward: float = FAILURE_REWARD
    forfeit_messages: dict[str, int] = field(default_factory=dict)
    outdated: int = 0
    size_groups: list[SizeGroup] = field(default_factory=list)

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
    forfeits: int = 0
    size_range: tuple[int, int] | None = None

    def add(self, result: EpisodeResult, size: int | None) -> None:
        if size is not None:
            smallest, largest = self.size_range or (size, size)
            self.size_range = min(smallest, size), max(largest, size)
        self.forfeits += result.forfeit is not None
        self.statuses[result.status] += 1
        self.stop_reasons[result.stop_reason.value] += 1
        if result.status is not Status.ERROR:
            self.columns["tokens"].append(result.usage.total_tokens)
            self.columns["cost"].append(math.nan if result.usage.cost_usd is None else result.usage.cost_usd)
            self.columns["time"].append(result.duration_s)
        if result.reward is None:
            self.columns["unrewarded"].append(result.position)
        else:
            self.columns["position"].append(result.position)
            self.columns["reward"].append(result.reward)
            self.columns["total"].append(math.nan if result.total_reward is None else result.total_reward)
            for name, value in result.scores.items():
                self.components[name].append(value)

    def figures(self, failure_reward: float) -> Figures:
        positions, rewards, unrewarded = (self.columns[name] for name in ("position", "reward", "unrewarded"))
        means = _task_means(positions, rewards)
        failures = array("d", [failure_reward]) * len(unrewarded)
        return Figures(
            mean_reward=_mean(means),
            strict_mean_reward=_mean(_task_means(positions + unrewarded, rewards + failures)),
            mean_total_reward=_mean(_task_means(positions, self.columns["total"])),
            forfeits=self.forfeits,
            size_range=self.size_range,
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


@dataclass
class _Totals:
    """What all the lines of a folder add up to, including the errors that a later try replaced."""

    usage: Usage = field(default_factory=Usage)
    judge_usage: Usage = field(default_factory=Usage)
    failed_attempts: int = 0
    task_sizes: dict[int, int] = field(default_factory=dict)  # By position. It lacks a task whose size is unknown.
    are_sizes_nominal: bool = True

    @classmethod
    def of(cls, results: Iterable[EpisodeResult]) -> "_Totals":
        totals = cls()
        for result in results:
            totals.usage += result.usage + result.wasted
            totals.judge_usage += result.judge_usage
            totals.failed_attempts += result.failed_attempts
            if (size := known_size(result)) is not None:
                totals.task_sizes[result.position] = size
            totals.are_sizes_nominal &= TaskParams.from_id(result.task_id) is not None
        return totals


def known_size(result: EpisodeResult) -> int | None:
    """Return the size of an episode's context, or `None` if an error came before it was measured."""
    return None if result.status is Status.ERROR and not result.context_size else result.context_size


def _task_means(positions: Iterable[float], values: Iterable[float]) -> list[float]:
    by_task = defaultdict(list)
    for position, value in zip(positions, values, strict=True):
        by_task[position].append(value)
    return [statistics.fmean(samples) for samples in by_task.values()]


def _mean(values: Sequence[float]) -> float | None:
    return None if not values or math.isnan(mean := statistics.fmean(values)) else mean


def read_summary(folder: str | os.PathLike[str]) -> EvalSummary:
    """Summarise the results that a folder has so far."""
    stored = ResultsFolder(Path(folder).expanduser())
    settings = stored.settings()
    totals = _Totals.of(stored.records())
    ranges = group_sizes(totals.task_sizes.values(), nominal=totals.are_sizes_nominal)
    is_rounded = len(set(totals.task_sizes.values())) > _MOST_SIZES
    whole, messages, forfeits, outdated = _Tally(), Counter[str](), Counter[str](), 0
    methods = {method: _Tally() for method in settings["methods"]}
    sizes: dict[str, dict[int, _Tally]] = {method: defaultdict(_Tally) for method in methods}
    groups: list[dict[str, _Tally]] = [defaultdict(_Tally) for _ in ranges]
    for result in stored.latest():
        if result.method not in methods:
            continue
        key = _round_size(result.context_size) if is_rounded else result.context_size
        tallies = [whole, methods[result.method], sizes[result.method][key]]
        if (size := totals.task_sizes.get(result.position)) is not None:
            tallies.append(groups[_group_of(size, ranges)][result.method])
        for tally in tallies:
            tally.add(result, size)
        if result.status is Status.ERROR:
            messages[one_line(result.error or "", 400)] += 1
        else:
            outdated += result.scoring_version < SCORING_VERSION
        if result.forfeit is not None:
            forfeits[one_line(result.forfeit, 400)] += 1
    failure_reward = _failure_reward(settings, whole.columns["reward"])
    figures = whole.figures(failure_reward)
    tasks_in = Counter(_group_of(size, ranges) for size in totals.task_sizes.values())
    return EvalSummary(
        **vars(figures),
        missing=max(0, settings["task_count"] * settings["samples"] * len(methods) - figures.episodes),
        failed_attempts=totals.failed_attempts,
        error_messages=dict(messages.most_common(_LISTED_ERRORS)),
        usage=_rounded(totals.usage),
        by_method={method: tally.figures(failure_reward) for method, tally in methods.items()},
        by_size={
            name: {size: group[size].figures(failure_reward) for size in sorted(group)} for name, group in sizes.items()
        },
        folder=stored.path,
        judge_usage=_rounded(totals.judge_usage),
        failure_reward=failure_reward,
        forfeit_messages=dict(forfeits.most_common(_LISTED_ERRORS)),
        outdated=outdated,
        size_groups=[
            SizeGroup(
                size_range=ranges[number],
                tasks=tasks_in[number],
                by_method={method: group[method].figures(failure_reward) for method in methods if method in group},
            )
            for number, group in enumerate(groups)
        ],
    )


def _group_of(size: int, ranges: Sequence[tuple[int, int]]) -> int:
    return bisect.bisect_left(ranges, size, key=lambda size_range: size_range[1])


def _failure_reward(settings: Mapping[str, Any], rewards: Iterable[float]) -> float:
    """A value so low that dropping out of the mean can never beat a real failure."""
    return float(min(0.0, settings.get("failure_reward", FAILURE_REWARD), min(rewards, default=0.0)))


def _rounded(usage: Usage) -> Usage:
    return replace(usage, cost_usd=usage.cost_usd and round(usage.cost_usd, 9))


def spread_of(values: Sequence[float]) -> Spread | None:
    """Return the spread of `values`, or `None` if there are none or any is unknown (NaN)."""
    if (mean := _mean(values)) is None:
        return None
    p95 = statistics.quantiles(values, n=20, method="inclusive")[-1] if len(values) > 1 else values[0]
    return Spread(mean, statistics.median(values), p95)


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean of independent rewards: Agresti and Coull's, applied to any bounded values.

    It adds about two imagined values at each end of the range. The usual interval would have no width when, say,
    every one of ten tasks fails. The range is 0 to 1, widened to hold every value.
    """
    low, high = min(0.0, min(values)), max(1.0, max(values))
    centre, squares, count = padded_moments(values, low, high)
    reach = Z * math.sqrt(squares) / count
    return max(low, centre - reach), min(high, centre + reach)


def padded_moments(values: Sequence[float], low: float, high: float) -> tuple[float, float, float]:
    """Return the mean, the sum of squared deviations and the count, with about two values imagined at each end."""
    imagined = Z**2 / 2
    count = len(values) + 2 * imagined
    centre = (math.fsum(values) + imagined * (low + high)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += imagined * ((low - centre) ** 2 + (high - centre) ** 2)
    return centre, squares, count


def _round_size(size: int) -> int:
    """The nearest of 1, 3, 10, 30, 100 and so on."""
    power, half = divmod(round(2 * math.log10(max(1, size))), 2)
    return int(10**power * (3 if half else 1))
