"""What a trace already holds, so that a run which goes over the same ground need not buy it again."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

from rlmenv.errors import ConfigError, SubcallError
from rlmenv.text import one_line
from rlmenv.trace import events as ev
from rlmenv.trace.ids import SET_ASIDE, lineage, place_of, without_attempt
from rlmenv.types import StopReason, Usage

BATCH_LIMIT = "max_children_per_batch exceeded"

_SANDBOX_FAILURES = (
    "TimeoutError:", "MemoryError", "Crash:", "PermissionError:", "FileNotFoundError:", "OSError:",
    "BlockingIOError:", "ModuleNotFoundError:",
)  # fmt: skip


def content_key(text: str, *details: Any) -> str:
    """The hash by which a request is matched with its record. It is part of the file format."""
    digest = hashlib.sha256(json.dumps(details).encode() if details else b"[]")
    digest.update(text.encode("utf-8", "surrogatepass"))
    return digest.hexdigest()[:32]


class Recall:
    """Turns are found by id, never by their prompt. Sub-calls and tool calls are found by content within their cell.

    Attributes:
        traced: Whether there is a trace at all. An untraced run hashes nothing.
        outcomes: What each sub-call gave its cell: a value or a `SubcallError`.
        requested: Every sub-call that a cell asked for, whether or not it has an outcome.
        notes: The summary that was written before a turn, by that turn.
    """

    def __init__(self, events: Iterable[ev.Event] | None = None) -> None:
        self.traced = events is not None
        self.outcomes: dict[str, Any] = {}
        self.requested: set[str] = set()
        self.notes: dict[str, str] = {}
        self.runs: dict[str, ev.RunStarted] = {}
        self.compactions: dict[str, ev.HistoryCompacted] = {}
        self._replies: dict[str, ev.CallFinished] = {}
        self._spent: defaultdict[str, Usage] = defaultdict(Usage)
        self._known_costs: defaultdict[str, float] = defaultdict(float)
        self._unclaimed: defaultdict[str, defaultdict[str, deque[str]]] = defaultdict(lambda: defaultdict(deque))
        self._tools: dict[str, defaultdict[str, deque[ev.ToolCalled]]] = {}
        self._numbers: dict[str, int] = {}
        self._asked: set[str] = set()
        self._answering_turns: dict[str, str] = {}
        self._forced_turns: set[str] = set()
        self._succeeded: set[str] = set()
        self._last_purchases: dict[str, tuple[int, int]] = {}
        for event in events or ():
            self._learn(event)
        for by_key in self._unclaimed.values():
            for key, ids in by_key.items():
                by_key[key] = deque(sorted(ids, key=lambda call: (len(call), call)))
        self._retried = set(self._worth_retrying())
        self._replies = {call: reply for call, reply in self._replies.items() if not self._was_refused(reply)}

    def reply(self, call: str) -> ev.CallFinished | None:
        return self._replies.get(call)

    def spent(self, run: str) -> Usage:
        """What the run and its descendants have used so far."""
        return self._spent.get(run, Usage())

    def known_cost(self, run: str) -> float:
        """Its dollars, leaving out calls whose price is unknown."""
        return self._known_costs.get(run, 0.0)

    def children(self, run: str) -> int:
        return sum(other.startswith(f"{run}.") for other in self.runs)

    def last_number(self, prefix: str) -> int:
        """The highest number that follows `prefix` in an id. New calls are numbered from there."""
        return self._numbers.get(prefix, 0)

    def claim(self, cell: str, key: str) -> str | None:
        """The id under which the cell made this sub-call before. Threads may ask in another order each time."""
        ids = self._unclaimed[cell].get(key) if cell in self._unclaimed else None
        return ids.popleft() if ids else None

    def unclaimed(self, cell: str) -> list[str]:
        """The sub-calls and tool calls that were answered before, and that the cell has not made this time."""
        ids = (call for calls in self._unclaimed.get(cell, {}).values() for call in calls if call in self.outcomes)
        tools = [call.id for calls in self._tools.get(cell, {}).values() for call in calls]
        return [call for call in ids if not isinstance(self.outcomes[call], SubcallError)] + tools

    def settled(self, calls: Iterable[str]) -> dict[str, Any]:
        """The outcomes that a resume keeps, of these sub-calls."""
        return {call: self.outcomes[call] for call in calls if call in self.outcomes and call not in self._retried}

    def tool_result(self, cell: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> ev.ToolCalled | None:
        calls = self._tools[cell].get(content_key(name, args, kwargs)) if cell in self._tools else None
        return calls.popleft() if calls else None

    def require_rebuilt(self, cell: str, exception: str | None) -> None:
        """Raise if the sandbox has stopped a cell that once succeeded: later turns would build on work not done."""
        if exception is not None and exception.startswith(_SANDBOX_FAILURES) and cell in self._succeeded:
            raise ConfigError(
                f"The REPL cannot be rebuilt: the cell {cell} succeeded when it was recorded, and now ends with "
                f"{one_line(exception, 300)!r}. Resume with the limits, readable paths and packages that the run had."
            )

    def set_aside_answer(self, cell: str, values: Mapping[str, Any]) -> ev.TurnSetAside | None:
        """If a retry has changed what `cell` gets, forget the later turn that answered in view of what it got then."""
        turn = self._answering_turns.get(place_of(cell)[0])
        if turn is None or cell.startswith(f"{turn}."):
            return None
        retried = self.requested.intersection(values)
        changed = any(call not in self.outcomes or self.outcomes[call] != values[call] for call in retried)
        return self._set_aside(turn) if changed else None

    def set_aside_forced(self, turn: str) -> ev.TurnSetAside | None:
        """Forget `turn` if it was a guess, demanded when the turns had run out. The run now has more."""
        return self._set_aside(turn) if turn in self._forced_turns else None

    def set_aside_blanks(self, turn: str) -> list[ev.TurnSetAside]:
        """Forget `turn` if it is blank, with the run's later turns, unless one of those wrote something."""
        if turn not in self._replies or not _is_blank(self._replies[turn]):
            return []
        prefix, _, number = turn.rpartition("t")
        later = list(takewhile(self._asked.__contains__, (f"{prefix}t{each}" for each in count(int(number)))))
        if not all(_is_blank(self._replies[other]) for other in later if other in self._replies):
            return []
        return [self._set_aside(other) for other in later]

    def _was_refused(self, reply: ev.CallFinished) -> bool:
        """Whether it ended in a failed sub-call, as one of the wrong type does. A retry must not get it again."""
        return isinstance(self.outcomes.get(without_attempt(reply.id)), SubcallError)

    def _set_aside(self, turn: str) -> ev.TurnSetAside:
        run = turn.rpartition(".")[0]
        self._answering_turns.pop(run, None)
        self._replies.pop(turn, None)
        for cell in {*self._unclaimed, *self._tools, *self._succeeded}:
            if cell.startswith(f"{turn}."):
                self._unclaimed.pop(cell, None)
                self._tools.pop(cell, None)
                self._succeeded.discard(cell)
        return ev.TurnSetAside(id=turn, parent=run)

    def _worth_retrying(self) -> Iterator[str]:
        """Failures, and the children that went on from one, unless a later cell paid for what a retry would waste."""
        for call, outcome in self.outcomes.items():
            if isinstance(outcome, SubcallError) and BATCH_LIMIT not in outcome:
                for affected in (call, *(run for run in lineage(call) if run in self.runs)):
                    run, place = place_of(affected.rpartition(".")[0])
                    if self._last_purchases.get(run, place) > place:
                        break
                    yield affected

    def _learn(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallFinished):
            for run in lineage(event.id):
                self._spent[run] += event.usage
                self._known_costs[run] += event.usage.cost_usd or 0.0
        if SET_ASIDE in event.id:
            return
        self._count(event.id)
        match event:
            case ev.RunStarted():
                self.runs[event.id] = event
            case ev.CallStarted(purpose=ev.Purpose.TURN):
                self._asked.add(event.id)
            case ev.CallFinished(error=None, purpose=ev.Purpose.SUMMARY):
                self.notes[without_attempt(event.id.rpartition(".")[0])] = event.text
            case ev.CallFinished(purpose=ev.Purpose.SUBCALL) if _is_blank(event):
                pass  # It failed, even if the trace ends before it says so.
            case ev.CallFinished(error=None):
                self._replies[without_attempt(event.id) if event.purpose is ev.Purpose.TURN else event.id] = event
                self._note_purchase(event.id)
            case ev.CellFinished(success=True):
                self._succeeded.add(event.id)
            case ev.SubcallsRequested():
                for call, key in event.keys.items():
                    self._count(call)
                    self.requested.add(call)
                    self._unclaimed[event.id][key].append(call)
            case ev.SubcallsAnswered():
                self.outcomes |= event.values
                self._note_purchase(event.id)
            case ev.SubcallFailed():
                self.outcomes[event.id] = SubcallError(event.error)
            case ev.ToolCalled(parent=str(cell)):
                key = content_key(event.name, event.args, event.kwargs)
                self._tools.setdefault(cell, defaultdict(deque))[key].append(event)
                self._note_purchase(event.id)
            case ev.StepFinished(answer=str(), parent=str(turn)):
                self._answering_turns[turn.rpartition(".")[0]] = turn
                if event.stop_reason is StopReason.FORCED:
                    self._forced_turns.add(turn)
            case ev.HistoryCompacted():
                self.compactions[event.turn] = event

    def _count(self, id: str) -> None:
        prefix = id.rstrip("0123456789")
        if 0 < len(id) - len(prefix) < 10:
            self._numbers[prefix] = max(self.last_number(prefix), int(id[len(prefix) :]))

    def _note_purchase(self, id: str) -> None:
        for ancestor in (*lineage(id), id):
            run, place = place_of(ancestor)
            self._last_purchases[run] = max(self._last_purchases.get(run, place), place)


def _is_blank(reply: ev.CallFinished) -> bool:
    """Whether the model reached its token limit before it wrote anything, as one that thinks at length does."""
    return reply.truncated and not reply.text.strip()
