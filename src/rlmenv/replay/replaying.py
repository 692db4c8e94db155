"""Replay a trace: run its cells again on its recorded replies, and find the first place where they do something else.

No prompt is built and no reply is parsed here, so a trace runs the same way in a release whose prompts have changed.
"""

import itertools
import math
import os
import platform
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from rlmenv import __version__
from rlmenv.concurrency import gather_or_cancel, in_thread, run_blocking
from rlmenv.episode.citations import Citations
from rlmenv.episode.host import LiveHost
from rlmenv.episode.repl import CellOutcome, EpisodeOptions, ReplHandle
from rlmenv.episode.subcalls import Subcall, ToolCall
from rlmenv.episode.tools import Tool
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import FailureKind
from rlmenv.failures import exception_name
from rlmenv.options import with_options
from rlmenv.replay.header import Header
from rlmenv.replay.recorded_input import FROM_TRACE, InputChangedError, recorded_input
from rlmenv.replay.recording import Recording
from rlmenv.replay.steps import Step, steps_by_run
from rlmenv.rlm.scope import RunOptions
from rlmenv.text import one_line
from rlmenv.trace.credentials import Credentials, same_but_for_secrets
from rlmenv.trace.events import Event, RunFinished, RunStarted, ToolCalled
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.types import StopReason, Usage

_CHILDREN_AT_ONCE = 8
_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-fA-F]+")
_SHOWN_CHARACTERS = 160

R = TypeVar("R", bound="Replayer")


@dataclass(frozen=True)
class Divergence:
    """A place where the code did not do what the trace says. `where` is a cell's or a run's id, or `input`."""

    where: str
    what: str
    recorded: str | None = None
    replayed: str | None = None
    code: str = ""

    def __str__(self) -> str:
        sides = (("recorded", self.recorded), ("replayed", self.replayed))
        return "\n".join([f"{self.where}: {self.what}", *(f"  {name}: {text}" for name, text in sides if text)])


@dataclass(frozen=True)
class Replay:
    """The result of a replay. The outcome is that of the last question, and has no answer after a divergence.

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
    """Replay a trace as `replay_trace` does, for async callers."""
    opened = await in_thread(as_trace, trace)
    try:
        replayer = await run_questions(Replayer, opened, context, options)
        divergence, cells = replayer.divergence, replayer.cells_run
    except InputChangedError as error:
        divergence, cells = Divergence("input", str(error)), 0
    if divergence is not None:
        return Replay(divergence, cells, opened.usage_of(opened.questions[-1].id))
    return as_recorded(opened, cells)


async def run_questions(kind: type[R], trace: Trace, context: Any, options: dict[str, Any]) -> R:
    """Run a trace's questions on its input in a new sandbox, and give the replayer, of this `kind`, that did so."""
    recorded = Header.of(trace)
    tools = tuple(Tool(name, _not_recorded, description) for name, description in recorded.tools.items())
    episode = with_options(RunOptions(), recorded.safe_options() | options | {"tools": tools}).episode
    given = await in_thread(recorded_input, trace, context)

    same_release = (recorded.rlmenv, recorded.python) == (__version__, platform.python_version())
    citations, workspace = Citations(given.inputs.context, given.inputs.name), given if recorded.workspace else None
    replayer = kind(trace.events, citations, workspace, check=True, same_release=same_release, version=recorded.rlmenv)
    with closing(await ReplHandle.open(given.inputs.context, episode, recorded.seed, workspace)) as repl:
        for question in trace.questions:
            await replayer.run(question, repl)
            if replayer.stops(question.id):
                break
    return replayer


def as_recorded(trace: Trace, cells: int = 0) -> Replay:
    """Give the last question's outcome, taken on the trace's word."""
    last = trace.questions[-1].id
    if (end := trace.ending(last)) is None:
        return Replay(None, cells, trace.usage_of(last))
    return Replay(None, cells, end.usage, end.final_answer, end.stop_reason, end.reward)


class Replayer:
    """The runner of a trace's cells. Without `check` it only rebuilds a REPL.

    With `check`, children run too, and a run stops where it diverges. `same_release` says that standard error can be
    compared, although it holds Python's wording and ours. `version` is that of the rlmenv that wrote the trace.
    """

    def __init__(
        self,
        events: list[Event],
        citations: Citations,
        workspace: Workspace | None = None,
        *,
        check: bool = False,
        same_release: bool = False,
        version: str = __version__,
    ) -> None:
        self.cells_run = 0
        self.recording = Recording(events)
        self.clean = Credentials().clean_text
        self._steps = steps_by_run(events)
        self._answers = {event.id: event.final_answer for event in events if isinstance(event, RunFinished)}
        self._citations = citations
        self._workspace = workspace
        self._check = check
        self._same_release = same_release
        self._version = version
        self._divergences: list[Divergence] = []

    @property
    def divergence(self) -> Divergence | None:
        """The first divergence. What happens in a cell's children comes before the cell's own outcome."""
        return min(self._divergences, key=lambda found: _order(found.where), default=None)

    async def run(self, run: RunStarted, repl: ReplHandle) -> None:
        """Run the finished cells of one question or child."""
        repl.begin_question(typed=run.output_schema is not None)
        if self._version == "0.1.0":
            repl.score_every_window()
        compactions = [event for event in self.recording.compactions.values() if event.id == run.id]
        steps = self._steps.get(run.id, [])
        for step in steps:
            while compactions and _order(compactions[0].turn)[:-1] < _order(step.id)[:-1]:
                for name, value in compactions.pop(0).variables.items():
                    repl.set_variable(name, value)
            if step.code:
                await self._run_cell(step, repl)
            if self.stops(run.id):
                return
        if (answer := self._answers.get(run.id)) not in (None, steps[-1].outcome.answer if steps else None):
            shown = _shown(answer, 0, quote=True)
            self._divergences.append(Divergence(run.id, "None of its steps gives its answer.", shown))

    def stops(self, run: str) -> bool:
        """Say whether a run must not go on, because it or a step under it has diverged."""
        return self._check and any(f"{found.where}.".startswith(f"{run}.") for found in self._divergences)

    async def follow(self, step: Step, calls: Sequence[Subcall], options: EpisodeOptions) -> None:
        """Check the identified sub-calls that a cell has just made, and their children."""
        if new := next((call for call in calls if call.id not in self.recording.requested), None):
            prompt = one_line(self.clean(new.prompt), _SHOWN_CHARACTERS)
            self.diverge(step, "It makes a sub-call that is not in the trace.", None, repr(prompt))
        else:
            await self.run_children(calls, options)

    async def run_children(self, calls: Sequence[Subcall], options: EpisodeOptions) -> None:
        """Check the children that these sub-calls started, each in a REPL of its own."""
        runs = self.recording.runs if self._check else {}
        children = [(call, runs[call.id]) for call in calls if call.id in runs]
        queue = iter(children)

        async def work() -> None:
            for call, run in queue:
                context = call.prompt if call.context is None else call.context
                with closing(await ReplHandle.open(context, options, run.seed, self._workspace)) as repl:
                    await self.run(run, repl)

        await gather_or_cancel(work() for _ in children[:_CHILDREN_AT_ONCE])

    def diverge(self, step: Step, what: str, recorded: str | None = None, replayed: str | None = None) -> None:
        """Note that a cell did something else."""
        self._divergences.append(Divergence(step.id, what, recorded, replayed, step.code))

    async def _run_cell(self, step: Step, repl: ReplHandle) -> None:
        host = partial(_ReplayingHost, self, step, repl.options)
        ran = await repl.run(step.id, step.code, citations=self._citations.branch(), wrap_host=host)
        self.cells_run += 1
        if not self._check:
            self.recording.require_rebuilt(step.id, ran.failure, ran.result.exception)
        elif step.outcome.failure is ran.failure is FailureKind.STEP_TIMEOUT:
            pass  # How far it got depends on the clock.
        elif difference := self._difference(step, ran):
            self.diverge(step, *difference)
        elif missed := [call for call in self.recording.unused(step.id) if call not in step.dropped]:
            self.diverge(step, f"It no longer makes the call {missed[0]}.")

    def _difference(self, step: Step, ran: CellOutcome) -> tuple[str, str, str] | None:
        then, result = step.outcome, ran.result
        refused = then.submitted is not None and then.answer is None  # Its record has the refusal.
        if not refused and _ending(then.failure, then.exception) != _ending(ran.failure, result.exception):
            return "It ends differently.", then.exception or "no error", self.clean(result.exception or "no error")
        compared = [("output", step.stdout, result.stdout)]
        if self._same_release and step.success:
            compared.append(("standard error", step.stderr, result.stderr))
        for name, recorded, replayed in compared:
            if lines := _first_different_line(recorded, self.clean(replayed)):
                return f"Its {name} differs at line {lines[0]}.", lines[1], lines[2]
        given = self.clean(ran.submission.text) if ran.submission else None
        if lines := _first_different_line(repr(then.submitted), repr(given), quote=False):
            return "Its answer differs.", lines[1], lines[2]
        return None


@dataclass(frozen=True)
class _ReplayingHost:
    """The host of a cell that is run again. Each sub-call gets what it got then, failures included."""

    replayer: Replayer
    step: Step
    options: EpisodeOptions
    live: LiveHost

    async def answer(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        recording = self.replayer.recording
        calls = [recording.identify(call) for call in calls]
        await self.replayer.follow(self.step, calls, self.options)
        return [recording.outcome(call) for call in calls]

    async def call_tool(self, call: ToolCall, timeout_s: float) -> ToolCalled | None:
        if recorded := self.replayer.recording.tool_result(call):
            return recorded
        if called := await self.live.call_tool(call, timeout_s):
            shown = one_line(self.replayer.clean(f"{call.name} {call.args}"))
            self.replayer.diverge(self.step, "It makes a tool call that is not in the trace.", None, shown)
        return called


async def _not_recorded(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("The trace has no result for this call, and a replay runs no tool.")


def _ending(failure: FailureKind | None, exception: str | None) -> object:
    """How a cell ended: by the class of its exception, or else by the kind of its failure."""
    if (
        failure in (FailureKind.EXCEPTION, FailureKind.RESOURCE)
        and (name := exception_name(exception or "")).isidentifier()
    ):
        return name
    return failure


def _first_different_line(recorded: str, replayed: str, *, quote: bool = True) -> tuple[int, str, str] | None:
    """Its number, and both forms around the difference. The address in `<function f at 0x7f3a>` does not count."""
    texts = [_ADDRESS.sub("", text).split("\n") for text in (recorded, replayed)]
    for number, (one, other) in enumerate(itertools.zip_longest(*texts), 1):
        if one is None or other is None or not (same_but_for_secrets(one, other) or same_but_for_secrets(other, one)):
            pairs = enumerate(itertools.zip_longest(one or "", other or ""))
            same = next((column for column, (left, right) in pairs if left != right), 0)
            start = max(0, same - _SHOWN_CHARACTERS // 2)
            return number, _shown(one, start, quote), _shown(other, start, quote)
    return None


def _shown(line: str | None, start: int, quote: bool) -> str:
    if line is None:
        return "(no such line)"
    end = start + _SHOWN_CHARACTERS
    return f"{'...' if start else ''}{repr(line[start:end]) if quote else line[start:end]}{'...' if line[end:] else ''}"


def _order(id: str) -> tuple[float, ...]:
    return (*map(float, re.findall(r"[0-9]+", id)), math.inf)
