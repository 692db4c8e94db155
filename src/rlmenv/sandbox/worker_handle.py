"""This module is the host's control over workers: how one starts, forks, is replaced by its checkpoint, and ends."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlmenv.errors import SandboxError
from rlmenv.sandbox import launcher
from rlmenv.sandbox.connection import Connection, WorkerLostError
from rlmenv.sandbox.guest import files, processes
from rlmenv.sandbox.guest.processes import FIRST_SANDBOX, checkpoint_tag, worker_tag
from rlmenv.sandbox.guest.protocol import WAKE_UP, receive_fds, send_fds
from rlmenv.sandbox.launcher import ForkServer
from rlmenv.sandbox.limits import SandboxOptions

if TYPE_CHECKING:
    from rlmenv.sandbox.guest.protocol import Message

_START_TIMEOUT_S = 120.0
_REPLY_TIMEOUT_S = 30.0
_MAX_SEARCHES = 20

_handles: weakref.WeakSet[WorkerHandle] = weakref.WeakSet()


class WorkerHandle:
    """The host's handle on one sandbox's worker and checkpoint.

    The worker talks on `connection`. The checkpoint waits on a control socket, and gets a new connection if it wakes.
    """

    def __init__(self, channel: socket.socket, control: socket.socket) -> None:
        self.connection = Connection(channel)
        self.pid = 0
        self.closed = False
        self._control = control
        self._group: ProcessGroup | None = None
        self._number = FIRST_SANDBOX
        self._folder = ""  # Where a group's first worker keeps its files if it gets no private volume.
        self._busy = False
        self._lock = threading.RLock()
        _handles.add(self)

    @classmethod
    def spawn(cls, server: ForkServer, options: SandboxOptions, inputs: Sequence[str] = ()) -> WorkerHandle:
        """Ask `server` for a new worker, which confines itself and then waits for `start`."""
        worker = cls._connect(lambda fds: server.request(("spawn",), fds))
        worker._folder = os.path.join(tempfile.gettempdir(), f"rlmenv-{os.urandom(8).hex()}")
        worker.connection.send({"op": "confine", "options": vars(options), "folder": worker._folder, "inputs": inputs})
        return worker

    async def start(self, details: Message, extension: str | None) -> Message:
        """Send a spawned worker its context and settings. Its `ready` message is trusted, as no cell has run yet."""
        try:
            self.connection.send({"op": "start", **details})
            ready = await self._expect_start(_START_TIMEOUT_S)
            volume = receive_fds(self._control, 1)[1][0] if details["share_volume"] else None
        except BaseException:
            self.close()
            processes.remove_folder(self._folder)
            raise
        self._group = ProcessGroup(self.pid, self._folder if ready["uses_folder"] else None, extension, volume)
        return ready

    def open_folder(self) -> int:
        """Return a new descriptor of this sandbox's working folder. Its group must have shared its volume."""
        assert self._group is not None and self._group.volume is not None
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        return os.open(files.folder_name(self._number), flags, dir_fd=self._group.volume)

    async def fork(self) -> WorkerHandle:
        """Fork the worker, which must be idle."""
        assert self._group is not None
        number, closed = self._group.add_sandbox(parent=self._number)
        command = {"op": "fork", "number": number, "closed": closed}
        child = None
        try:
            child = self._connect(lambda fds: self.connection.send_with_fds(command, fds))
            child._group, child._number = self._group, number
            await child._expect_start(_REPLY_TIMEOUT_S)
        except BaseException:
            if child is None:
                self._group.end_sandbox(number, 0)
            else:
                child.close()
            raise
        return child

    async def expect_idle(self) -> None:
        """Wait for the worker to say that it has made its checkpoint."""
        await self.connection.expect("idle", _REPLY_TIMEOUT_S)

    def processor_time(self) -> float:
        """Return the seconds that the worker's threads have run, without its subprocesses."""
        return processes.processor_time(self.pid)

    def is_running_code(self, *, count_worker: bool) -> bool:
        """Tell whether any of this sandbox's processes is busy at this moment."""
        assert self._group is not None
        found = self._group.processes_of(self._number)
        return any(processes.is_running(pid) for pid in found if count_worker or pid != self.pid)

    def interrupt(self) -> None:
        """Stop the running cell. An exception would leave its subprocesses running, so then the worker goes too."""
        assert self._group is not None
        if self._group.has_subprocesses(self._number, self.pid):
            self.connection.hang_up()
        else:
            self._group.signal(self.pid, signal.SIGUSR1)

    def kill(self) -> None:
        """Kill the worker and all that its cells started, but not its checkpoint."""
        if self._group is not None:
            self._group.kill_worker(self._number, self.pid)
        self.pid = 0
        self.connection.hang_up()

    async def wake_checkpoint(self, oldest: int, epoch: int) -> Message:
        """Replace the killed worker with a checkpoint from epoch `oldest` or later, and return its `ready` message."""
        assert self._group is not None
        self._group.resume()
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            self.connection.close()
            self.connection = Connection(ours)
            try:
                send_fds(self._control, WAKE_UP.pack(oldest, epoch), [theirs.fileno()])
            except OSError:
                raise WorkerLostError("it has no checkpoint") from None
        return self._note_pid(await self.connection.expect("ready", _REPLY_TIMEOUT_S))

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
        """End the worker and its checkpoint. Any thread may call this."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            if self._group is not None:
                self._group.end_sandbox(self._number, self.pid)
            self.connection.hang_up()
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            if not self._busy:
                self._close_sockets()

    @classmethod
    def _connect(cls, deliver: Callable[[list[int]], Any]) -> WorkerHandle:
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

    async def _expect_start(self, timeout_s: float) -> Message:
        ready = await self.connection.expect("ready", timeout_s)
        if "error" in ready:
            raise SandboxError(" ".join(str(ready["error"])[:1000].split()))
        return self._note_pid(ready)

    def _note_pid(self, ready: Message) -> Message:
        if not isinstance(ready.get("pid"), int):
            raise WorkerLostError("it did not report its pid")
        self.pid = ready["pid"]
        return ready

    def _close_sockets(self) -> None:
        self.connection.close()
        self._control.close()
        _handles.discard(self)


class ProcessGroup:
    """The processes of a sandbox and its forks, which share their limits and a scratch volume.

    Each sandbox has a number in the group, and the group ends with its last sandbox.
    """

    def __init__(self, leader: int, folder: str | None, extension: str | None, volume: int | None) -> None:
        self.volume = volume
        self._id = leader
        self._started = processes.start_time(leader)
        self._folder = folder
        self._numbers = itertools.count(FIRST_SANDBOX + 1)
        self._live = {FIRST_SANDBOX}
        self._parents: set[int] = set()
        self._unused_folders: list[int] = []
        self._lock = threading.RLock()  # A finalizer may close one sandbox in the middle of closing another.
        launcher.watch(extension, self._id, self._started, folder)

    def add_sandbox(self, parent: int) -> tuple[int, list[int]]:
        """Return a number for a new fork, and the numbers of closed sandboxes whose scratch folders can go."""
        with self._lock:
            if parent not in self._live:
                raise SandboxError("The sandbox is closed.")
            number = next(self._numbers)
            self._live.add(number)
            self._parents.add(parent)
            unused, self._unused_folders = self._unused_folders, []
            return number, unused

    def signal(self, pid: int, signum: int) -> None:
        """Signal a process by the pid that it reported, which is believed only if it is in the group."""
        if processes.is_member(pid, self._id):
            with contextlib.suppress(OSError):
                os.kill(pid, signum)

    def processes_of(self, number: int) -> list[int]:
        """List the processes that belong to no other sandbox of the group."""
        with self._lock:
            others = [tag(other) for other in self._live - {number} for tag in (worker_tag, checkpoint_tag)]
        return processes.find_others(self._id, others)

    def resume(self) -> None:
        """Undo a `SIGSTOP` that a cell sent to its whole group, which no checkpoint can block."""
        processes.signal_group(self._id, self._started, signal.SIGCONT)

    def has_subprocesses(self, number: int, worker: int) -> bool:
        return any(pid != worker for pid in processes.find_tagged(self._id, [worker_tag(number)]))

    def kill_worker(self, number: int, worker: int) -> None:
        with self._lock:
            if number in self._live:
                self._kill(worker, [worker_tag(number)])

    def end_sandbox(self, number: int, worker: int) -> None:
        with self._lock:
            self._live.discard(number)
            if not self._live:
                processes.end_group(self._id, self._started, self._folder)
                launcher.unwatch(self._id, self._started, self._folder)
                if self.volume is not None:
                    os.close(self.volume)
                    self.volume = None
                return
            self._kill(worker, [worker_tag(number), checkpoint_tag(number)])
            if number not in self._parents:  # Forks may hold absolute paths into their parent's folder.
                self._unused_folders.append(number)

    def _kill(self, worker: int, tags: Collection[int]) -> None:
        """Stop every process before killing any, or a fork loop would refill the slots that are freed."""
        stopped: set[int] = set()
        found = {worker, *processes.find_tagged(self._id, tags)}
        for _ in range(_MAX_SEARCHES):
            for pid in found:
                self.signal(pid, signal.SIGSTOP)
            stopped |= found
            if not (found := set(processes.find_tagged(self._id, tags)) - stopped):
                break
        for pid in stopped | found:
            self.signal(pid, signal.SIGKILL)


@dataclass(frozen=True)
class _Preforked:
    server: ForkServer
    options: SandboxOptions
    worker: WorkerHandle

    def suits(self, server: ForkServer, options: SandboxOptions) -> bool:
        return self.server is server and self.options == options


_preforked: _Preforked | None = None
_prefork_lock = threading.RLock()


def prefork(server: ForkServer, options: SandboxOptions) -> None:
    """Spawn one worker ahead of time for the next sandbox, which is likely to resemble the last.

    Forking and confining are most of the time that a sandbox takes to open.
    """
    global _preforked
    if options.readable_paths:  # Access is granted to the files as they are when a worker is confined.
        return
    with _prefork_lock, contextlib.suppress(OSError):
        if _preforked is not None and _preforked.suits(server, options):  # Several sandboxes opened at once.
            return
        discard_preforked()
        server.on_close = discard_preforked  # The worker would keep an evicted context in memory.
        _preforked = _Preforked(server, options, WorkerHandle.spawn(server, options))


def take_or_spawn(server: ForkServer, options: SandboxOptions) -> WorkerHandle:
    """Return the preforked worker if it came from `server` with these options, or else a new one."""
    global _preforked
    with _prefork_lock:
        if (preforked := _preforked) is not None and preforked.suits(server, options):
            _preforked = None
            return preforked.worker
    return WorkerHandle.spawn(server, options)


def discard_preforked() -> None:
    global _preforked
    with _prefork_lock:
        preforked, _preforked = _preforked, None
    if preforked is not None:
        preforked.worker.close()


def _reset_after_fork() -> None:
    """A fork of the host must neither use its parent's workers nor end them."""
    global _preforked, _prefork_lock
    for worker in list(_handles):
        worker.closed, worker._lock = True, threading.RLock()
        worker._close_sockets()
    _preforked, _prefork_lock = None, threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)
