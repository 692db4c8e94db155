"""The host's control over the processes of a sandbox and its forks."""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Collection

from rlmenv.errors import SandboxError
from rlmenv.sandbox import groups, launcher

FIRST_BRANCH = 0
_MAX_SEARCHES = 20


class Family:
    """Branches that share a process group, a scratch volume and their limits. It ends with its last branch."""

    def __init__(self, leader: int, folder: str | None, extension: str | None) -> None:
        self._group = leader
        self._started = groups.start_time(leader)
        self._folder = folder
        self._numbers = itertools.count(FIRST_BRANCH + 1)
        self._live = {FIRST_BRANCH}
        self._parents: set[int] = set()
        self._unused_folders: list[int] = []
        self._lock = threading.RLock()  # A finalizer may close one branch in the middle of closing another.
        launcher.watch(extension, self._group, self._started, folder)

    def add_branch(self, parent: int) -> tuple[int, list[int]]:
        """A new branch's number, and the closed branches whose scratch folders can now go."""
        with self._lock:
            if parent not in self._live:
                raise SandboxError("The sandbox is closed.")
            branch = next(self._numbers)
            self._live.add(branch)
            self._parents.add(parent)
            unused, self._unused_folders = self._unused_folders, []
            return branch, unused

    def signal(self, pid: int, signum: int) -> None:
        """Signal a process by the number that it reported, which is believed only if it is in the family."""
        if groups.is_member(pid, self._group):
            with contextlib.suppress(OSError):
                os.kill(pid, signum)

    def has_subprocesses(self, branch: int, worker: int) -> bool:
        return any(pid != worker for pid in groups.tagged(self._group, [groups.worker_tag(branch)]))

    def kill_worker(self, branch: int, pid: int) -> None:
        """Kill a branch's worker and all that its cells started, but not its checkpoint."""
        with self._lock:
            if branch in self._live:
                self._kill(pid, [groups.worker_tag(branch)])

    def end_branch(self, branch: int, pid: int) -> None:
        with self._lock:
            self._live.discard(branch)
            if not self._live:
                groups.end_family(self._group, self._started, self._folder)
                launcher.unwatch(self._group, self._started, self._folder)
                return
            self._kill(pid, [groups.worker_tag(branch), groups.checkpoint_tag(branch)])
            if branch not in self._parents:  # Its forks may hold absolute paths into a parent's folder.
                self._unused_folders.append(branch)

    def _kill(self, worker: int, tags: Collection[int]) -> None:
        """Stop every process before killing any, or a fork loop would refill the slots that are freed."""
        stopped: set[int] = set()
        found = {worker, *groups.tagged(self._group, tags)}
        for _ in range(_MAX_SEARCHES):
            for pid in found:
                self.signal(pid, signal.SIGSTOP)
            stopped |= found
            if not (found := set(groups.tagged(self._group, tags)) - stopped):
                break
        for pid in stopped | found:
            self.signal(pid, signal.SIGKILL)
