"""The outcome of a training episode, and the metrics that both TRL adapters log of it."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

LogMetric = Callable[[str, float], None]

NO_SCORE = "The rubric gave no score. Does the task have an expected answer?"

_RECENT_EPISODES = 100
_WARNING_STEP = 0.1

_log = logging.getLogger("rlmenv")


@dataclass(frozen=True)
class Outcome:
    """The outcome of a training episode. `RLMRollouts` gives every reward function a list of these, as `outcome`.

    Attributes:
        reward: The rubric's value for the last step, or with `step_rewards` the sum over all steps. It is `None` if
            the episode could not be scored.
        scores: The rubric's components at the last step, by dotted name.
        answered: Whether the episode gave an answer.
        turns: The model's turns, or its tool calls.
    """

    reward: float | None
    scores: Mapping[str, float | None] = field(default_factory=dict)
    answered: bool = False
    turns: int = 0


def unscored(task: str, outage: str | None) -> Outcome:
    """Give the outcome of an episode whose reward does not count, and warn of it."""
    _log.warning("An episode of %s has no reward, and is left out of its group: %s", task, outage or NO_SCORE)
    return Outcome(None)


def log_outcomes(outcomes: Sequence[Outcome], log_metric: LogMetric) -> None:
    """Log each rubric component under `rubric/`. One that no episode reached is NaN, which TRL leaves out of means."""
    scored = [outcome for outcome in outcomes if outcome.reward is not None]
    for name in sorted({name for outcome in scored for name in outcome.scores}):
        log_metric(f"rubric/{name}", _mean([outcome.scores.get(name) for outcome in scored]))
    log_metric("episodes/answered", _mean([outcome.answered for outcome in scored]))
    log_metric("episodes/turns", _mean([outcome.turns for outcome in scored]))
    log_metric("episodes/unscored", _mean([outcome.reward is None for outcome in outcomes]))


class UnscoredShare:
    """The share of recent episodes that had no reward. A policy that has found a way out of scoring shows here."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=_RECENT_EPISODES)
        self._reported = 0.0

    def add(self, outcome: Outcome) -> None:
        """Count an episode, and warn if the share is a step above the last one that was reported."""
        self._recent.append(outcome.reward is None)
        count, total = sum(self._recent), len(self._recent)
        share = count / total
        self._reported = min(self._reported, share)  # After a fall, the next climb is news again.
        if count > 1 and share >= self._reported + _WARNING_STEP:
            self._reported = share
            _log.warning(
                "The share of unscored episodes has climbed to %.0f%% (%d of the last %d). Training learns nothing "
                "from them, and the mean reward leaves them out. Mend the cause that the warnings above give.",
                *(100 * share, count, total),
            )


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else math.nan
