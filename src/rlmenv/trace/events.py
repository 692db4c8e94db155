"""The events of a run, and the ids that link them into a tree.

An id spells its place, so a rerun gives the same ids: `q1.t2.c1.s3` is the third sub-call of the first cell of the
second turn of the first question. A turn shares its id with its model call, and a child run with its sub-call.

An event that reports a failure has its kind in `failure`, which is otherwise `None`.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, TypeAlias

from rlmenv.errors import FailureKind
from rlmenv.types import Evidence, Message, StopReason, Usage

PREVIEW_CHARACTERS = 80
"""The length of the previews of a child's task and of its answer."""

SECOND_ATTEMPT = ".a2"
"""After a turn's id, this marks the call that followed a refusal for length."""

SET_ASIDE = "~"
"""In an id, this marks an attempt that a resume replaced. What that attempt cost still counts."""


class Purpose(StrEnum):
    """The reason for which a model was called."""

    TURN = "turn"
    SUBCALL = "subcall"
    SUMMARY = "summary"


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """What an event says of an image in place of its bytes, of which there are `size`."""

    sha256: str
    media_type: str
    width: int
    height: int
    size: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Event:
    """Something that happened at the place `id`, under `parent`, at `time` in seconds since the epoch."""

    id: str
    parent: str | None
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunStarted(Event):
    """A question or a child run began. `seed` is its REPL's, and `preview` is the start of a child's prompt.

    `task_id`, `metric` and `task_metadata` are what its rubric was told of the task. `context` is a child's context,
    which a trace has as text, shortened as a sub-call's prompt is.
    """

    depth: int
    model: str
    task_prompt: str
    context_type: str
    context_length: int
    seed: int | None = None
    expected_answer: Any = None
    output_schema: dict[str, Any] | None = None
    preview: str = ""
    task_id: str | None = None
    metric: str | None = None
    task_metadata: dict[Any, Any] = field(default_factory=dict)
    context: Any = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class RunFinished(Event):
    """A question or a child run ended. Its fields are those of `RLMRunResult`, so `usage` includes every descendant."""

    depth: int
    final_answer: str | None
    stop_reason: StopReason
    iterations: int
    usage: Usage
    duration_s: float
    reward: float | None = None
    score: dict[str, Any] | None = None
    error: str | None = None
    outage: str | None = None
    failure: FailureKind | None = None
    total_reward: float | None = None
    judge_usage: Usage = field(default_factory=Usage)
    evidence: tuple[Evidence, ...] = ()
    files: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class CallStarted(Event):
    """A model call was sent.

    Its prompt is the first `kept_messages` of this run's previous turn and its reply, then `new_messages`. A sub-call's
    `images` go with its first message.
    """

    purpose: Purpose
    model: str
    kept_messages: int
    new_messages: list[Message]
    images: tuple[ImageInfo, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class CallFinished(Event):
    """A model call ended, with `text` or with `error`. `truncated` says that the token limit cut it off.

    `cached` says that the cache gave the reply. Nothing was then sent, and `usage` is zero.
    """

    purpose: Purpose
    usage: Usage
    duration_s: float
    text: str = ""
    reasoning: str = ""
    truncated: bool = False
    error: str | None = None
    failure: FailureKind | None = None
    cached: bool = False


@dataclass(frozen=True, kw_only=True, slots=True)
class CellStarted(Event):
    """The cell `id` began to run."""

    code: str


@dataclass(frozen=True, kw_only=True, slots=True)
class CellFinished(Event):
    """The cell `id` ended. `dropped` has the calls that it made before a resume, and then did not make again."""

    stdout: str
    stderr: str
    success: bool
    duration_s: float
    dropped: tuple[str, ...] = ()
    exception: str | None = None
    failure: FailureKind | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class StepFinished(Event):
    """One action was scored: the cell `id`, an answer stated in prose, or the end of a run that gave none.

    `stated` is the answer in prose, `submitted` is any answer as it was given, and `answer` is one that was accepted.
    `iteration` and `usage` are those that the rubric saw. `evidence` is what the step and its children newly cited.
    """

    stated: str | None = None
    submitted: str | None = None
    answer: str | None = None
    stop_reason: StopReason | None = None
    exception: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    reward: float | None = None
    score: dict[str, Any] | None = None
    failure: FailureKind | None = None
    iteration: int | None = None
    usage: Usage | None = None
    evidence: tuple[Evidence, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class SubcallsRequested(Event):
    """The cell `id` asked for `count` more sub-calls. In a trace, `keys` has a hash of each one's content, by id."""

    count: int
    keys: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class SubcallsAnswered(Event):
    """The cell `id` got `values`, by id, from the sub-calls that did not fail. Only a traced run has this event."""

    values: dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class SubcallFailed(Event):
    """The cell got a `SubcallError`, whether the call was refused or was made and failed."""

    error: str
    failure: FailureKind = FailureKind.UNKNOWN


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCalled(Event):
    """A cell called a tool. `outcome` has what it returned under `value`, or its exception under `raise`."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    outcome: dict[str, Any]
    duration_s: float
    failure: FailureKind | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class HistoryCompacted(Event):
    """Before `turn`, the run `id` replaced its older messages with a summary, and put `variables` in its REPL."""

    tokens_before: int
    tokens_after: int
    turn: str = ""
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Resumed(Event):
    """The question `id` was taken up again. `settings` replaces those entries of the trace's header."""

    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True, slots=True)
class TurnSetAside(Event):
    """A resume takes the turn `id` again: it answered for want of turns or of sub-calls, or it wrote nothing."""


EventSink: TypeAlias = Callable[[Event], None]
"""A function that receives events. It is called on the event loop, so it must be quick."""


def discard(event: Event) -> None:
    """Do nothing with an event. This is the sink of a run that nobody watches."""


def lineage(id: str) -> Iterator[str]:
    """Yield every id that `id` lies under."""
    while id := id.rpartition(".")[0]:
        yield id


def without_attempt(call: str) -> str:
    """Give the turn or sub-call that a call belongs to. Its second and later attempts add `.a2`, `.a3`."""
    first, _, last = call.rpartition(".")
    return first if last.startswith("a") else call


def place_of(cell: str) -> tuple[str, tuple[int, int]]:
    """Give a cell's run, and its turn and number there. Any other id has no run."""
    run, _, rest = cell.rpartition(".t")
    turn, _, number = rest.partition(".c")
    is_cell = turn.isdecimal() and number.isdecimal() and len(rest) < 20
    return (run, (int(turn), int(number))) if is_cell else ("", (0, 0))
