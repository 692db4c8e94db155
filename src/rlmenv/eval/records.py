"""What is kept of one episode: a line of `results.jsonl`."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from pydantic import TypeAdapter

from rlmenv.types import StopReason, Usage


class Status(StrEnum):
    """How an episode counts.

    Only `SCORED` has a reward. `UNSCORED` ran to an end that has none, such as a time-out. `ERROR` did not run.
    """

    SCORED = "scored"
    UNSCORED = "unscored"
    ERROR = "error"


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeResult:
    """One sample of one task under one method.

    Attributes:
        position: The task's place in its set, from 0.
        scores: The rubric's components that gave a value, by dotted name.
        context_size: The size that the task states, or else its context's characters.
        context_shown: For the plain method, how many characters of the context the model saw.
        usage: What the attempt that counts consumed. `wasted` is what the failed attempts did.
        trace: The last attempt's trace, relative to the folder.
    """

    task_id: str
    position: int
    method: str
    sample: int
    status: Status
    stop_reason: StopReason
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    final_answer: str | None = None
    expected_answer: str | None = None
    error: str | None = None
    iterations: int = 0
    context_size: int = 0
    context_shown: int | None = None
    usage: Usage = field(default_factory=Usage)
    duration_s: float = 0.0
    failed_attempts: int = 0
    wasted: Usage = field(default_factory=Usage)
    trace: str | None = None

    @property
    def key(self) -> tuple[int, str, int]:
        """What identifies the episode within its evaluation."""
        return self.position, self.method, self.sample

    def to_dict(self) -> dict[str, Any]:
        """As JSON data."""
        data: dict[str, Any] = _ADAPTER.dump_python(self)
        return data


_ADAPTER = TypeAdapter(EpisodeResult)


def parse_result(line: bytes) -> EpisodeResult:
    """Raises `ValueError` for a line that is not a result. Fields from a later release are passed over."""
    result = _ADAPTER.validate_python(json.loads(line))
    if (result.reward is None) is (result.status is Status.SCORED):
        raise ValueError("A result has a reward if, and only if, it is scored.")
    return result
