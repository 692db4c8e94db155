"""This module is how a worker and the host reach each other: messages on a socket, and a signal that stops a cell."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import itertools
import os
from _queue import SimpleQueue

from rlmenv.sandbox.guest.protocol import FrameReader, pack, receive_fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rlmenv.sandbox.guest.protocol import Message

_READ_BYTES = 2**16
_NO_CELL = "The host can be called only while a cell runs, and not from a child process."


class Channel:
    """The worker's end of its socket. Commands come in, and any thread of a running cell may call the host."""

    def __init__(self, fd: int) -> None:
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._frames = FrameReader()
        self._fds: list[int] = []
        self._lock = _thread.allocate_lock()
        self._call_ids = itertools.count()
        self._callers: dict[int, SimpleQueue[Message]] = {}
        self._accepts_calls = False
        self._commands: SimpleQueue[Message] | None = None  # Set once a thread has taken over the reading.

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        self.send_frame(pack(message))

    def send_frame(self, frame: bytes) -> None:
        with self._lock:
            self._socket.sendall(frame)

    def next_command(self) -> Message:
        return self._read() if self._commands is None else self._commands.get()

    def take_fds(self) -> list[int]:
        """Return the descriptors that have come with commands since the last call."""
        fds, self._fds = self._fds, []
        return fds

    def allow_calls(self) -> None:
        self._accepts_calls = True

    def end_calls(self) -> None:
        """Refuse new calls, and fail those that still wait for a reply."""
        with self._lock:
            self._accepts_calls = False
            for caller in list(self._callers.values()):
                caller.put({"error": "The cell ended before the host answered."})

    def call(self, payload: Any) -> Any:
        """Send `payload` to the host's `on_call`, and wait for what it returns."""
        if not self._accepts_calls:
            raise RuntimeError(_NO_CELL)
        call_id = next(self._call_ids)
        frame = pack({"op": "call", "id": call_id, "payload": payload})
        replies: SimpleQueue[Message] = SimpleQueue()
        try:
            with DeferredInterrupt(), self._lock:  # Half a frame would garble all that follows.
                if not self._accepts_calls:
                    raise RuntimeError(_NO_CELL)
                if self._commands is None:
                    commands: SimpleQueue[Message] = SimpleQueue()
                    _thread.start_new_thread(self._dispatch, (commands,))
                    self._commands = commands
                self._callers[call_id] = replies
                self._socket.sendall(frame)
            reply = replies.get()
        finally:
            self._callers.pop(call_id, None)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._accepts_calls = False
        self._socket.close()

    def _dispatch(self, commands: SimpleQueue[Message]) -> None:
        """From the first call on, one thread reads the socket and passes each reply to its caller."""
        try:
            while True:
                message = self._read()
                if message["op"] != "reply":
                    commands.put(message)
                elif (caller := self._callers.get(message["id"])) is not None:
                    caller.put(message)
        finally:
            os._exit(1)

    def _read(self) -> Message:
        while (message := self._frames.take()) is None:
            data, fds = receive_fds(self._socket, _READ_BYTES)
            if not data:
                os._exit(0)
            self._frames.feed(data)
            self._fds += fds
        return message


class StepTimeout(BaseException):
    """This is raised in a cell that is out of time. `except Exception` does not catch it."""


class _Interrupt:
    thread = 0
    enabled = False
    received = False


def enable_interrupt() -> None:
    """Let the host's signal raise `StepTimeout` in this thread. Outside a cell it must raise nothing."""
    _signal.signal(_signal.SIGUSR1, _on_interrupt)  # An earlier cell may have replaced the handler.
    _Interrupt.thread, _Interrupt.received, _Interrupt.enabled = _thread.get_ident(), False, True


def disable_interrupt() -> bool:
    """Stop the host's signal from raising, and return whether it came."""
    _Interrupt.enabled = False
    return _Interrupt.received


class DeferredInterrupt:
    """A context manager that holds the host's interrupt back until the end of its block."""

    def __enter__(self) -> None:
        self._holding = _Interrupt.enabled and _thread.get_ident() == _Interrupt.thread
        if self._holding:
            _Interrupt.enabled = False

    def __exit__(self, *_: object) -> None:
        if self._holding:
            _Interrupt.enabled = True
            if _Interrupt.received:
                raise StepTimeout


def _on_interrupt(*_: object) -> None:
    _Interrupt.received = True
    if _Interrupt.enabled:
        raise StepTimeout
