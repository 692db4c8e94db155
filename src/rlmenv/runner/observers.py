"""Turn a run's events into `child_traces`, and hand them to users' callbacks."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import call_user
from rlmenv.rlm.run import ChildTrace
from rlmenv.trace.events import PREVIEW_CHARACTERS, Event, RunFinished, RunStarted

_FLUSH_WAIT_S = 2.0

_log = logging.getLogger("rlmenv")


@dataclass(frozen=True)
class EventCallbacks:
    """Users' callbacks, sync or async. They only watch: one that raises is logged, and one that hangs is left."""

    on_subcall_start: Callable[[int, str, str], Any] | None = None
    on_subcall_complete: Callable[[int, str, float, str | None], Any] | None = None
    on_event: Callable[[Event], Any] | None = None


class Observer:
    """An event sink. Callbacks run one at a time, in the order of the events, beside the run."""

    def __init__(self, callbacks: EventCallbacks) -> None:
        self.child_traces: list[ChildTrace] = []
        self._callbacks = callbacks
        self._running: dict[str, RunStarted] = {}
        self._pending: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
        self._delivery: asyncio.Task[None] | None = None

    def __call__(self, event: Event) -> None:
        self._notify(self._callbacks.on_event, event)
        if isinstance(event, RunStarted) and event.parent is not None:
            self._running[event.id] = event
            self._notify(self._callbacks.on_subcall_start, event.depth, event.model, event.preview)
        elif isinstance(event, RunFinished) and (start := self._running.pop(event.id, None)):
            self.child_traces.append(_child_trace(start, event))
            self._notify(self._callbacks.on_subcall_complete, event.depth, start.model, event.duration_s, event.error)

    async def flush(self) -> None:
        """Wait for the callbacks for as long as they make progress."""
        backlog = None
        while self._delivery is not None and backlog != len(self._pending):
            backlog = len(self._pending)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._delivery), _FLUSH_WAIT_S)

    def _notify(self, callback: Callable[..., Any] | None, *args: Any) -> None:
        if callback is not None:
            self._pending.append((callback, args))
            self._delivery = self._delivery or asyncio.create_task(self._deliver())

    async def _deliver(self) -> None:
        try:
            while self._pending:
                callback, args = self._pending.popleft()
                try:
                    await call_user(callback, *args)
                except Exception:
                    _log.exception("The callback %r raised. The run goes on.", callback)
        finally:
            self._delivery = None


def child_traces_in(events: Iterable[Event], run: str) -> list[ChildTrace]:
    """Find the descendants of `run` in a trace, where a resumed run finds those that ended before it was resumed."""
    below = [event for event in events if event.id.startswith(f"{run}.")]
    starts = {event.id: event for event in below if isinstance(event, RunStarted)}
    return [_child_trace(starts[end.id], end) for end in below if isinstance(end, RunFinished) and end.id in starts]


def _child_trace(start: RunStarted, end: RunFinished) -> ChildTrace:
    answer = end.final_answer and end.final_answer[:PREVIEW_CHARACTERS]
    return ChildTrace(end.depth, end.duration_s, start.preview, answer, end.error)
