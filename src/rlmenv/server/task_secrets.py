"""This module keeps a rubric's words from the client of a served task, since they may quote its answer or metadata.

The client still learns that something failed, and of what kind. The words go to the operator's log.
"""

import logging

from rlmenv.errors import FailureKind, describe
from rlmenv.failures import kind_of
from rlmenv.protocol import ErrorCode
from rlmenv.server.responses import RequestError, type_names
from rlmenv.text import one_line, printable
from rlmenv.types import REPLObservation

_WITHHELD = "The reason is in the server's log, because it may give the task's answer away."
_LOGGED_CHARACTERS = 1000

_log = logging.getLogger("rlmenv.server")


def without_reasons(observation: REPLObservation, task_id: str) -> REPLObservation:
    """Copy an observation, without the reasons that its rubric gave."""
    metadata = observation.metadata
    names = ["forfeit", "unscored", *(["outage"] if metadata.get("outage_kind") == FailureKind.RUBRIC else [])]
    reasons = {name: metadata[name] for name in (*names, "failed_scores") if name in metadata}
    if not reasons:
        return observation
    _log_reason(task_id, str(reasons))
    withheld = {
        name: dict.fromkeys(reason, _WITHHELD) if isinstance(reason, dict) else _WITHHELD
        for name, reason in reasons.items()
    }
    return observation.model_copy(update={"metadata": metadata | withheld})


def without_message(error: Exception, task_id: str) -> RequestError:
    """Make the refusal that stands in for a rubric's error. The client raises the same type."""
    _log_reason(task_id, describe(error))
    return RequestError(
        ErrorCode.EXECUTION_ERROR,
        f"The rubric raised {type(error).__name__}. {_WITHHELD}",
        status=422 if kind_of(error) is FailureKind.CONFIG else 500,
        types=type_names(error),
    )


def _log_reason(task_id: str, reason: str) -> None:
    _log.warning(
        "The rubric of the task %s reported: %s",
        *(printable(one_line(text, _LOGGED_CHARACTERS)) for text in (task_id, reason)),
    )
