"""What the commands write: results on stdout, messages on stderr, and an exit status."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rlmenv.cli.flag_names import with_flag_names as with_flag_names
from rlmenv.errors import ConfigError, InputError, RLMEnvError, describe_with_notes
from rlmenv.text import dollars, one_line, printable

if TYPE_CHECKING:
    from rlmenv.types import Usage  # Importing it would slow `rlmenv --help` down.

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130

_LONGEST_WARNING = 1000


def print_text(text: str) -> None:
    """Write a result to stdout, with whatever a terminal would obey spelt out."""
    print(printable(text), flush=True)


def print_json(record: dict[str, Any]) -> None:
    """Write a result to stdout as one line of JSON."""
    print(json.dumps(record), flush=True)


def say(text: str) -> None:
    """Write a message to stderr, with whatever a terminal would obey spelt out."""
    print(printable(text), file=sys.stderr, flush=True)


def say_error(error: BaseException) -> None:
    """Write an error to stderr as one line. One that is not ours, such as a rubric's, keeps its own words."""
    text = describe_with_notes(error)
    say(f"rlmenv: {with_flag_names(text) if isinstance(error, RLMEnvError) else text}")


class _WarningLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A live view replaces `sys.stderr` with a stream that writes above it. One write keeps threads' lines apart.
        with contextlib.suppress(OSError):
            sys.stderr.write(printable(one_line(with_flag_names(record.getMessage()), _LONGEST_WARNING)) + "\n")


@contextlib.contextmanager
def showing_model_warnings(*, quiet: bool) -> Iterator[None]:
    """Write each of the clients' warnings to stderr as one line, and unless `quiet` their waits for a rate limit."""
    clients, waits = logging.getLogger("rlmenv.llm"), logging.getLogger("rlmenv.llm.rate_limits")
    handler, level, propagate = _WarningLines(), waits.level, clients.propagate
    clients.addHandler(handler)
    clients.propagate = False  # A rubric's file may set up logging, which would show each line again.
    waits.setLevel(logging.ERROR if quiet else logging.INFO)
    try:
        yield
    finally:
        clients.removeHandler(handler)
        clients.propagate = propagate
        waits.setLevel(level)


def name_flags_in_warnings() -> None:
    """Make Python's warnings name flags, if it was our own code that called for them."""
    plain, ours = warnings.formatwarning, os.path.dirname(os.path.dirname(__file__)) + os.sep

    def formatted(message: Warning | str, category: type[Warning], filename: str, *place: Any, **more: Any) -> str:
        text = with_flag_names(str(message)) if filename.startswith(ours) else message
        return plain(text, category, filename, *place, **more)

    warnings.formatwarning = formatted


def exit_status(error: BaseException) -> int:
    """Return the status with which an error ends the command."""
    return BAD_USAGE if isinstance(error, ConfigError | InputError) else FAILED


def usage_record(usage: "Usage") -> dict[str, Any]:
    """Return a run's usage as JSON data."""
    return dataclasses.asdict(usage) | {"total_tokens": usage.total_tokens}


def describe_usage(usage: "Usage") -> str:
    """Return a run's usage in words."""
    cost = dollars(usage.cost_usd)
    return f"Model calls: {usage.calls:,}. Tokens: {usage.total_tokens:,}. Cost: {cost}."
