"""The names and the version of the file format. docs/traces.md describes it."""

import functools
from importlib import metadata

from rlmenv.trace import events as ev

FORMAT = "rlmenv-trace"
VERSION = 1
"""Raised only for a change that an older reader would misread. New fields and new kinds of event need no change."""

KINDS: dict[str, type[ev.Event]] = {
    "run_started": ev.RunStarted,
    "run_finished": ev.RunFinished,
    "call_started": ev.CallStarted,
    "call_finished": ev.CallFinished,
    "cell_started": ev.CellStarted,
    "cell_finished": ev.CellFinished,
    "step_finished": ev.StepFinished,
    "subcalls_requested": ev.SubcallsRequested,
    "subcalls_answered": ev.SubcallsAnswered,
    "subcall_failed": ev.SubcallFailed,
    "tool_called": ev.ToolCalled,
    "history_compacted": ev.HistoryCompacted,
    "resumed": ev.Resumed,
    "turn_set_aside": ev.TurnSetAside,
}

CONTEXT_LINE = b'{"event":"context","value":'
"""How the line with a stored context begins, so that a reader can pass over it unparsed."""


@functools.cache
def release() -> str:
    """The version of rlmenv. The package's own `__version__` lies above this layer."""
    try:
        return metadata.version("rlmenv")
    except metadata.PackageNotFoundError:
        return "unknown"
