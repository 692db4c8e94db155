"""What a run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmenv.rubrics import Score
from rlmenv.types import Message, StopReason, Usage


@dataclass(frozen=True)
class ChildTrace:
    """One child run, in brief. The previews have up to 80 characters, and `error` says why it gave no answer."""

    depth: int
    duration_s: float
    prompt_preview: str
    result_preview: str | None
    error: str | None


@dataclass
class RLMRunResult:
    """The outcome of a run.

    Attributes:
        final_answer: The answer as text, or `None` if there is none; `error` then says why.
        messages: Every message of the run's own conversation, including any that were compacted away.
        iterations: Model turns taken, not counting a forced last one.
        depth: Where the run stood in its tree. The root is at 0.
        child_traces: Every descendant, in the order in which they ended.
        stop_reason: Why the run ended.
        usage: Calls, tokens and cost, descendants included.
        reward: The rubric's value for the last step. `None` if it could not score: no expected answer, or a time-out.
        output: The answer parsed as `output_type`, or the text again.
        score: The tree behind `reward`.
        error: Why there is no answer.
        trace_path: The file in which the run was recorded, if it was.
    """

    final_answer: str | None
    messages: list[Message]
    iterations: int
    depth: int
    child_traces: list[ChildTrace] = field(default_factory=list)
    stop_reason: StopReason = StopReason.FINAL
    usage: Usage = field(default_factory=Usage)
    reward: float | None = None
    output: Any = None
    score: Score | None = None
    error: str | None = None
    trace_path: Path | None = None
