"""A run's events, put back together as its steps and its turns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rlmenv.trace import events as ev
from rlmenv.trace.events import SET_ASIDE, place_of
from rlmenv.types import StopReason


@dataclass(frozen=True)
class Step:
    """One action and what came of it. It has no `code` if it is an answer in prose, or the end of a run with none."""

    outcome: ev.StepFinished
    code: str = ""
    stdout: str = ""
    stderr: str = ""
    success: bool = True
    duration_s: float = 0.0
    dropped: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return self.outcome.id


def steps_by_run(events: Iterable[ev.Event]) -> dict[str, list[Step]]:
    """Give each run's steps in order, up to its last or to an unfinished cell. A resume may end a run sooner."""
    standing = [event for event in events if SET_ASIDE not in event.id]
    codes = {event.id: event.code for event in standing if isinstance(event, ev.CellStarted)}
    cells = {event.id: event for event in standing if isinstance(event, ev.CellFinished)}
    outcomes = {event.id: event for event in standing if isinstance(event, ev.StepFinished)}
    steps: dict[str, list[Step]] = {}
    over = set()
    for id in sorted(codes.keys() | outcomes.keys(), key=lambda id: (id.endswith(".end"), place_of(id))):
        run = place_of(id)[0] or id.removesuffix(".end")
        if id in outcomes and outcomes[id].stop_reason is StopReason.TIMEOUT:  # It may have interrupted a step.
            steps.setdefault(run, []).append(Step(outcomes[id]))
        elif id not in outcomes or (id in codes and id not in cells):
            over.add(run)
        elif run not in over:
            steps.setdefault(run, []).append(_step(outcomes[id], codes.get(id, ""), cells.get(id)))
            if outcomes[id].stop_reason is not None:
                over.add(run)
    return steps


def _step(outcome: ev.StepFinished, code: str, cell: ev.CellFinished | None) -> Step:
    if cell is None:
        return Step(outcome)
    return Step(outcome, code, cell.stdout, cell.stderr, cell.success, cell.duration_s, cell.dropped)


def turns_of(run: str, events: list[ev.Event]) -> Iterator[tuple[ev.CallStarted, ev.CallFinished | None]]:
    """Yield a run's turns in order, each with its reply if it got one."""
    replies = {event.id: event for event in events if isinstance(event, ev.CallFinished) and event.error is None}
    for call in (event for event in events if isinstance(event, ev.CallStarted) and event.parent == run):
        if call.purpose is ev.Purpose.TURN and SET_ASIDE not in call.id:
            yield call, replies.get(call.id)
