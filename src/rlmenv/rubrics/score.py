"""What scoring gives back: a checked number, and the tree that explains it."""

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from rlmenv.errors import RLMEnvError


class ScoreError(RLMEnvError, ValueError, TypeError):
    """A rubric returned something other than a finite number."""


class ScoreStatus(StrEnum):
    """`SKIPPED` did not run or had nothing to compare with. `FAILED` ran, and its value is only a fallback."""

    SCORED = "scored"
    SKIPPED = "skipped"
    FAILED = "failed"


_FAILED = ScoreStatus.FAILED  # Looking a member up is slow, and every step does it.


@dataclass(frozen=True, slots=True)
class Score:
    """One component's result.

    Attributes:
        name: Its name in its parent, or its class for the root.
        value: Its score, or `None` if it was skipped.
        status: Whether it was scored, was skipped or failed.
        reason: Why, if there is anything to say.
        children: The results of its own components.
    """

    name: str
    value: float | None
    status: ScoreStatus = ScoreStatus.SCORED
    reason: str | None = None
    children: tuple["Score", ...] = ()

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Score"]]:
        """Every descendant, depth first, under the dotted name that `named_rubrics` gives it."""
        for child in self.children:
            path = prefix + child.name
            yield path, child
            if child.children:
                yield from child.walk(f"{path}.")

    def to_dict(self) -> dict[str, Any]:
        """The tree as JSON data."""
        return {
            "name": self.name,
            "value": self.value,
            "status": self.status.value,
            "reason": self.reason,
            "children": [child.to_dict() for child in self.children],
        }

    def as_metadata(self) -> dict[str, Any]:
        """What an environment adds to an observation.

        That is `scores`, with `failed_scores` if any component failed, and `unscored` if the whole rubric was skipped.
        """
        scores: dict[str, float | None] = {}
        failures = {self.name: self.reason} if self.status is _FAILED else {}
        for path, part in self.walk():
            scores[path] = part.value
            if part.status is _FAILED:
                failures[path] = part.reason
        metadata: dict[str, Any] = {"scores": scores}
        if failures:
            metadata["failed_scores"] = failures
        if self.value is None and not failures:
            metadata["unscored"] = self.reason or "skipped"
        return metadata

    def __str__(self) -> str:
        words = [f"{self.name}:"]
        if self.value is not None:
            words.append(f"{self.value:g}")
        if self.status is not ScoreStatus.SCORED:
            words.append(self.status.value)
        if self.reason:
            words.append(f"({self.reason})")
        below = [f"  {line}" for child in self.children for line in str(child).splitlines()]
        return "\n".join([" ".join(words), *below])


class Marked(float):
    """A number that `forward` returns with a status and a reason for its `Score`."""

    __slots__ = ("reason", "status")
    status: ScoreStatus
    reason: str

    def __new__(cls, value: float, status: ScoreStatus = ScoreStatus.SCORED, reason: str = "") -> Self:
        self = super().__new__(cls, value)
        self.status, self.reason = status, reason
        return self


def skipped(reason: str) -> float:
    """For `forward` to return when it has nothing to score. Where a number is needed, it counts as 0.0."""
    return Marked(0.0, ScoreStatus.SKIPPED, reason)


def failed(reason: str, value: float = 0.0) -> float:
    """For `forward` to return when `value` is only a fallback."""
    return Marked(value, ScoreStatus.FAILED, reason)


def to_finite(value: object) -> float | None:
    """Any finite number as a float, be it a bool, a NumPy scalar or a tensor. Text is never a number."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def bad_score(component: str, value: object) -> ScoreError:
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
    return ScoreError(f"{component} returned {shown}, but a score must be a finite number.")
