"""`compare`, which pairs two evaluations task by task and says whether one beats the other."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any, Literal, TypeAlias

from rlmenv.errors import ConfigError, InputError
from rlmenv.eval.results import ResultsFolder, name_parts
from rlmenv.eval.summary import Z, padded_moments, read_summary
from rlmenv.rubrics.fingerprint import changed_parts
from rlmenv.text import counted

Folder: TypeAlias = str | os.PathLike[str]

_LEVEL = 0.05
_FEWEST_TASKS = 6  # Below this, a fair coin favours the same side on every task more than 5% of the time.
_DECIMALS = 12  # Past these, a difference is the rounding of a mean.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How evaluation B differs from evaluation A on the tasks that both ran.

    Attributes:
        difference: `mean_b` less `mean_a`.
        interval: The 95% interval of `difference`. It leaves out 0 if, and only if, `p_value` is under 0.05.
        p_value: The two-sided chance of so large a difference, if neither is better.
        winner: "A" or "B" if one beats the other, or else `None`.
        verdict: The outcome, as a sentence.
        tasks: The tasks that were paired.
        mean_a: A's mean over those tasks, with each unscored episode and error counted as `failure_reward`.
        mean_b: The same for B.
        failure_reward: The lower of the two summaries' values for a failure.
        by_method: A comparison for each method, if several were compared.
        warnings: What was left out, and what makes the two less comparable.
    """

    difference: float
    interval: tuple[float, float]
    p_value: float
    winner: Literal["A", "B"] | None
    verdict: str
    tasks: int
    mean_a: float
    mean_b: float
    failure_reward: float
    by_method: dict[str, "Comparison"] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON data."""
        return dataclasses.asdict(self)


@dataclass(slots=True)
class _Played:
    """One task in one evaluation, with the rewards of its samples under each method."""

    digest: str | None
    expected_answer: str | None
    metric: str | None = None
    rewards: dict[str, list[float | None]] = field(default_factory=dict)

    def is_same_task(self, other: "_Played") -> bool:
        if self.digest is None or other.digest is None:
            return self.expected_answer == other.expected_answer
        return self.digest == other.digest


_Samples: TypeAlias = Sequence[float | None]
_Pair: TypeAlias = list[tuple[_Samples, _Samples]]  # One task's rewards in A and in B, under each method that both ran.


class _Side:
    """One of the two evaluations."""

    def __init__(self, label: str, folder: Folder) -> None:
        stored = ResultsFolder(Path(folder).expanduser())
        self.label = label
        self.settings = stored.settings()
        self.rubric = stored.rubric_fingerprint()
        self.summary = read_summary(folder)
        self.methods = list(self.summary.by_method)
        self.tasks: dict[str, _Played] = {}
        for result in stored.latest():
            played = self.tasks.setdefault(result.task_id, _Played(result.task_digest, result.expected_answer))
            played.metric = played.metric or result.metric
            played.rewards.setdefault(result.method, []).append(result.reward)
        if not self.summary.scored and not self.summary.unscored:
            raise InputError(f"{stored.path} has no results to compare. Run or resume its evaluation first.")

    def ids(self, methods: Iterable[str]) -> set[str]:
        """The tasks that have a result under any of `methods`."""
        wanted = set(methods)
        return {task_id for task_id, played in self.tasks.items() if not wanted.isdisjoint(played.rewards)}


def compare(a: Folder, b: Folder, *, method_a: str | None = None, method_b: str | None = None) -> Comparison:
    """Say whether one evaluation beats another, from the difference in mean reward on each task that both ran.

    An unscored episode or an error counts as a failure, so that a policy gains nothing by dropping out.

    Args:
        a: An evaluation's folder.
        b: Another, or the same one if two of its methods are to be compared.
        method_a: The method of `a` to compare. By default, each method that both have is compared with itself.
        method_b: The same for `b`.

    Raises:
        InputError: A folder is not an evaluation's, or the two have no task in common.
        ConfigError: A method is unknown, or has to be chosen.
    """
    first, second = _Side("A", a), _Side("B", b)
    methods = _choose_methods(first, second, method_a, method_b)
    ids_a, ids_b = first.ids(each for each, _ in methods), second.ids(each for _, each in methods)
    shared, warnings = _shared_tasks(first, second, ids_a, ids_b)
    if not any(pairs := [_pair(played, methods) for played in shared]):
        raise InputError(f"{a} and {b} have no task in common. {' '.join(warnings)} Evaluate both on the same tasks.")
    mismatch = _rubric_mismatch(first, second, shared)
    failure_reward = min(first.summary.failure_reward, second.summary.failure_reward)
    by_method = {}
    for method in methods if len(methods) > 1 else ():
        if any(own := [_pair(played, [method]) for played in shared]):
            by_method[method[0]] = _compare_pairs(own, failure_reward, mismatch)
    warnings += _warnings(first, second, pairs, failure_reward)
    return replace(_compare_pairs(pairs, failure_reward, mismatch), by_method=by_method, warnings=warnings)


def paired_test(differences: Sequence[float], span: float = 1.0) -> tuple[tuple[float, float], float]:
    """Return the 95% interval and the p-value of the mean of independent differences, which lie within `±span`.

    As the summary's interval does, it adds about two imagined values on each side, here as large as the differences
    that are not zero. A t-test would be certain after two tasks that agree, and undefined if all of them tie.
    """
    squares_of_changes = [difference**2 for difference in differences if difference]
    size = math.sqrt(fmean(squares_of_changes)) if squares_of_changes else span
    centre, squares, count = padded_moments(differences, -size, size)
    error = math.sqrt(squares / count / (count - 1))
    low, high = sorted((centre, fmean(differences)))  # The imagined values pull the centre toward 0.
    return (max(-span, low - Z * error), min(span, high + Z * error)), 2 * NormalDist().cdf(-abs(centre) / error)


# Pairing


def _choose_methods(a: _Side, b: _Side, method_a: str | None, method_b: str | None) -> list[tuple[str, str]]:
    for side, method in ((a, method_a), (b, method_b)):
        if method is not None and method not in side.methods:
            raise ConfigError(f"{side.label} has no method {method!r}. It has: {', '.join(side.methods)}.")
    of_a, of_b = ([method_a] if method_a else a.methods), ([method_b] if method_b else b.methods)
    if len(of_a) == len(of_b) == 1:
        return [(of_a[0], of_b[0])]
    if common := [(method, method) for method in of_a if method in of_b]:
        return common
    raise ConfigError(
        f"A has {', '.join(of_a)} and B has {', '.join(of_b)}. "
        "Choose a method of each with --method-a and --method-b, or with `method_a` and `method_b` in Python."
    )


def _shared_tasks(
    a: _Side, b: _Side, ids_a: set[str], ids_b: set[str]
) -> tuple[list[tuple[_Played, _Played]], list[str]]:
    """The tasks that have one id and one content in both, and what to say of the others."""
    same_id = [(a.tasks[task_id], b.tasks[task_id]) for task_id in sorted(ids_a & ids_b)]
    shared, warnings = same_id, []
    if a.settings["task_fingerprint"] != b.settings["task_fingerprint"]:
        shared = [(x, y) for x, y in same_id if x.is_same_task(y)]
        if any(x.digest is None or y.digest is None for x, y in shared):
            if len(shared) < len(same_id):
                shared = []  # The ids name other tasks, and those whose answers agree may do so by chance.
            else:
                warnings.append("The task sets differ, and an earlier release kept only ids and answers to pair by.")
    if others := len(same_id) - len(shared):
        warnings.append(f"Left out: {counted(others, 'id')} that A and B give to different tasks.")
    for side, alone in ((a, ids_a - ids_b), (b, ids_b - ids_a)):
        if alone:
            warnings.append(f"Left out: {counted(len(alone), 'task')} that only {side.label} ran.")
    return shared, warnings


def _pair(played: tuple[_Played, _Played], methods: Iterable[tuple[str, str]]) -> _Pair:
    a, b = played[0].rewards, played[1].rewards
    return [(a[of_a], b[of_b]) for of_a, of_b in methods if of_a in a and of_b in b]


def _rubric_mismatch(a: _Side, b: _Side, shared: Iterable[tuple[_Played, _Played]]) -> str | None:
    """How the two evaluations' rubrics differ, if they do."""
    if a.rubric and b.rubric:
        tasks, metadata = (
            {side.settings.get(name) for side in (a, b)} for name in ("task_fingerprint", "task_metadata")
        )
        if len(tasks) == 1 and len(metadata) > 1:
            return "the tasks' metadata, which a rubric may read"
        return name_parts(changed_parts(a.rubric, b.rubric)) or None
    if a.settings["rubric"] != b.settings["rubric"]:
        return " and ".join(side.settings["rubric"] or "each task's own" for side in (a, b))
    return next(
        (f"{x.metric} and {y.metric}" for x, y in shared if x.metric and y.metric and x.metric != y.metric), None
    )


def _warnings(a: _Side, b: _Side, pairs: Sequence[_Pair], failure_reward: float) -> list[str]:
    lines = []
    for index, side in enumerate((a, b)):
        if unscored := sum(reward is None for pair in pairs for samples in pair for reward in samples[index]):
            episodes = counted(unscored, "episode")
            lines.append(f"Counted as failures, at {failure_reward:g}: {episodes} of {side.label} with no reward.")
        if side.summary.missing:
            episodes = counted(side.summary.missing, "episode")
            lines.append(f"{side.label} has yet to run {episodes}, which may be its harder ones. Resume it.")
        if side.summary.outdated:
            lines.append(f"An earlier release scored {side.label}, under rules that have since been corrected.")
    return lines


# The verdict


def _compare_pairs(pairs: Sequence[_Pair], failure_reward: float, rubric_mismatch: str | None) -> Comparison:
    means = _task_means(pairs, failure_reward)
    interval, p_value = _test(means)
    difference = fmean(_differences(means))
    ahead: Literal["A", "B"]
    ahead, behind = ("B", "A") if difference > 0 else ("A", "B")
    winner = None
    if rubric_mismatch is not None:
        verdict = f"Neither can be said to beat the other, because their rubrics differ ({rubric_mismatch})."
    elif not any(_differences(means)):
        verdict = "Neither beats the other: they have the same reward on every task."
    elif len(means) < _FEWEST_TASKS:
        verdict = f"Neither can be said to beat the other: that takes at least {_FEWEST_TASKS} tasks."
    elif p_value >= _LEVEL:
        verdict = "Neither beats the other: the difference could be chance."
    elif not _holds_when_scored(pairs, difference):
        verdict = (
            f"Neither can be said to beat the other: {ahead} is ahead only because {behind}'s episodes with no reward "
            "count as failures."
        )
    else:
        winner, verdict = ahead, f"{ahead} beats {behind}."
    return Comparison(
        difference=difference,
        interval=interval,
        p_value=p_value,
        winner=winner,
        verdict=verdict,
        tasks=len(means),
        mean_a=fmean(a for a, _ in means),
        mean_b=fmean(b for _, b in means),
        failure_reward=failure_reward,
    )


def _holds_when_scored(pairs: Sequence[_Pair], difference: float) -> bool:
    """Whether the lead is there on the scored episodes alone. An outage is no policy's loss."""
    means = _task_means(pairs, None)
    return bool(means) and _test(means)[1] < _LEVEL and fmean(_differences(means)) * difference > 0


def _task_means(pairs: Iterable[_Pair], failure_reward: float | None) -> list[tuple[float, float]]:
    """Each task's mean in A and in B. With no `failure_reward`, the episodes that have no reward are left out."""

    def counted_rewards(samples: _Samples) -> list[float]:
        filled = (failure_reward if reward is None else reward for reward in samples)
        return [reward for reward in filled if reward is not None]

    means = []
    for pair in pairs:
        by_method = [(counted_rewards(a), counted_rewards(b)) for a, b in pair]
        if both := [(fmean(a), fmean(b)) for a, b in by_method if a and b]:
            means.append((fmean(a for a, _ in both), fmean(b for _, b in both)))
    return means


def _differences(means: Iterable[tuple[float, float]]) -> list[float]:
    return [round(b - a, _DECIMALS) for a, b in means]


def _test(means: Sequence[tuple[float, float]]) -> tuple[tuple[float, float], float]:
    span = max(1.0, *map(max, means)) - min(0.0, *map(min, means))
    return paired_test(_differences(means), span)
