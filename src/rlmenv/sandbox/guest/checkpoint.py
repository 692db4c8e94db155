"""A dormant copy of the worker, which takes over if a step has to be undone."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import contextlib
import os
import resource
import select

from rlmenv.sandbox import descriptors, groups
from rlmenv.sandbox.frames import WAKE_UP
from rlmenv.sandbox.guest import dormancy, files
from rlmenv.sandbox.guest.forking import Snapshot, reap

_ALL_SIGNALS = tuple(_signal.valid_signals())
_LIMITS_WITH_A_RESERVE = (resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE)


class Checkpoints:
    def __init__(self, control_fd: int, branch: int) -> None:
        self._control = _socket.socket(fileno=control_fd)
        self._control.setblocking(False)
        self.branch = branch
        self.epoch = 0
        """The host's number for the last step or rollback, by which it rules out a stale checkpoint."""
        self.restored_epoch = 0
        """The epoch that the last rollback returned to."""
        self._current: tuple[int, int] | None = None  # Its pid, and the pipe that dismisses it.
        self._dismissed: list[int] = []
        self._woken_with: list[int] = []

    def renew(self, channel_fd: int) -> int | None:
        """Replace the checkpoint. Returns `None`, or, in the copy once the host wakes it, its new channel."""
        self._dismissed = reap(self._dismissed)
        snapshot, previous = Snapshot(), self._current
        try:
            self._current = self._fork(channel_fd)
        except OSError:  # Nothing can be undone until the next step, when there may be a process to spare.
            self._current = None
        if not self._woken_with:
            if previous is not None:
                self._dismiss(*previous)
            return None
        assert self._current is not None
        descriptors.close_all([checkpoint[1] for checkpoint in (previous, self._current) if checkpoint])
        self._current, self._dismissed = None, []
        snapshot.restore()
        files.rewind(snapshot.offsets)
        return self._woken_with.pop()

    def close(self) -> None:
        """In a new branch, let go of the parent's checkpoint."""
        self._control.close()
        if self._current is not None:
            os.close(self._current[1])

    def _fork(self, channel_fd: int) -> tuple[int, int]:
        """The child is born with its tag, and deaf to any signal that a cell sends to its whole group."""
        limits = [(kind, resource.getrlimit(kind)) for kind in _LIMITS_WITH_A_RESERVE]
        mask = _signal.pthread_sigmask(_signal.SIG_SETMASK, _ALL_SIGNALS)
        unwanted: list[int] = []
        try:
            groups.set_tag(groups.checkpoint_tag(self.branch))
            for kind, (_, hard) in limits:  # Cells may have used up every process or descriptor that they can have.
                resource.setrlimit(kind, (hard, hard))
            unwanted += os.pipe()
            dismissal, dismiss = unwanted
            waiting = select.poll()
            waiting.register(dismissal, select.POLLIN)
            waiting.register(self._control, select.POLLIN)

            def sleep() -> None:
                os.dup2(dismiss, channel_fd, inheritable=False)  # The host must see the channel close with the worker.
                if dismissal in dict(waiting.poll()) or not self._wake():
                    os._exit(0)

            return dormancy.fork(sleep), unwanted.pop()
        finally:
            descriptors.close_all(unwanted)
            for kind, limit in limits:
                resource.setrlimit(kind, limit)
            groups.set_tag(groups.worker_tag(self.branch))
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _wake(self) -> bool:
        """Take the host's message, unless it hung up or wants another. A worker killed mid-renewal leaves two."""
        try:
            message = self._control.recv(WAKE_UP.size, _socket.MSG_PEEK)
            if len(message) < WAKE_UP.size or self.epoch < WAKE_UP.unpack(message)[0]:
                return False
            self._woken_with = descriptors.receive(self._control, WAKE_UP.size)[1]
        except OSError:
            return False
        self.restored_epoch, self.epoch = self.epoch, WAKE_UP.unpack(message)[1]
        for signum in _signal.sigpending():  # They were meant for the lost step.
            _signal.sigwait([signum])
        return bool(self._woken_with)

    def _dismiss(self, pid: int, pipe: int) -> None:
        with contextlib.suppress(OSError):
            try:
                os.kill(pid, _signal.SIGKILL)
            except PermissionError:  # On older kernels, confinement denies all signals.
                os.write(pipe, b"!")
        os.close(pipe)
        self._dismissed.append(pid)
