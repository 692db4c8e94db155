"""The trace file's format: its version, and each event as a JSON record. docs/reference/traces.md describes it."""

import functools
import json
from enum import Enum
from typing import Any

from pydantic import TypeAdapter

from rlmenv.context import TASK_JSON
from rlmenv.errors import FailureKind, InputError
from rlmenv.failures import kind_of_cell_exception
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

# The first release stored no kinds, so the few that a resume or a replay needs are read from the messages that it
# wrote. These are part of that stored format, and do not follow today's messages.
_RELEASE_1_BATCH_LIMIT = "Error: max_children_per_batch exceeded"
_RELEASE_1_CHILD_NOTE = "\n\n(This whole request is also your `context` variable"
_RELEASE_1_STEP_FAILURES = {
    "TimeoutError: the step timed out": FailureKind.STEP_TIMEOUT,
    "MemoryError: the step ran out of memory": FailureKind.MEMORY,
    "Crash:": FailureKind.CRASH,
    "The answer was refused": FailureKind.WRONG_TYPE,
}

_SCORED_AGAINST = ("expected_answer", "task_metadata")
_NAMES = {kind: name for name, kind in KINDS.items()}


def to_record(event: ev.Event) -> dict[str, Any]:
    """Give an event's fields by name, after the name of its kind."""
    record = {"event": _NAMES[type(event)]} | {name: getattr(event, name) for name in event.__dataclass_fields__}
    if isinstance(event, ev.RunStarted):
        exact = {name: _tagged(record[name]) for name in _SCORED_AGAINST}
        # The plain fields stay for other readers. Only what they would change is stored a second time.
        record["exact"] = {name: value for name, value in exact.items() if _differs(value, record[name])}
    return record


def from_record(record: Any) -> ev.Event | None:
    """Give the event in a record, or `None` for a kind that a later release added. Raises `ValueError` if damaged."""
    if not isinstance(record, dict) or not isinstance(record.get("event"), str):
        raise ValueError("it is not an event")
    if record["event"] not in KINDS:
        return None
    exact = TASK_JSON.loads(json.dumps(record["exact"])) if isinstance(record.get("exact"), dict) else {}
    return _adapter(record["event"]).validate_python(_missing_in_release_1(record) | record | dict(exact))


def _tagged(value: Any) -> Any:
    """A value that has no tagged form is stored as a rubric reads it, which is as text."""
    value = value.value if isinstance(value, Enum) else value
    try:
        return TASK_JSON.tag(value)
    except InputError:
        return value if isinstance(value, dict | list | tuple | set | frozenset) else str(value)


def _differs(tagged: Any, value: Any) -> bool:
    return tagged is not value and repr(tagged) != repr(value)  # `==` is ambiguous for arrays.


def _missing_in_release_1(record: dict[str, Any]) -> dict[str, Any]:
    """Give the fields that the first release did not write, for a record that lacks them."""
    match record:
        case {"failure": _} | {"preview": _}:
            return {}
        case {"event": "run_started", "parent": str(), "task_prompt": str(prompt)}:
            return {"preview": prompt.partition(_RELEASE_1_CHILD_NOTE)[0][: ev.PREVIEW_CHARACTERS]}
        case {"event": "step_finished", "exception": str(line)}:
            kinds = (kind for start, kind in _RELEASE_1_STEP_FAILURES.items() if line.startswith(start))
            return {"failure": next(kinds, kind_of_cell_exception(line))}
        case {"event": "subcall_failed", "error": str(error)} if error.startswith(_RELEASE_1_BATCH_LIMIT):
            return {"failure": FailureKind.BATCH_LIMIT}
        case {"error": str()} | {"success": False} | {"outcome": {"raise": _}}:
            return {"failure": FailureKind.UNKNOWN}
    return {}


@functools.cache
def _adapter(kind: str) -> TypeAdapter[ev.Event]:
    return TypeAdapter(KINDS[kind])
