"""A dormant copy of the worker, which takes over if a step has to be undone."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import select

from rlmenv.sandbox import descriptors, groups
from rlmenv.sandbox.guest import files
from rlmenv.sandbox.guest.forking import Snapshot, fork_checkpoint, reap

_ALL_SIGNALS = frozenset(_signal.valid_signals())


class Checkpoints:
    def __init__(self, control_fd: int, branch: int) -> None:
        self._control = _socket.socket(fileno=control_fd)
        self._control.setblocking(True)
        self.branch = branch
        self._current: tuple[int, int] | None = None  # Its pid, and the pipe that dismisses it.
        self._dismissed: list[int] = []

    def renew(self) -> int | None:
        """Replace the checkpoint. Returns `None`, or, in the copy once the host wakes it, its new channel."""
        self._dismissed = reap(self._dismissed)
        snapshot = Snapshot()
        previous, self._current = self._current, None
        try:
            dismissal, dismiss = os.pipe()
        except OSError:
            self._dismiss(previous)
            return None
        try:
            pid = fork_checkpoint(self.branch)
        except OSError:
            pid = None
        if pid == 0:
            channel = self._sleep(dismissal)
            descriptors.close_all([dismissal, dismiss, *(previous or ())[1:]])
            self._dismissed = []
            groups.set_tag(groups.worker_tag(self.branch))
            snapshot.restore()
            files.rewind(snapshot.offsets)
            return channel
        os.close(dismissal)
        if pid is None:
            os.close(dismiss)
        else:
            self._current = pid, dismiss
        self._dismiss(previous)
        return None

    def close(self) -> None:
        """In a new branch, let go of the parent's checkpoint."""
        self._control.close()
        if self._current is not None:
            os.close(self._current[1])

    def _dismiss(self, checkpoint: tuple[int, int] | None) -> None:
        if checkpoint is None:
            return
        pid, pipe = checkpoint
        try:
            os.kill(pid, _signal.SIGKILL)
        except PermissionError:  # On older kernels, confinement denies all signals.
            os.write(pipe, b"!")
        except ProcessLookupError:
            pass
        os.close(pipe)
        self._dismissed.append(pid)

    def _sleep(self, dismissal: int) -> int:
        mask = _signal.pthread_sigmask(_signal.SIG_SETMASK, _ALL_SIGNALS)  # A cell may signal its whole group.
        waiting = select.poll()
        waiting.register(dismissal, select.POLLIN)
        waiting.register(self._control, select.POLLIN)
        if dismissal in dict(waiting.poll()):
            os._exit(0)
        _, fds = descriptors.receive(self._control, 1)
        if not fds:
            os._exit(0)
        for signum in _signal.sigpending():
            _signal.sigwait([signum])
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        return fds[0]
