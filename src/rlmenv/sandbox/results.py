"""This module defines a cell's result, and builds one from what a worker says, none of which is trusted."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Any

from rlmenv.sandbox.connection import WorkerLostError
from rlmenv.sandbox.guest.protocol import MAX_VARIABLES
from rlmenv.sandbox.limits import SandboxOptions

if TYPE_CHECKING:
    from rlmenv.sandbox.guest.protocol import Message

_SLACK_CHARS = 5000  # Room for the note on omitted output and for a traceback.
_LINE_CHARS = 1000
_FATAL_ERROR = re.compile(r"^Fatal Python error: (.+)$", re.MULTILINE)
_CELL_FRAME = re.compile(r'^  File "<cell \d+>".*\n', re.MULTILINE)


class CellStatus(StrEnum):
    """A cell's status says how it ended."""

    OK = "ok"
    ERROR = "error"
    """The cell raised an ordinary exception."""
    TIMEOUT = "timeout"
    MEMORY = "memory"
    CRASHED = "crashed"


@dataclass(frozen=True)
class CellResult:
    """A cell's result is what `Sandbox.run` returns: its status, its output and the variables after it."""

    status: CellStatus
    stdout: str
    stderr: str
    """It ends with the traceback, or with why the step was stopped."""
    exception: str | None
    """One line, such as `ValueError: x`, unless the status is OK."""
    duration_s: float
    variables: dict[str, str]
    """A short description of every name that does not start with an underscore, up to the first 10,000."""
    rolled_back: bool
    """Whether the variables are back as they were before this step."""
    report: Any
    """What the extension's `after_cell` returned, or `None` when the worker was lost."""


def finished_result(message: Message, options: SandboxOptions, limit_s: float, duration_s: float) -> CellResult:
    """Build the result of a step that the worker survived, from its `done` message."""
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


def rolled_back_result(
    status: CellStatus, ready: Message, options: SandboxOptions, limit_s: float, duration_s: float
) -> CellResult:
    """Build the result of a step that was undone, from the `ready` message of the checkpoint that took over."""
    stdout, stderr = _output(ready, options)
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
    return CellResult(status, stdout, stderr, reason, duration_s, _variables(ready), True, None)


def unsent_result(reason: str) -> CellResult:
    """Build the result of a cell that never reached the worker."""
    return CellResult(CellStatus.ERROR, "", f"{reason}\n", reason, 0.0, {}, True, None)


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
    listed = islice(variables.items(), MAX_VARIABLES)
    return {_text(name, _LINE_CHARS): _text(value, _LINE_CHARS) for name, value in listed}


def _text(value: object, limit: int) -> str:
    if not isinstance(value, str):
        return ""
    return value[:limit] if value.isascii() else value[:limit].encode("utf-8", "backslashreplace").decode()
