"""Run a trace's cells again, on its recorded replies.

No prompt is built and no reply is parsed here, so a trace runs the same way in a release whose prompts have changed.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import gather_or_cancel
from rlmenv.episode.cells import Cells, Submission
from rlmenv.episode.options import EpisodeOptions
from rlmenv.episode.subcalls import Subcall
from rlmenv.errors import SubcallError
from rlmenv.text import one_line
from rlmenv.trace.credentials import Credentials, same_but_for_secrets
from rlmenv.trace.events import Event, RunFinished, RunStarted, ToolCalled
from rlmenv.trace.recall import Recall
from rlmenv.trace.steps import Step, steps_by_run
from rlmenv.types import CodeBlockResult

_CHILDREN_AT_ONCE = 8
_ADDRESS = re.compile(r"(?<= at 0x)[0-9a-fA-F]+")
_SHOWN_CHARACTERS = 160
_STEP_TIMEOUT = "TimeoutError: the step timed out"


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


class _IdsOnly(Recall):
    """Settles no sub-call, so that each one reaches the handler, which may run its child again."""

    def settled(self, calls: Iterable[str]) -> dict[str, Any]:
        return {}

    def set_aside_answer(self, cell: str, values: Mapping[str, Any]) -> None:
        """Nothing is retried here, so every recorded turn stands."""


class Rerun:
    """Without `check`, it only rebuilds a REPL. With it, children run too, and a run stops where it diverges.

    `same_release` says that standard error can be compared, although it holds Python's wording and ours.
    """

    def __init__(self, events: list[Event], *, check: bool = False, same_release: bool = False) -> None:
        self.cells_run = 0
        self._recall = _IdsOnly(events)
        self._steps = steps_by_run(events)
        self._answers = {event.id: event.final_answer for event in events if isinstance(event, RunFinished)}
        self._clean = Credentials().clean_text
        self._check = check
        self._same_release = same_release
        self._divergences: list[Divergence] = []

    @property
    def divergence(self) -> Divergence | None:
        """The first one. What happens in a cell's children comes before the cell's own outcome."""
        return min(self._divergences, key=lambda found: _order(found.where), default=None)

    async def run(self, run: RunStarted, cells: Cells) -> None:
        """Run the finished cells of one question or child."""
        cells.begin_question(typed=run.output_schema is not None)
        compactions = [event for event in self._recall.compactions.values() if event.id == run.id]
        steps = self._steps.get(run.id, [])
        for step in steps:
            while compactions and _order(compactions[0].turn)[:-1] < _order(step.id)[:-1]:
                for name, value in compactions.pop(0).variables.items():
                    cells.set_variable(name, value)
            if step.code:
                await self._run_cell(step, cells)
            if self._check and any(found.where.startswith(f"{run.id}.") for found in self._divergences):
                return
        if (answer := self._answers.get(run.id)) not in (None, steps[-1].outcome.answer if steps else None):
            shown = _shown(answer, 0, quote=True)
            self._divergences.append(Divergence(run.id, "None of its steps gives its answer.", shown))

    async def _run_cell(self, step: Step, cells: Cells) -> None:
        def diverge(what: str, recorded: str | None = None, replayed: str | None = None) -> None:
            self._divergences.append(Divergence(step.id, what, recorded, replayed, step.code))

        def watch(event: Event) -> None:
            if isinstance(event, ToolCalled):
                call = one_line(self._clean(f"{event.name} {event.args}"))
                diverge("It makes a tool call that is not in the trace.", None, call)

        async def answer(calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
            if new := next((call for call in calls if call.id not in self._recall.requested), None):
                prompt = one_line(self._clean(new.prompt), _SHOWN_CHARACTERS)
                diverge("It makes a sub-call that is not in the trace.", None, repr(prompt))
            elif self._check:
                await self._run_children(calls, cells.options)
            return [self._recall.outcomes.get(call.id, SubcallError("The trace has no reply.")) for call in calls]

        result, submission = await cells.run(step.id, step.code, answer, watch, None, self._recall)
        self.cells_run += 1
        if not self._check:
            self._recall.require_rebuilt(step.id, result.exception)
        elif all(str(exception).startswith(_STEP_TIMEOUT) for exception in (step.outcome.exception, result.exception)):
            pass  # How far it got depends on the clock.
        elif difference := self._difference(step, result, submission):
            diverge(*difference)
        elif missed := [call for call in self._recall.unclaimed(step.id) if call not in step.dropped]:
            diverge(f"It no longer makes the call {missed[0]}.")

    async def _run_children(self, calls: Sequence[Subcall], options: EpisodeOptions) -> None:
        children = [(call, self._recall.runs[call.id]) for call in calls if call.id in self._recall.runs]
        queue = iter(children)

        async def work() -> None:
            for call, run in queue:
                cells = await Cells.open(call.prompt if call.context is None else call.context, options, run.seed)
                try:
                    await self.run(run, cells)
                finally:
                    cells.close()

        await gather_or_cancel(work() for _ in children[:_CHILDREN_AT_ONCE])

    def _difference(
        self, step: Step, result: CodeBlockResult, submission: Submission | None
    ) -> tuple[str, str, str] | None:
        refused = step.outcome.submitted is not None and step.outcome.answer is None  # Its record has the refusal.
        if not refused and (step.success, _kind(step.outcome.exception)) != (result.success, _kind(result.exception)):
            ending = self._clean(result.exception or "no error")
            return "It ends differently.", step.outcome.exception or "no error", ending
        compared = [("output", step.stdout, result.stdout)]
        if self._same_release and step.success:
            compared.append(("standard error", step.stderr, result.stderr))
        for name, recorded, replayed in compared:
            if lines := _first_different_line(recorded, self._clean(replayed)):
                return f"Its {name} differs at line {lines[0]}.", lines[1], lines[2]
        given = self._clean(submission.text) if submission else None
        if lines := _first_different_line(repr(step.outcome.submitted), repr(given), quote=False):
            return "Its answer differs.", lines[1], lines[2]
        return None


def _kind(exception: str | None) -> str | None:
    name = (exception or "").partition(":")[0]
    return name if name.isidentifier() else None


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
