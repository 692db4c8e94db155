"""One worker, forked and confined ahead of time for the next episode, which is likely to resemble the last."""

import contextlib
import os
import threading
from dataclasses import dataclass

from rlmenv.sandbox.branch import Branch
from rlmenv.sandbox.launcher import Forker
from rlmenv.sandbox.options import SandboxOptions


@dataclass(frozen=True)
class _Spare:
    forker: Forker
    options: SandboxOptions
    branch: Branch


_spare: _Spare | None = None
_lock = threading.RLock()


def take_or_spawn(forker: Forker, options: SandboxOptions) -> Branch:
    global _spare
    with _lock:
        if (spare := _spare) is not None and spare.forker is forker and spare.options == options:
            _spare = None
            return spare.branch
    return Branch.spawn(forker, options)


def restock(forker: Forker, options: SandboxOptions) -> None:
    """Replace the spare with one from `forker`."""
    global _spare
    if options.readable_paths:  # Access is granted to the files as they are when a worker is confined.
        return
    with _lock, contextlib.suppress(OSError):
        discard()
        forker.on_close = discard  # A spare would keep an evicted context in memory.
        _spare = _Spare(forker, options, Branch.spawn(forker, options))


def discard() -> None:
    global _spare
    with _lock:
        spare, _spare = _spare, None
    if spare is not None:
        spare.branch.close()


def _forget_spare() -> None:
    global _spare, _lock
    _spare, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_spare)
