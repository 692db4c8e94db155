"""How the host's signal becomes an exception in the cell, and nowhere else."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread


class StepTimeout(BaseException):
    """Raised in a cell that is out of time. `except Exception` does not catch it."""


class _State:
    thread = 0
    armed = False
    fired = False


def arm() -> None:
    _signal.signal(_signal.SIGUSR1, _on_signal)  # An earlier cell may have replaced the handler.
    _State.thread, _State.fired, _State.armed = _thread.get_ident(), False, True


def disarm() -> bool:
    """Returns whether the host interrupted the cell."""
    _State.armed = False
    return _State.fired


class Deferred:
    """Holds an interrupt back until the end of a `with` block."""

    def __enter__(self) -> None:
        self._holding = _State.armed and _thread.get_ident() == _State.thread
        if self._holding:
            _State.armed = False

    def __exit__(self, *_: object) -> None:
        if self._holding:
            _State.armed = True
            if _State.fired:
                raise StepTimeout


def _on_signal(*_: object) -> None:
    _State.fired = True
    if _State.armed:
        raise StepTimeout
