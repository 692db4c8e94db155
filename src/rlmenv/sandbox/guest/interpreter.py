"""The REPL inside a worker: its namespace, its streams and its extension."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import builtins
import faulthandler
import io
import mmap
import os
import sys
import threading
import types

from rlmenv.sandbox.guest import cells, interrupts, kernel
from rlmenv.sandbox.guest.output import Capture, Stream, shorten
from rlmenv.sandbox.guest.variables import describe_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rlmenv.sandbox.frames import Message
    from rlmenv.sandbox.guest.channel import Channel

_TRACEBACK_CHARS = 4000
_RESERVE_BYTES = 2**21
_PADDING = dict.fromkeys(map(str, range(100)))


class StuckThreadsError(Exception):
    """A cell that ran out of time left threads behind, which only a rollback can stop."""


class Interpreter:
    def __init__(self, stdout_fd: int, stderr_fd: int, limit: int) -> None:
        self._limit = limit
        self._stdout = Stream("<stdout>", Capture(stdout_fd, 1, limit))
        self._stderr = Stream("<stderr>", Capture(stderr_fd, 2, limit))
        self._extension: Any = None
        self._module = sys.modules["__main__"] = types.ModuleType("__main__")
        self._namespace = vars(self._module)
        self._namespace["__builtins__"] = builtins
        _make_roomy(self._namespace)
        sys.__stdout__, sys.__stderr__ = self._stdout, self._stderr  # type: ignore[misc, assignment]
        faulthandler.enable(2, all_threads=False)

    def begin(
        self, variables: dict[str, Any], extension_class: Any, call_host: Callable[[Any], Any], settings: Any
    ) -> None:
        self._namespace.update(variables)
        if extension_class is not None:
            self._extension = extension_class(self._namespace, call_host, settings)
            self._stdout.listener = self._extension.on_stdout

    def run(self, code: str, filename: str, payload: Any, channel: Channel) -> Message:
        """Run a cell. Raises `MemoryError` or `StuckThreadsError` if the step should be rolled back."""
        sys.stdin, sys.stdout, sys.stderr = io.StringIO(), self._stdout, self._stderr
        threads = threading.active_count()
        if self._extension is not None:
            self._extension.before_cell(code, filename, payload)
        channel.allow_calls()
        error, timed_out = _guarded(code, filename, self._namespace)
        channel.end_calls()
        trace, summary = ("", None) if error is None else cells.explain(error)
        if isinstance(error, MemoryError) or (timed_out and threading.active_count() > threads):
            self._stderr.write(trace.removesuffix("MemoryError\n"))
            self._stdout.flush()
            self._stderr.flush()
            raise MemoryError if isinstance(error, MemoryError) else StuckThreadsError
        _require_headroom()
        report = None if self._extension is None else self._extension.after_cell()
        state = self.take_state()
        if trace:  # Kept apart from the limit on stderr, so that noise cannot push it out.
            separator = "\n" if state["stderr"][-1:] not in ("", "\n") else ""
            state["stderr"] += separator + shorten(trace, _TRACEBACK_CHARS)
        status = "timeout" if timed_out else "ok" if error is None else "error"
        return {"op": "done", "status": status, "exception": summary, "report": report, **state}

    def take_state(self) -> Message:
        """The output since the last call, and the variables."""
        return {
            "stdout": self._stdout.capture.take(),
            "stderr": self._stderr.capture.take(),
            "variables": describe_all(self._namespace),
        }

    def redirect(self, stdout_fd: int, stderr_fd: int) -> list[int]:
        """Capture into other files. Returns the descriptors that this closes."""
        closed = []
        for stream, fd in ((self._stdout, stdout_fd), (self._stderr, stderr_fd)):
            closed.append(stream.capture.fd)
            os.close(stream.capture.fd)
            stream.capture = Capture(fd, stream.capture.target, self._limit)
        return closed

    def forget_threads(self) -> None:
        self._stdout.capture.forget_threads()
        self._stderr.capture.forget_threads()


def _make_roomy(namespace: dict[str, Any]) -> None:
    """Grow its hash table. In a crowded one, a cell's variables collide with the helpers, which slows loops by 10%."""
    namespace.update(_PADDING)
    for _ in _PADDING:
        namespace.popitem()


def _guarded(code: str, filename: str, namespace: dict[str, Any]) -> tuple[BaseException | None, bool]:
    """Run a cell and undo what would trip up the worker. Returns its exception, and whether its time ran out."""
    pid, recursion_limit, error = os.getpid(), sys.getrecursionlimit(), None
    reserve = _claim(_RESERVE_BYTES)  # Given back afterwards, so that there is memory to report its exhaustion.
    try:
        try:
            interrupts.arm()
            cells.execute(code, filename, namespace)
        finally:
            reserve.close()
            interrupts.disarm()
    except BaseException as raised:
        error = raised
    timed_out = interrupts.disarm()
    if os.getpid() != pid:  # The cell forked, and this is its child.
        status = (error.code or 0) if isinstance(error, SystemExit) else int(error is not None)
        os._exit(status if isinstance(status, int) else 1)
    sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
    _signal.setitimer(_signal.ITIMER_REAL, 0)  # A forgotten alarm would go off between steps.
    kernel.flush_c_streams()
    return error, timed_out


def _require_headroom() -> None:
    """A cell that caught its `MemoryError` may have left too little to make a checkpoint, or to run again."""
    _claim(2 * _RESERVE_BYTES).close()


def _claim(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None
