"""This module supervises one running cell: it answers the cell's calls, and stops it when its time is up."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from rlmenv.sandbox.clock import StepClock
from rlmenv.sandbox.connection import WorkerLostError
from rlmenv.sandbox.guest.protocol import FrameError
from rlmenv.sandbox.worker_handle import WorkerHandle

if TYPE_CHECKING:
    from rlmenv.sandbox.guest.protocol import Message

CallHandler = Callable[[Any], Awaitable[Any]]

GRACE_S = 0.5
"""How long an interrupted cell has to end before its worker is killed."""
MAX_OPEN_CALLS = 4096
MAX_OPEN_CALL_BYTES = 2**30


class Step:
    """One run of a cell, as the host sees it."""

    def __init__(self, worker: WorkerHandle, limit_s: float, on_call: CallHandler | None) -> None:
        self._worker = worker
        self._on_call = on_call
        self._clock = StepClock(worker, limit_s)
        self._timer: asyncio.TimerHandle | None = None
        self._call_bytes: dict[asyncio.Task[None], int] = {}
        self._handler_error: BaseException | None = None
        self.timed_out = False

    async def last_message(self) -> Message:
        """Serve calls until the worker sends anything else, and return that. An error in `on_call` is raised first."""
        connection = self._worker.connection
        self._after(self._clock.until_next_reading(), self._check_clock)
        try:
            message = await connection.receive()
            while message["op"] == "call":
                self._begin_call(message)
                message = await connection.receive()
        except WorkerLostError:
            if self._handler_error is None:
                raise
        if self._handler_error is not None:
            raise self._handler_error
        return message

    async def finish(self) -> None:
        """Stop the clock, and cancel the calls that are still open."""
        if self._timer is not None:
            self._timer.cancel()
        if calls := list(self._call_bytes):
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)

    def _begin_call(self, message: Message) -> None:
        call_id = message.get("id")
        size = self._worker.connection.last_size
        if not isinstance(call_id, int):
            raise WorkerLostError("it sent a malformed call")
        if self._on_call is None:
            self._refuse(call_id, "This step has no handler for calls to the host.")
        elif self.timed_out:
            self._refuse(call_id, "This step is out of time.")
        elif len(self._call_bytes) >= MAX_OPEN_CALLS or size + sum(self._call_bytes.values()) > MAX_OPEN_CALL_BYTES:
            self._refuse(call_id, "Too many calls to the host, or too large ones, are open. Make fewer at a time.")
        elif self._handler_error is None:
            # The loop runs these three in order, so the clock sees what the handler does before it first waits.
            loop = asyncio.get_running_loop()
            loop.call_soon(self._clock.begin_checking)
            call = asyncio.create_task(self._answer(self._on_call, call_id, message.get("payload")))
            loop.call_soon(self._clock.begin_wait, call)
            self._call_bytes[call] = size
            call.add_done_callback(self._end_call)

    async def _answer(self, on_call: CallHandler, call_id: int, payload: Any) -> None:
        connection = self._worker.connection
        try:
            value = await on_call(payload)
            try:
                connection.send({"op": "reply", "id": call_id, "value": value})
            except FrameError as error:
                self._refuse(call_id, str(error))
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
                raise
            self._handler_error = self._handler_error or error
            connection.hang_up()

    def _refuse(self, call_id: int, reason: str) -> None:
        self._worker.connection.send({"op": "reply", "id": call_id, "error": reason})

    def _end_call(self, call: asyncio.Task[None]) -> None:
        self._clock.end_wait(call)
        del self._call_bytes[call]

    def _check_clock(self) -> None:
        if self._clock.read() > 0:
            self._after(self._clock.until_next_reading(), self._check_clock)
            return
        self.timed_out = True
        self._worker.interrupt()
        self._after(GRACE_S, self._worker.connection.hang_up)

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, action)
