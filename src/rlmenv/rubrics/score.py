"""Scoring gives back a checked number, and a `Score` tree that explains it."""

import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from rlmenv.errors import RLMEnvError
from rlmenv.types import Usage


class ScoreError(RLMEnvError, ValueError, TypeError):
    """A rubric returned something other than a finite number."""


class ScoreStatus(StrEnum):
    """A status says whether a component's value is a real score.

    A `SKIPPED` one did not run or had nothing to compare with. A `FAILED` one ran, and its value is only a fallback.
    """

    SCORED = "scored"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Score:
    """A score is one component's result, together with those of its children.

    Attributes:
        name: Its name in its parent, or its class for the root.
        value: Its score, or `None` if it was skipped.
        status: Whether it was scored, was skipped or failed.
        reason: Why, if there is anything to say.
        children: The results of its own components.
        usage: What its judges spent on this step, those of its children included.
    """

    name: str
    value: float | None
    status: ScoreStatus = ScoreStatus.SCORED
    reason: str | None = None
    children: tuple["Score", ...] = ()
    usage: Usage = field(default=Usage(), compare=False)

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Score"]]:
        """Iterate over every descendant, depth first, under the dotted name that `named_rubrics` gives it."""
        for child in self.children:
            path = prefix + child.name
            yield path, child
            yield from child.walk(f"{path}.")

    def to_dict(self) -> dict[str, Any]:
        """Return the tree as JSON data. It has `usage` where a judge spent anything."""
        return {
            "name": self.name,
            "value": self.value,
            "status": self.status.value,
            "reason": self.reason,
            "children": [child.to_dict() for child in self.children],
            **({"usage": self.usage.to_dict()} if self.usage.calls else {}),
        }

    def as_metadata(self) -> dict[str, Any]:
        """Return what an environment adds to an observation's metadata.

        That is `scores`, with `failed_scores` if any component failed, and `unscored` if the whole rubric was skipped.
        """
        scores: dict[str, float | None] = {}
        failures = {self.name: self.reason} if self.status is ScoreStatus.FAILED else {}
        for path, part in self.walk():
            scores[path] = part.value
            if part.status is ScoreStatus.FAILED:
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
    """A marked number carries a status and a reason from `forward` to its `Score`."""

    __slots__ = ("reason", "status")
    status: ScoreStatus
    reason: str

    def __new__(cls, value: float, status: ScoreStatus = ScoreStatus.SCORED, reason: str = "") -> Self:
        self = super().__new__(cls, value)
        self.status, self.reason = status, reason
        return self


def skipped(reason: str) -> float:
    """Make the result for a `forward` that has nothing to score. Where a number is needed, it counts as 0.0."""
    return Marked(0.0, ScoreStatus.SKIPPED, reason)


def failed(reason: str, value: float = 0.0) -> float:
    """Make the result for a `forward` whose `value` is only a fallback."""
    return Marked(value, ScoreStatus.FAILED, reason)


def is_skipped(result: object) -> bool:
    """Tell whether `result` came from `skipped`."""
    return type(result) is Marked and result.status is ScoreStatus.SKIPPED


def is_failed(result: object) -> bool:
    """Tell whether `result` came from `failed`."""
    return type(result) is Marked and result.status is ScoreStatus.FAILED


def to_finite(value: object) -> float | None:
    """Convert any finite number to a float, be it a bool, a NumPy scalar or a tensor. All else gives `None`."""
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def bad_score(component: str, value: object) -> ScoreError:
    """Make the error for a component that returned `value`, which is no finite number."""
    shown = "NaN" if isinstance(value, float) and math.isnan(value) else reprlib.repr(value)
    return ScoreError(f"{component} returned {shown}, but a score must be a finite number.")
