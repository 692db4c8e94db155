"""The outcome of a training episode, and the metrics that both TRL adapters log of it."""

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

LogMetric = Callable[[str, float], None]

NO_SCORE = "The rubric gave no score. Does the task have an expected answer?"

_log = logging.getLogger("rlmenv")


@dataclass(frozen=True)
class Outcome:
    """The outcome of a training episode. `RLMRollouts` gives every reward function a list of these, as `outcome`.

    Attributes:
        reward: The rubric's value for the last step, or `None` if the episode could not be scored.
        scores: The rubric's components at that step, by dotted name.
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


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else math.nan
