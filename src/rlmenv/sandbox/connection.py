"""This module sends and receives messages on the host's end of a worker's socket."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections import deque
from typing import TYPE_CHECKING

from rlmenv.sandbox.guest.protocol import FrameError, FrameReader, pack, send_fds

if TYPE_CHECKING:
    from rlmenv.sandbox.guest.protocol import Message

_READ_BYTES = 2**16
_MAX_UNSENT = 10_000  # A worker that calls and never reads must not fill the host's memory.
_PASSES_PER_TURN = 16  # A worker that never stops sending must not starve the loop.


class WorkerLostError(Exception):
    """The worker hung up, or sent something that it should not."""


class Connection:
    """The host's end of a worker's socket. Unlike an asyncio stream, it belongs to no event loop between calls."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._frames = FrameReader()
        self._unsent: deque[memoryview] = deque()
        self._wakeup: asyncio.Future[None] | None = None
        self._passes = 0

    def send(self, message: Message) -> None:
        """Send what fits now. The rest goes out while `receive` waits."""
        self._unsent.append(memoryview(pack(message)))
        self._flush()
        if len(self._unsent) > _MAX_UNSENT:
            self.hang_up()
        if self._unsent:
            self._wake()

    @property
    def last_size(self) -> int:
        """This is the size in bytes of the last message received."""
        return self._frames.last_size

    def send_with_fds(self, message: Message, fds: list[int]) -> None:
        """Send a short message that carries open files, when all earlier ones have gone."""
        if self._unsent:
            raise WorkerLostError("it is not reading its messages")
        send_fds(self._socket, pack(message), fds)

    async def receive(self) -> Message:
        """Wait for the next message. Raise `WorkerLostError` if the worker hangs up or sends a bad frame."""
        while True:
            self._passes += 1
            if self._passes > _PASSES_PER_TURN:
                self._passes = 0
                await asyncio.sleep(0)
            self._flush()
            try:
                if (message := self._frames.take()) is not None:
                    return message
                if not (data := self._socket.recv(_READ_BYTES)):
                    raise WorkerLostError("it closed its socket")
                self._frames.feed(data)
            except BlockingIOError:
                await self._until_ready()
            except (OSError, FrameError) as error:
                raise WorkerLostError(str(error)) from None

    async def expect(self, op: str, timeout_s: float) -> Message:
        """Send all that is unsent, and receive a message of this kind."""
        timer = asyncio.get_running_loop().call_later(timeout_s, self.hang_up)
        try:
            await self._drain()
            message = await self.receive()
        finally:
            timer.cancel()
        if message["op"] != op:
            raise WorkerLostError("it sent a message out of turn")
        return message

    def check_idle(self) -> None:
        """Raise `WorkerLostError` if there is anything to read: an idle worker says nothing unless it has failed."""
        try:
            self._socket.recv(1)
        except BlockingIOError:
            return
        except OSError:
            pass
        raise WorkerLostError("it ended between steps")

    def hang_up(self) -> None:
        """Make `receive` fail. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0])
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # The worker is gone, which `receive` reports.
            self._unsent.clear()

    async def _drain(self) -> None:
        while self._unsent:
            await self._until_ready(reading=False)
            self._flush()

    async def _until_ready(self, *, reading: bool = True) -> None:
        loop, fd, writing = asyncio.get_running_loop(), self._socket.fileno(), bool(self._unsent)
        self._passes = 0
        self._wakeup = loop.create_future()
        if reading:
            loop.add_reader(fd, self._wake)
        if writing:
            loop.add_writer(fd, self._wake)
        try:
            await self._wakeup
        finally:
            self._wakeup = None
            loop.remove_reader(fd)
            if writing:
                loop.remove_writer(fd)

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)
