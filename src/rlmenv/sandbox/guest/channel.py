"""The worker's end of its socket: commands come in, and any thread may call the host."""

from __future__ import annotations

import _socket
import _thread
import itertools
import os
from _queue import SimpleQueue

from rlmenv.sandbox import descriptors
from rlmenv.sandbox.frames import FrameReader, pack
from rlmenv.sandbox.guest import interrupts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rlmenv.sandbox.frames import Message

_READ_BYTES = 2**16
_NO_CELL = "The host can be called only while a cell runs, and not from a child process."


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._frames = FrameReader()
        self._files: list[int] = []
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

    def take_files(self) -> list[int]:
        files, self._files = self._files, []
        return files

    def allow_calls(self) -> None:
        self._accepts_calls = True

    def end_calls(self) -> None:
        with self._lock:
            self._accepts_calls = False
            for caller in list(self._callers.values()):
                caller.put({"error": "The cell ended before the host answered."})

    def call(self, payload: Any) -> Any:
        if not self._accepts_calls:
            raise RuntimeError(_NO_CELL)
        call_id = next(self._call_ids)
        frame = pack({"op": "call", "id": call_id, "payload": payload})
        mailbox: SimpleQueue[Message] = SimpleQueue()
        try:
            with interrupts.Deferred(), self._lock:  # Half a frame would garble all that follows.
                if not self._accepts_calls:
                    raise RuntimeError(_NO_CELL)
                if self._commands is None:
                    commands: SimpleQueue[Message] = SimpleQueue()
                    _thread.start_new_thread(self._dispatch, (commands,))
                    self._commands = commands
                self._callers[call_id] = mailbox
                self._socket.sendall(frame)
            reply = mailbox.get()
        finally:
            self._callers.pop(call_id, None)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self._accepts_calls = False
        self._socket.close()

    def _dispatch(self, commands: SimpleQueue[Message]) -> None:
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
            data, files = descriptors.receive(self._socket, _READ_BYTES)
            if not data:
                os._exit(0)
            self._frames.feed(data)
            self._files += files
        return message
