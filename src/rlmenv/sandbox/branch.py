"""One worker as the host sees it: how it starts, forks, is replaced by its checkpoint, and ends."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from rlmenv.errors import SandboxError
from rlmenv.sandbox import descriptors, groups, launcher
from rlmenv.sandbox.connection import Connection, WorkerLostError
from rlmenv.sandbox.family import FIRST_BRANCH, Family
from rlmenv.sandbox.frames import WAKE_UP
from rlmenv.sandbox.launcher import Forker
from rlmenv.sandbox.options import SandboxOptions

if TYPE_CHECKING:
    from rlmenv.sandbox.frames import Message

_START_TIMEOUT_S = 120.0
_REPLY_TIMEOUT_S = 30.0

_branches: weakref.WeakSet[Branch] = weakref.WeakSet()


class Branch:
    """Two sockets lead to it. The worker talks on `connection`; its checkpoint waits on the other for a new one."""

    def __init__(self, channel: socket.socket, control: socket.socket) -> None:
        self.connection = Connection(channel)
        self._control = control
        self._family: Family | None = None
        self._number = FIRST_BRANCH
        self._folder = ""  # Where a first worker keeps its files if it gets no private volume.
        self.pid = 0
        self.closed = False
        self._busy = False
        self._lock = threading.RLock()
        _branches.add(self)

    @classmethod
    def spawn(cls, forker: Forker, options: SandboxOptions) -> Branch:
        """Ask for a family's first worker. It confines itself, and then waits for `begin`."""
        branch = cls._connect(lambda fds: forker.request(("spawn",), fds))
        branch._folder = os.path.join(tempfile.gettempdir(), f"rlmenv-{os.urandom(8).hex()}")
        branch.connection.send({"op": "confine", "options": vars(options), "folder": branch._folder})
        return branch

    async def begin(self, details: Message, extension: str | None) -> Message:
        """Give a spawned worker its episode. Its greeting is trusted, because no cell has run yet."""
        try:
            self.connection.send({"op": "begin", **details})
            hello = await self._greeting(_START_TIMEOUT_S)
        except BaseException:
            self.close()
            groups.remove_folder(self._folder)
            raise
        self._family = Family(self.pid, self._folder if hello["uses_folder"] else None, extension)
        return hello

    async def fork(self) -> Branch:
        """Fork the worker, which must be waiting for a command."""
        assert self._family is not None
        number, unused = self._family.add_branch(self._number)
        child = None
        try:
            child = self._connect(
                lambda fds: self.connection.send_with_files({"op": "fork", "branch": number, "unused": unused}, fds)
            )
            child._family, child._number = self._family, number
            await child._greeting(_REPLY_TIMEOUT_S)
        except BaseException:
            if child is None:
                self._family.end_branch(number, 0)
            else:
                child.close()
            raise
        return child

    async def expect(self, op: str) -> Message:
        return await self.connection.expect(op, _REPLY_TIMEOUT_S)

    def interrupt(self) -> None:
        """Stop the running cell. An exception would leave its subprocesses running, so then the worker goes too."""
        assert self._family is not None
        if self._family.has_subprocesses(self._number, self.pid):
            self.connection.hang_up()
        else:
            self._family.signal(self.pid, signal.SIGUSR1)

    def kill_worker(self) -> None:
        if self._family is not None:
            self._family.kill_worker(self._number, self.pid)
        self.pid = 0
        self.connection.hang_up()

    async def wake_checkpoint(self, oldest: int, epoch: int) -> Message:
        """Once the worker is killed, replace it with a checkpoint from epoch `oldest` or later."""
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            self.connection.close()
            self.connection = Connection(ours)
            try:
                descriptors.send(self._control, WAKE_UP.pack(oldest, epoch), [theirs.fileno()])
            except OSError:
                raise WorkerLostError("it has no checkpoint") from None
        return await self._greeting(_REPLY_TIMEOUT_S)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the sockets open, even if another thread calls `close`, while an event loop may be watching them."""
        with self._lock:
            if self.closed:
                raise SandboxError("The sandbox is closed.")
            if self._busy:
                raise SandboxError("The sandbox is still running a step. Wait for it, or use a fork.")
            self._busy = True
        try:
            yield
        finally:
            with self._lock:
                self._busy = False
                if self.closed:
                    self._close_sockets()

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
            if self._family is not None:
                self._family.end_branch(self._number, self.pid)
            self.connection.hang_up()
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            if not self._busy:
                self._close_sockets()

    @classmethod
    def _connect(cls, deliver: Callable[[list[int]], Any]) -> Branch:
        """Make a new worker's files (channel, control, stdout and stderr) and hand them over."""
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            sockets, fds = [], []
            for _ in ("channel", "control"):
                near, far = socket.socketpair()
                sockets.append(ours.enter_context(near))
                fds.append(theirs.enter_context(far).fileno())
            for _ in ("stdout", "stderr"):
                fds.append(launcher.anonymous_file())
                theirs.callback(os.close, fds[-1])
            deliver(fds)
            ours.pop_all()
        sockets[1].setblocking(False)
        return cls(*sockets)

    async def _greeting(self, timeout_s: float) -> Message:
        hello = await self.connection.expect("hello", timeout_s)
        if "error" in hello:
            raise SandboxError(" ".join(str(hello["error"])[:1000].split()))
        if not isinstance(hello.get("pid"), int):
            raise WorkerLostError("it sent a malformed greeting")
        self.pid = hello["pid"]
        return hello

    def _close_sockets(self) -> None:
        self.connection.close()
        self._control.close()
        _branches.discard(self)


def _abandon_branches() -> None:
    """A fork of the host must neither use its parent's sandboxes nor end them."""
    for branch in list(_branches):
        branch.closed, branch._lock = True, threading.RLock()
        branch._close_sockets()


os.register_at_fork(after_in_child=_abandon_branches)
