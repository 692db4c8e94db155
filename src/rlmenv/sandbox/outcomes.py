"""Turning what a worker says about a step, none of which is trusted, into a `CellResult`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from rlmenv.sandbox.connection import WorkerLostError
from rlmenv.sandbox.options import SandboxOptions
from rlmenv.sandbox.result import CellResult, CellStatus

if TYPE_CHECKING:
    from rlmenv.sandbox.frames import Message

_SLACK_CHARS = 5000  # Room for the note on omitted output and for a traceback.
_LINE_CHARS = 1000
_FATAL_ERROR = re.compile(r"^Fatal Python error: (.+)$", re.MULTILINE)
_CELL_FRAME = re.compile(r'^  File "<cell \d+>".*\n', re.MULTILINE)


def finished(message: Message, options: SandboxOptions, limit_s: float, duration_s: float) -> CellResult:
    """The result of a step that the worker lived through."""
    if message.get("status") not in (CellStatus.OK, CellStatus.ERROR, CellStatus.TIMEOUT):
        raise WorkerLostError("it sent a malformed result")
    status = CellStatus(message["status"])
    stdout, stderr = _output(message, options)
    exception = None
    if status is CellStatus.TIMEOUT:
        exception = _timeout_reason(limit_s)
        stderr = _add_line(stderr, f"{exception} Variables keep the values that they had when it was stopped.")
    elif status is CellStatus.ERROR:
        exception = _text(message.get("exception"), _LINE_CHARS)
    return CellResult(status, stdout, stderr, exception, duration_s, _variables(message), False, message.get("report"))


def lost(status: CellStatus, hello: Message, options: SandboxOptions, limit_s: float, duration_s: float) -> CellResult:
    """The result of a step that was rolled back, from the greeting of the checkpoint that took over."""
    stdout, stderr = _output(hello, options)
    if status is CellStatus.TIMEOUT:
        reason = _timeout_reason(limit_s)
    elif status is CellStatus.MEMORY:
        reason = f"MemoryError: the step ran out of memory (the limit is {options.memory_limit_mb} MB)."
    elif fatal := _FATAL_ERROR.search(stderr):
        reason = f"Crash: the step crashed the Python process ({fatal[1][:_LINE_CHARS]})."
        stderr = stderr[: fatal.start()] + "".join(_CELL_FRAME.findall(stderr, fatal.end())[::-1])
    else:
        reason = "Crash: the Python process exited during the step (os._exit, or a signal)."
    stderr = _add_line(stderr, f"{reason} The step was rolled back: variables are as they were before it.")
    return CellResult(status, stdout, stderr, reason, duration_s, _variables(hello), True, None)


def _timeout_reason(limit_s: float) -> str:
    return f"TimeoutError: the step timed out at its limit of {limit_s:g} s."


def _add_line(text: str, line: str) -> str:
    return f"{text}\n{line}\n" if text and not text.endswith("\n") else f"{text}{line}\n"


def _output(message: Message, options: SandboxOptions) -> tuple[str, str]:
    limit = options.max_output_length + _SLACK_CHARS
    return _text(message.get("stdout"), limit), _text(message.get("stderr"), limit)


def _variables(message: Message) -> dict[str, str]:
    variables = message.get("variables")
    if not isinstance(variables, dict):
        return {}
    return {_text(name, _LINE_CHARS): _text(value, _LINE_CHARS) for name, value in variables.items()}


def _text(value: object, limit: int) -> str:
    if not isinstance(value, str):
        return ""
    return value[:limit] if value.isascii() else value[:limit].encode("utf-8", "backslashreplace").decode()
