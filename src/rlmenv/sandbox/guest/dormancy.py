"""Putting a forked child to sleep before Python's other fork handlers run.

Those handlers would make a checkpoint copy a megabyte of pages, although most checkpoints never wake. Handlers run in
the order of their registration, so the zygote imports this module first.
"""

from __future__ import annotations

import _thread
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_sleeps: dict[int, Callable[[], object]] = {}  # By thread, since a cell's thread may fork at the same moment.


def fork(sleep: Callable[[], object]) -> int:
    """Like `os.fork`, but the child first calls `sleep`."""
    thread = _thread.get_ident()
    _sleeps[thread] = sleep
    try:
        return os.fork()
    finally:
        del _sleeps[thread]


def _in_child() -> None:
    if (sleep := _sleeps.get(_thread.get_ident())) is not None:
        sleep()


os.register_at_fork(after_in_child=_in_child)
