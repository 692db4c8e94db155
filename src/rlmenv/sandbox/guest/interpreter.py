"""This module runs cells as Python's REPL would, and describes their failures and their variables."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ast
import builtins
import faulthandler
import io
import linecache
import mmap
import os
import sys
import threading
import traceback
import types
from itertools import islice

from rlmenv.sandbox.guest import linux
from rlmenv.sandbox.guest.channel import Channel, StepTimeout, disable_interrupt, enable_interrupt
from rlmenv.sandbox.guest.output import Capture, Stream, shorten
from rlmenv.sandbox.guest.protocol import MAX_VARIABLES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rlmenv.sandbox.guest.protocol import Message

_TRACEBACK_CHARS = 4000
_SUMMARY_CHARS = 500
_PACKAGE_FOLDER = __file__.removesuffix("sandbox/guest/interpreter.py")
_RESERVE_BYTES = 2**21
_PADDING = dict.fromkeys(map(str, range(100)))

_TEXT_CHARS = 80
_ITEM_CHARS = 24
_ITEMS = 6
_MAX_INT_BITS = 256
_BRACKETS = {"list": "[]", "tuple": "()", "set": "{}", "frozenset": "{}", "dict": "{}"}
_PLAIN = {id(kind): kind.__name__ for kind in (str, bytes, int, float, bool, complex, type(None))}
_PLAIN |= {id(kind): kind.__name__ for kind in (list, tuple, set, frozenset, dict)}  # By id: a metaclass can hash.
_name_of = type.__dict__["__name__"].__get__


class StuckThreadsError(Exception):
    """A cell that ran out of time left threads behind, which only a rollback can stop."""


class Interpreter:
    """The REPL inside a worker: its namespace, its streams and its extension."""

    def __init__(self, stdout_fd: int, stderr_fd: int, limit: int) -> None:
        self._limit = limit
        self._stdout = Stream("<stdout>", Capture(stdout_fd, 1, limit))
        self._stderr = Stream("<stderr>", Capture(stderr_fd, 2, limit))
        self._extension: Any = None
        self._module = sys.modules["__main__"] = types.ModuleType("__main__")
        self._namespace = vars(self._module)
        self._namespace["__builtins__"] = builtins
        _presize(self._namespace)
        sys.__stdout__, sys.__stderr__ = self._stdout, self._stderr  # type: ignore[misc, assignment]
        faulthandler.enable(2, all_threads=False)

    def start(
        self, variables: dict[str, Any], extension_class: Any, call_host: Callable[[Any], Any], settings: Any
    ) -> None:
        """Define the first variables, and build the extension if there is one."""
        self._namespace.update(variables)
        if extension_class is not None:
            self._extension = extension_class(self._namespace, call_host, settings)
            self._stdout.listener = self._extension.on_stdout

    def run(self, code: str, filename: str, payload: Any, channel: Channel) -> Message:
        """Run a cell and return its `done` message. `MemoryError` and `StuckThreadsError` call for a rollback."""
        sys.stdin, sys.stdout, sys.stderr = io.StringIO(), self._stdout, self._stderr
        threads = threading.active_count()
        if self._extension is not None:
            self._extension.before_cell(code, filename, payload)
        channel.allow_calls()
        error, timed_out = _execute_and_clean_up(code, filename, self._namespace)
        channel.end_calls()
        trace, summary = ("", None) if error is None else explain(error)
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
        """Return the output since the last call, and a description of the variables."""
        return {
            "stdout": self._stdout.capture.take(),
            "stderr": self._stderr.capture.take(),
            "variables": _describe_variables(self._namespace),
        }

    def redirect(self, stdout_fd: int, stderr_fd: int) -> list[int]:
        """Capture into other files, and return the descriptors that this closes."""
        closed = []
        for stream, fd in ((self._stdout, stdout_fd), (self._stderr, stderr_fd)):
            closed.append(stream.capture.fd)
            os.close(stream.capture.fd)
            stream.capture = Capture(fd, stream.capture.target, self._limit)
        return closed

    def reset_after_fork(self) -> None:
        self._stdout.capture.reset_after_fork()
        self._stderr.capture.reset_after_fork()


def execute(code: str, filename: str, namespace: dict[str, Any]) -> None:
    """Run `code`, and echo the value of a trailing expression."""
    lines = code.replace("\r\n", "\n").split("\n")
    linecache.cache[filename] = (len(code), None, [f"{line}\n" for line in lines], filename)
    tree = compile(code, filename, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    last = tree.body[-1] if tree.body else None
    echo = None
    if isinstance(last, ast.Expr):
        tree.body.pop()
        echo = compile(ast.Expression(last.value), filename, "eval", dont_inherit=True)
    if tree.body:
        exec(compile(tree, filename, "exec", dont_inherit=True), namespace)
    if echo is not None and (value := eval(echo, namespace)) is not None:
        sys.displayhook(value)


def explain(error: BaseException) -> tuple[str, str]:
    """Return the traceback without rlmenv's own frames, and a one-line summary."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_PACKAGE_FOLDER)]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    lines = list(report.format())
    if isinstance(error, StepTimeout):  # The host words this one.
        return "".join(lines[:-1]), ""
    message = report.msg if isinstance(error, SyntaxError) else str(report)
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return "".join(lines), " ".join(shorten(summary, _SUMMARY_CHARS).splitlines())


def _presize(namespace: dict[str, Any]) -> None:
    """Grow its hash table. In a crowded one, a cell's variables collide with the helpers, which slows loops by 10%."""
    namespace.update(_PADDING)
    for _ in _PADDING:
        namespace.popitem()


def _execute_and_clean_up(code: str, filename: str, namespace: dict[str, Any]) -> tuple[BaseException | None, bool]:
    """Run a cell and undo what would break the worker. Return its exception, and whether its time ran out."""
    pid, recursion_limit, error = os.getpid(), sys.getrecursionlimit(), None
    reserve = _reserve(_RESERVE_BYTES)  # Given back afterwards, so that there is memory to report its exhaustion.
    try:
        try:
            enable_interrupt()
            execute(code, filename, namespace)
        finally:
            reserve.close()
            disable_interrupt()
    except BaseException as raised:
        error = raised
    timed_out = disable_interrupt()
    if os.getpid() != pid:  # The cell forked, and this is its child.
        status = (error.code or 0) if isinstance(error, SystemExit) else int(error is not None)
        os._exit(status if isinstance(status, int) else 1)
    sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
    _signal.setitimer(_signal.ITIMER_REAL, 0)  # A forgotten alarm would go off between steps.
    linux.flush_c_streams()
    return error, timed_out


def _require_headroom() -> None:
    """A cell that caught its `MemoryError` may have left too little to make a checkpoint, or to run again."""
    _reserve(2 * _RESERVE_BYTES).close()


def _reserve(size: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError from None


def _describe_variables(namespace: dict[str, Any]) -> dict[str, str]:
    """Describe each variable briefly, without running any of the cell's code or copying anything large."""
    public = (item for item in list(namespace.items()) if type(item[0]) is str and item[0][:1] != "_")
    return {name: _describe(value) for name, value in islice(public, MAX_VARIABLES)}


def _describe(value: Any) -> str:
    kind = _PLAIN.get(id(type(value)), "")
    if kind not in _BRACKETS:
        text = _brief(value, _TEXT_CHARS)
        return f"{text} ({kind} of length {len(value):,})" if text.endswith("...") else text
    try:
        first = list(islice(value.items() if kind == "dict" else value, _ITEMS))
    except RuntimeError:  # Another thread is changing it.
        return f"<{kind}>"
    if not first:
        return repr(type(value)())
    if kind == "dict":
        items = ", ".join([f"{_brief(key)}: {_brief(item)}" for key, item in first])
    else:
        items = ", ".join([_brief(item) for item in first])
    opening, closing = _BRACKETS[kind][0], _BRACKETS[kind][1]
    if len(value) > _ITEMS:
        return f"{opening}{items}, ...{closing} ({kind} of {len(value):,} items)"
    return f"{opening}{items}{',' if kind == 'tuple' and len(first) == 1 else ''}{closing}"


def _brief(value: Any, chars: int = _ITEM_CHARS) -> str:
    kind = _PLAIN.get(id(type(value)))
    if kind is None or kind in _BRACKETS:
        return f"<{_name_of(type(value))[:_TEXT_CHARS]}>"
    if kind in ("str", "bytes") and len(value) > chars:
        return f"{value[:chars]!r}..."
    if kind == "int" and value.bit_length() > _MAX_INT_BITS:
        return f"<int of {value.bit_length():,} bits>"
    return repr(value)
