"""This module keeps a worker's checkpoint: a sleeping copy of the process, which takes over if a step is undone."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import gc
import os
import random
import resource
import select
import sys

from rlmenv.sandbox.guest import files, processes
from rlmenv.sandbox.guest.protocol import WAKE_UP, close_fds, receive_fds, send_fds

_ALL_SIGNALS = tuple(_signal.valid_signals())
_LIMITS_WITH_A_RESERVE = (resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE)
_get_random_state, _set_random_state = random.getstate, random.setstate  # A cell may patch `random`.


class Checkpointer:
    """The maker of one sandbox's checkpoints. Each one waits on the control socket until it is woken or replaced."""

    def __init__(self, control_fd: int, number: int) -> None:
        self._control = _socket.socket(fileno=control_fd)
        self._control.setblocking(False)
        self.number = number
        """The sandbox's number in its process group."""
        self.epoch = 0
        """The host's number for the last step or rollback, by which it rules out a stale checkpoint."""
        self.restored_epoch = 0
        """The epoch that the last rollback returned to."""
        self._current: tuple[int, int] | None = None  # Its pid, and the pipe that tells it to exit.
        self._discarded: list[int] = []
        self._received_fds: list[int] = []  # In a checkpoint that was woken, its new channel.

    def renew(self, channel_fd: int) -> int | None:
        """Replace the checkpoint and return `None`. If the host wakes the copy, there this returns its new channel."""
        self._discarded = processes.reap(self._discarded)
        before, previous = StateBeforeFork(), self._current
        try:
            self._current = self._fork(channel_fd)
        except OSError:  # Nothing can be undone until the next step, when there may be a process to spare.
            self._current = None
        if not self._received_fds:
            if previous is not None:
                self._discard(*previous)
            return None
        assert self._current is not None
        close_fds([checkpoint[1] for checkpoint in (previous, self._current) if checkpoint])
        self._current, self._discarded = None, []
        before.restore()
        files.rewind(before.offsets)
        return self._received_fds.pop()

    def send_to_host(self, fd: int) -> None:
        """Pass an open file over the control socket, on which the host otherwise never reads."""
        send_fds(self._control, b"\0", [fd])

    def close(self) -> None:
        """Close a new fork's copies of the descriptors that lead to its parent's checkpoint."""
        self._control.close()
        if self._current is not None:
            os.close(self._current[1])

    def _fork(self, channel_fd: int) -> tuple[int, int]:
        """The child starts with its own tag, and blocks any signal that a cell sends to its whole group."""
        limits = [(kind, resource.getrlimit(kind)) for kind in _LIMITS_WITH_A_RESERVE]
        mask = _signal.pthread_sigmask(_signal.SIG_SETMASK, _ALL_SIGNALS)
        unwanted: list[int] = []
        try:
            processes.set_tag(processes.checkpoint_tag(self.number))
            for kind, (_, hard) in limits:  # Cells may have used up every process or descriptor that they can have.
                resource.setrlimit(kind, (hard, hard))
            unwanted += os.pipe()
            exit_reader, exit_writer = unwanted
            waiting = select.poll()
            waiting.register(exit_reader, select.POLLIN)
            waiting.register(self._control, select.POLLIN)

            def wait_until_woken() -> None:
                # Drop this copy of the channel: the host must see it close with the worker.
                os.dup2(exit_writer, channel_fd, inheritable=False)
                if exit_reader in dict(waiting.poll()) or not self._accept_wake_up():
                    os._exit(0)

            return processes.fork_and_wait(wait_until_woken), unwanted.pop()
        finally:
            close_fds(unwanted)
            for kind, limit in limits:
                resource.setrlimit(kind, limit)
            processes.set_tag(processes.worker_tag(self.number))
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _accept_wake_up(self) -> bool:
        """Take the host's message, unless it wants a newer checkpoint. A worker killed in `renew` leaves two."""
        try:
            message = self._control.recv(WAKE_UP.size, _socket.MSG_PEEK)
            if len(message) < WAKE_UP.size or self.epoch < WAKE_UP.unpack(message)[0]:
                return False
            self._received_fds = receive_fds(self._control, WAKE_UP.size)[1]
        except OSError:
            return False
        self.restored_epoch, self.epoch = self.epoch, WAKE_UP.unpack(message)[1]
        for signum in _signal.sigpending():  # They were meant for the lost step.
            _signal.sigwait([signum])
        return bool(self._received_fds)

    def _discard(self, pid: int, exit_writer: int) -> None:
        with contextlib.suppress(OSError):
            try:
                os.kill(pid, _signal.SIGKILL)
            except PermissionError:  # On older kernels, confinement denies all signals.
                os.write(exit_writer, b"!")
        os.close(exit_writer)
        self._discarded.append(pid)


class StateBeforeFork:
    """A record of what `os.fork` disturbs: `random` is reseeded, file offsets stay shared, and threads are lost."""

    def __init__(self) -> None:
        self._random_state = _get_random_state()
        self.offsets = files.offsets()

    def restore(self) -> None:
        """Put back `random` and the thread pools in the child. What to do with `offsets` is up to the caller."""
        _set_random_state(self._random_state)
        _restart_thread_pools()


def _restart_thread_pools() -> None:
    """A pool that counts on threads that the fork lost would hang. Starting it afresh makes it usable."""
    if (module := sys.modules.get("concurrent.futures.thread")) is None:
        return
    for pool in gc.get_objects():
        if type(pool) is module.ThreadPoolExecutor:
            fresh = module.ThreadPoolExecutor(1)
            for name in ("_threads", "_work_queue", "_idle_semaphore", "_shutdown_lock"):
                if hasattr(fresh, name):
                    setattr(pool, name, getattr(fresh, name))
