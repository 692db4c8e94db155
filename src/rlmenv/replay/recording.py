"""An index of what a trace has paid for, and the rules for which of it a resume keeps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from rlmenv.episode.subcalls import PaidResults, Subcall, ToolCall, TruncatedReply, content_key
from rlmenv.errors import ConfigError, FailureKind, SubcallError
from rlmenv.failures import Failure
from rlmenv.llm.base import Reply
from rlmenv.llm.reasoning import is_blank
from rlmenv.rlm.loop import MOST_BLANK_TURNS
from rlmenv.text import one_line
from rlmenv.trace import events as ev
from rlmenv.trace.events import SET_ASIDE, lineage, place_of, without_attempt
from rlmenv.types import StopReason, Usage

_SANDBOX_FAILURES = (FailureKind.STEP_TIMEOUT, FailureKind.MEMORY, FailureKind.CRASH, FailureKind.RESOURCE)


class Recording:
    """The calls in a trace, with their results.

    A turn is found by its id, never by its prompt, so a change of wording costs nothing. A sub-call or a tool call is
    found by its content within its cell, because threads may ask in another order each time.

    Attributes:
        calls: Every model call that ended, with those that were set aside. All of them were paid for.
        runs: How each question and each child began, by id.
        endings: How each child ended, by id.
        requested: The key of every sub-call that a cell asked for, by id, whether or not it has an outcome.
        notes: The summary that was written before a turn, by that turn.
        compactions: The compaction that came before a turn, by that turn.
        last_reasoning: The reasoning in each model's last whole reply, by the model's label.
        usage_at: The usage that the rubric saw at each step that did not end its run, by id.
        played_turns: The turns that had a step.
    """

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.calls: list[ev.CallFinished] = []
        self.runs: dict[str, ev.RunStarted] = {}
        self.endings: dict[str, ev.RunFinished] = {}
        self.requested: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self.compactions: dict[str, ev.HistoryCompacted] = {}
        self.usage_at: dict[str, Usage] = {}
        self.played_turns: set[str] = set()
        self.last_reasoning: dict[str, str] = {}
        self._models: dict[str, str] = {}
        self._replies: dict[str, ev.CallFinished] = {}
        self._outcomes: dict[str, Any] = {}
        self._outages: dict[str, Failure] = {}
        self._subcalls: defaultdict[str, PaidResults[str]] = defaultdict(PaidResults)
        self._tool_calls: defaultdict[str, PaidResults[ev.ToolCalled]] = defaultdict(PaidResults)
        self._last_numbers: dict[str, int] = {}
        self._turns_asked: set[str] = set()
        self._forced_turns: set[str] = set()
        self._answering_turns: dict[str, str] = {}
        self._succeeded_cells: set[str] = set()
        self._last_paying_cells: dict[str, tuple[int, int]] = {}
        for event in events:
            self._index(event)
        for call in sorted(self.requested, key=lambda call: (len(call), call)):
            self._subcalls[call.rpartition(".")[0]].add(self.requested[call], call)
        self._retried = set(self._worth_retrying())

    def reply(self, call: str) -> ev.CallFinished | None:
        """Give a model call's reply. One that ended in a failed sub-call, as a wrong type does, is not used again."""
        is_refused = isinstance(self._outcomes.get(without_attempt(call)), SubcallError)
        return None if is_refused else self._replies.get(call)

    def identify(self, call: Subcall) -> Subcall:
        """Give a sub-call its key, and the id that it had in the trace. A new one gets an id that is not in use."""
        key, recorded = call.content_key(), self._subcalls[call.parent]
        return replace(call, id=recorded.take(key) if key in recorded else self.new_id(f"{call.parent}.s"), key=key)

    def outcome(self, call: Subcall) -> Any:
        """Give what an identified sub-call gave its cell: a value or a `SubcallError`."""
        outcome, reply = self._outcomes.get(call.id, SubcallError("The trace has no reply.")), self.reply(call.id)
        return TruncatedReply(outcome) if call.answer_type is None and reply and reply.truncated else outcome

    def is_settled(self, call: str) -> bool:
        """Say whether a resume keeps a sub-call's outcome, and does not make the call again."""
        return call in self._outcomes and call not in self._retried

    def outage_in(self, call: str) -> Failure | None:
        """Give the first outage that a sub-call met, or that its child did."""
        return self._outages.get(call)

    def backend_outage(self, run: str) -> Failure | None:
        """Give the first outage under a run's custom backend. The trace does not say which sub-call it spoilt."""
        below = f"{run}.b"
        failed = (
            Failure(call.failure, call.error or "") for call in self.calls if call.failure and call.id.startswith(below)
        )
        in_children = (outage for id, outage in self._outages.items() if id.startswith(below))
        return next((failure for failure in (*failed, *in_children) if failure.kind.is_outage), None)

    def tool_result(self, call: ToolCall) -> ev.ToolCalled | None:
        """Hand out the recorded result of a tool call."""
        key, recorded = content_key(call.name, call.args, call.kwargs), self._tool_calls[call.parent]
        return recorded.take(key) if key in recorded else None

    def last_number(self, prefix: str) -> int:
        """Give the highest number that follows `prefix` in an id."""
        return self._last_numbers.get(prefix, 0)

    def new_id(self, prefix: str) -> str:
        """Give the next id that begins with `prefix`."""
        self._last_numbers[prefix] = self.last_number(prefix) + 1
        return f"{prefix}{self._last_numbers[prefix]}"

    def unused(self, cell: str) -> tuple[str, ...]:
        """Give the sub-calls and tool calls that succeeded before, and that the cell has not made this time."""
        answered = (call for _, call in self._subcalls[cell] if call in self._outcomes)
        succeeded = [call for call in answered if not isinstance(self._outcomes[call], SubcallError)]
        return (*succeeded, *(call.id for _, call in self._tool_calls[cell]))

    def require_rebuilt(self, cell: str, failure: FailureKind | None, exception: str | None) -> None:
        """Raise if the sandbox has stopped a cell that once succeeded: later turns would build on work not done."""
        if failure in _SANDBOX_FAILURES and cell in self._succeeded_cells:
            raise ConfigError(
                f"The REPL cannot be rebuilt: the cell {cell} succeeded when it was recorded, and now ends with "
                f"{one_line(exception or '', 300)!r}. "
                "Resume with the limits, readable paths and packages that the run had."
            )

    def set_aside_answer(self, cell: str, values: Mapping[str, Any]) -> list[ev.TurnSetAside]:
        """If a retry has changed what `cell` gets, forget the later turn that answered in view of what it got then."""
        turn = self._answering_turns.get(place_of(cell)[0])
        if turn is None or cell.startswith(f"{turn}."):
            return []
        retried = (call for call in values if call in self.requested)
        changed = any(call not in self._outcomes or self._outcomes[call] != values[call] for call in retried)
        return [self._set_aside(turn)] if changed else []

    def set_aside_guess(self, turn: str) -> list[ev.TurnSetAside]:
        """Forget `turn` if it was a guess, demanded when the turns had run out."""
        return [self._set_aside(turn)] if turn in self._forced_turns else []

    def set_aside_blanks(self, turn: str) -> list[ev.TurnSetAside]:
        """Forget `turn` if it is blank, with the run's later turns, unless one of those wrote something."""
        if turn not in self._replies or not _is_blank(self._replies[turn]):
            return []
        prefix, _, number = turn.rpartition("t")
        later = list(takewhile(self._turns_asked.__contains__, (f"{prefix}t{each}" for each in count(int(number)))))
        if not all(_is_blank(self._replies[other]) for other in later if other in self._replies):
            return []
        return [self._set_aside(other) for other in later]

    def ends_blank_series(self, turn: str) -> bool:
        """Say whether `turn` ends a series of blanks at which the loop now stops, and an earlier release went on."""
        prefix, _, number = turn.rpartition("t")
        series = [self._replies.get(f"{prefix}t{int(number) - back}") for back in range(MOST_BLANK_TURNS)]
        return all(reply is not None and _is_blank(reply) for reply in series)

    def _set_aside(self, turn: str) -> ev.TurnSetAside:
        run = turn.rpartition(".")[0]
        self._answering_turns.pop(run, None)
        self._replies.pop(turn, None)
        self._forced_turns.discard(turn)
        for cell in {*self._subcalls, *self._tool_calls, *self._succeeded_cells, *self.usage_at}:
            if cell.startswith(f"{turn}."):
                self._subcalls.pop(cell, None)
                self._tool_calls.pop(cell, None)
                self._succeeded_cells.discard(cell)
                self.usage_at.pop(cell, None)
        return ev.TurnSetAside(id=turn, parent=run)

    def _worth_retrying(self) -> Iterator[str]:
        """Failures, and the children that went on from one, unless a later cell paid for what a retry would waste."""
        for call, outcome in self._outcomes.items():
            if isinstance(outcome, SubcallError) and outcome.kind is not FailureKind.BATCH_LIMIT:
                for affected in (call, *(run for run in lineage(call) if run in self.runs)):
                    run, place = place_of(affected.rpartition(".")[0])
                    if self._last_paying_cells.get(run, place) > place:
                        break
                    yield affected

    def _index(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallStarted):
            self._models[event.id] = event.model
        if isinstance(event, ev.CallFinished):
            self.calls.append(event)
            if event.text and not event.truncated and event.id in self._models:
                self.last_reasoning[self._models[event.id]] = event.reasoning
        if SET_ASIDE in event.id:
            return
        self._index_number(event.id)
        if isinstance(event, ev.StepFinished) and event.parent:
            self.played_turns.add(event.parent)
        match event:
            case ev.RunStarted():
                self.runs[event.id] = event
            case ev.RunFinished(parent=str()):
                self.endings[event.id] = event
            case ev.CallStarted(purpose=ev.Purpose.TURN):
                self._turns_asked.add(event.id)
            case ev.CallFinished(error=None, purpose=ev.Purpose.SUMMARY):
                self.notes[turn_of_notes(event.id)] = event.text
            case ev.CallFinished(purpose=ev.Purpose.SUBCALL) if _is_blank(event):
                pass  # It failed, even if the trace ends before it says so.
            case ev.CallFinished(error=None):
                self._replies[without_attempt(event.id) if event.purpose is ev.Purpose.TURN else event.id] = event
                self._index_payment(event.id)
            case ev.CellFinished(success=True):
                self._succeeded_cells.add(event.id)
            case ev.SubcallsRequested():
                self.requested |= event.keys
                for call in event.keys:
                    self._index_number(call)
            case ev.SubcallsAnswered():
                self._outcomes |= event.values
                self._index_payment(event.id)
            case ev.SubcallFailed():
                self._outcomes[event.id] = error = SubcallError(event.error, kind=event.failure)
                for affected in (event.id, *lineage(event.id)) if event.failure.is_outage else ():
                    self._outages.setdefault(affected, Failure.of(error))
            case ev.ToolCalled(parent=str(cell)):
                self._tool_calls[cell].add(content_key(event.name, event.args, event.kwargs), event)
                self._index_payment(event.id)
            case ev.StepFinished(answer=str(), parent=str(turn)):
                self._answering_turns[turn.rpartition(".")[0]] = turn
                if event.stop_reason is StopReason.FORCED:
                    self._forced_turns.add(turn)
            case ev.StepFinished(stop_reason=None, usage=Usage() as usage):
                self.usage_at[event.id] = usage
            case ev.HistoryCompacted():
                self.compactions[event.turn] = event

    def _index_number(self, id: str) -> None:
        prefix = id.rstrip("0123456789")
        if 0 < len(id) - len(prefix) < 10:
            self._last_numbers[prefix] = max(self.last_number(prefix), int(id[len(prefix) :]))

    def _index_payment(self, id: str) -> None:
        for ancestor in (*lineage(id), id):
            run, place = place_of(ancestor)
            self._last_paying_cells[run] = max(self._last_paying_cells.get(run, place), place)


def turn_of_notes(call: str) -> str:
    """Give the turn before which a call for notes was made."""
    return without_attempt(call.rpartition(".")[0])


def as_reply(call: ev.CallFinished) -> Reply:
    """Give the reply that a call's event recorded."""
    used = call.usage
    return Reply(call.text, used.input_tokens, used.output_tokens, used.cost_usd, call.truncated, call.reasoning)


def _is_blank(call: ev.CallFinished) -> bool:
    return is_blank(as_reply(call))
