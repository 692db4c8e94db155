"""Forking a worker so that the copy can carry on where it stood."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys

from rlmenv.sandbox.guest import files


class Snapshot:
    """What a fork disturbs: `random` is reseeded, file offsets stay shared, and threads are lost."""

    def __init__(self) -> None:
        self._random_state = _get_random_state()
        self.offsets = files.offsets()

    def restore(self) -> None:
        _set_random_state(self._random_state)
        _restart_thread_pools()


_get_random_state, _set_random_state = random.getstate, random.setstate


def reap(children: list[int]) -> list[int]:
    """Collect those of `children` that have ended, and return the others."""
    alive = []
    for pid in children:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                alive.append(pid)
    return alive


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
