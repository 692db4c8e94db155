"""Make one run of a trace that was resumed. A resume appends, so it repeats or overrules some earlier events."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from rlmenv.trace import events as ev
from rlmenv.trace.events import SET_ASIDE

_REPEATED = (ev.RunStarted, ev.CellStarted, ev.CellFinished, ev.StepFinished, ev.HistoryCompacted)


def merge_attempts(events: list[ev.Event]) -> list[ev.Event]:
    """The events with each run, cell and call once under its id."""
    starts = [index for index, event in enumerate(events) if isinstance(event, ev.Resumed)]
    merged = events[: starts[0]] if starts else events
    for attempt, (start, end) in enumerate(pairwise([*starts, len(events)]), 1):
        later = events[start:end]
        merged = _without_repeats([*_still_standing(merged, later, f"{SET_ASIDE}{attempt}"), *later])
    return merged


def _still_standing(earlier: list[ev.Event], later: list[ev.Event], mark: str) -> Iterator[ev.Event]:
    reopened = {event.id for event in later if isinstance(event, ev.RunStarted)}
    called = {event.id for event in later if isinstance(event, ev.CallStarted)}
    retried = {call for event in later if isinstance(event, ev.SubcallsRequested) for call in event.keys}
    changed = {call.rpartition(".")[0] for call in retried}
    turns = [event.id for event in later if isinstance(event, ev.TurnSetAside)]
    for event in earlier:
        if turn := next((turn for turn in turns if f"{event.id}.".startswith(f"{turn}.")), None):
            parent = event.parent and event.parent.replace(turn, turn + mark, 1)
            yield replace(event, id=event.id.replace(turn, turn + mark, 1), parent=parent)
        elif isinstance(event, ev.CallStarted | ev.CallFinished) and event.id in called:
            yield replace(event, id=event.id + mark)
        elif isinstance(event, ev.SubcallsRequested) and not retried.isdisjoint(event.keys):
            keys = {call: key for call, key in event.keys.items() if call not in retried}
            yield replace(event, count=len(keys), keys=keys)
        elif isinstance(event, ev.SubcallsAnswered) and not retried.isdisjoint(event.values):
            yield replace(event, values={call: value for call, value in event.values.items() if call not in retried})
        elif not _is_overruled(event, reopened, retried, changed):
            yield event


def _is_overruled(event: ev.Event, reopened: set[str], retried: set[str], changed: set[str]) -> bool:
    if isinstance(event, ev.CellFinished | ev.StepFinished):
        return event.id in changed or event.parent in reopened  # Only the step of giving up lies right under a run.
    if isinstance(event, ev.RunFinished):
        return event.id in reopened
    return isinstance(event, ev.SubcallFailed) and event.id in retried


def _without_repeats(events: list[ev.Event]) -> list[ev.Event]:
    """A repeated event keeps its first place and timing, and takes its latest content."""
    merged: dict[object, ev.Event] = {}
    for index, event in enumerate(events):
        key = (type(event), event.id, getattr(event, "turn", None)) if isinstance(event, _REPEATED) else index
        if (first := merged.get(key)) is not None:
            event = replace(
                event, **{name: getattr(first, name) for name in ("time", "duration_s") if hasattr(first, name)}
            )
        merged[key] = event
    return list(merged.values())
