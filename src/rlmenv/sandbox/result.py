"""What running a cell gives back."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class CellStatus(StrEnum):
    """How a cell ended."""

    OK = "ok"
    ERROR = "error"
    """The cell raised an ordinary exception."""
    TIMEOUT = "timeout"
    MEMORY = "memory"
    CRASHED = "crashed"


@dataclass(frozen=True)
class CellResult:
    """What `Sandbox.run` gives back."""

    status: CellStatus
    stdout: str
    stderr: str
    """Ends with the traceback, or with why the step was stopped."""
    exception: str | None
    """One line, such as `ValueError: x`, unless the status is OK."""
    duration_s: float
    variables: dict[str, str]
    """A short description of every name that does not start with an underscore."""
    rolled_back: bool
    """Whether the variables are back as they were before this step."""
    report: Any
    """What the extension's `after_cell` returned, or `None` when the worker was lost."""
