"""Run a trace's code again, and find the first place where it does something else."""

import os
import platform
from dataclasses import dataclass
from typing import Any, NoReturn

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.cells import Cells
from rlmenv.episode.tools import Tool
from rlmenv.options import with_options
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.recorded import FROM_TRACE, InputChangedError, Recorded, recorded_context
from rlmenv.rlm.rerun import Divergence, Rerun
from rlmenv.trace.format import release
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.types import StopReason, Usage


@dataclass(frozen=True)
class Replay:
    """What a replay found. The outcome is that of the last question, and has no answer after a divergence.

    Attributes:
        divergence: The first place where the code, or the input, differs from the record.
        cells: How many cells ran, those of children included.
        usage: What the recorded question used. The replay itself calls no model.
        final_answer: The recorded answer, with its `stop_reason` and `reward`.
    """

    divergence: Divergence | None
    cells: int
    usage: Usage
    final_answer: str | None = None
    stop_reason: StopReason | None = None
    reward: float | None = None

    @property
    def matches(self) -> bool:
        """Whether every cell did what the trace says."""
        return self.divergence is None


def replay_trace(trace: str | os.PathLike[str] | Trace, *, context: Any = FROM_TRACE, **options: Any) -> Replay:
    """Run every finished cell of `trace` in a new sandbox. Sub-calls and tools give what they gave then.

    `context` is for a trace that neither holds nor names its input. `options` are the sandbox's; a recorded one that
    allows more than the default applies only if it is repeated here.
    """
    return run_blocking(replay_trace_async(trace, context=context, **options))


async def replay_trace_async(
    trace: str | os.PathLike[str] | Trace, *, context: Any = FROM_TRACE, **options: Any
) -> Replay:
    """`replay_trace`, for async callers."""
    opened = await in_thread(as_trace, trace)
    recorded = Recorded.of(opened)
    tools = tuple(Tool(name, _not_recorded, description) for name, description in recorded.tools.items())
    episode = with_options(RunOptions(), recorded.safe_options() | options | {"tools": tools}).episode
    last = opened.questions[-1].id
    try:
        context = await in_thread(recorded_context, opened, context)
    except InputChangedError as error:
        return Replay(Divergence("input", str(error)), 0, opened.usage_of(last))

    same_release = (recorded.rlmenv, recorded.python) == (release(), platform.python_version())
    rerun = Rerun(opened.events, check=True, same_release=same_release)
    cells = await Cells.open(context, episode, recorded.seed)
    try:
        for question in opened.questions:
            if rerun.divergence is None:
                await rerun.run(question, cells)
    finally:
        cells.close()
    if rerun.divergence is not None:
        return Replay(rerun.divergence, rerun.cells_run, opened.usage_of(last))
    return as_recorded(opened, rerun.cells_run)


def as_recorded(trace: Trace, cells: int = 0) -> Replay:
    """The last question's outcome, taken on the trace's word."""
    last = trace.questions[-1].id
    if (end := trace.ending(last)) is None:
        return Replay(None, cells, trace.usage_of(last))
    return Replay(None, cells, end.usage, end.final_answer, end.stop_reason, end.reward)


async def _not_recorded(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("The trace has no result for this call, and a replay runs no tool.")
