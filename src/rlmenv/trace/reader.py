"""Read a trace. It may come from anywhere, so nothing in it is taken on trust."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from rlmenv.context import TRACE_JSON
from rlmenv.errors import InputError
from rlmenv.trace.events import SET_ASIDE, CallFinished, Event, Resumed, RunFinished, RunStarted
from rlmenv.trace.format import CONTEXT_LINE, FORMAT, VERSION, from_record
from rlmenv.trace.merging import merge_attempts
from rlmenv.types import Usage

_LONGEST_HEADER = 2**24


@dataclass(frozen=True)
class Trace:
    """A recorded run.

    Attributes:
        version: The version of the file's format.
        header: The settings with which the run began.
        events: In order. A resumed trace reads as one run, and a call that was made again keeps `~N` after its id.
        cut_off: Whether the file ends before its run did, as after a kill or while it is being written.
        path: The file that was read.
    """

    version: int
    header: Mapping[str, Any]
    events: list[Event] = field(repr=False)
    cut_off: bool = False
    path: Path = Path()
    _whole_bytes: int = field(default=0, repr=False)  # Where the last whole line ends.

    @property
    def settings(self) -> dict[str, Any]:
        """The header, with whatever a resume has changed."""
        settings = dict(self.header)
        for event in self.events:
            if isinstance(event, Resumed):
                settings |= event.settings
        return settings

    @property
    def questions(self) -> list[RunStarted]:
        """How each question began, in order. Children are left out."""
        return [event for event in self.events if isinstance(event, RunStarted) and event.parent is None]

    @property
    def usage(self) -> Usage:
        """Every call of every question."""
        return sum((event.usage for event in self.events if isinstance(event, CallFinished)), Usage())

    def usage_of(self, id: str) -> Usage:
        """Every call under a run, a turn or a cell."""
        calls = (event for event in self.events if isinstance(event, CallFinished))
        return sum((call.usage for call in calls if f"{call.id}.".startswith((f"{id}.", id + SET_ASIDE))), Usage())

    def ending(self, run: str) -> RunFinished | None:
        """How the run with this id ended, if it did."""
        return next(
            (event for event in reversed(self.events) if isinstance(event, RunFinished) and event.id == run), None
        )

    def stored_context(self) -> Any:
        """The context that the file holds. `read_trace` passes over it, so opening a large trace stays cheap."""
        with _open(self.path) as file:
            file.readline()
            try:
                return TRACE_JSON.loads(file.readline())["value"]
            except (ValueError, TypeError, LookupError, RecursionError):
                raise InputError(f"The trace {self.path} does not hold its whole context. Give the input.") from None


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace, up to its last whole event. Raises `InputError` for any other kind of file, or a damaged one."""
    path = Path(path).expanduser()
    events: list[Event] = []
    torn = False
    with _open(path) as file:
        first = file.readline(_LONGEST_HEADER)
        header, whole_bytes = _header(path, first), len(first)
        for number, (line, size) in enumerate(_lines(file), 2):
            try:
                events += [event] if line.strip() and (event := from_record(json.loads(line))) else []
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):
                    raise InputError(f"The trace {path} is damaged at line {number}: {_problem(error)}.") from None
                torn = True
                break
            whole_bytes += size
    events = merge_attempts(events)
    roots = [event for event in events if isinstance(event, RunStarted | RunFinished) and event.parent is None]
    cut_off = torn or not roots or isinstance(roots[-1], RunStarted)
    return Trace(header["version"], header, events, cut_off, path, whole_bytes)


def as_trace(trace: str | os.PathLike[str] | Trace) -> Trace:
    """Read a trace, unless it has been read already."""
    return trace if isinstance(trace, Trace) else read_trace(trace)


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"The trace {path} cannot be read ({error.strerror}). Check the path.") from None


def _header(path: Path, line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT or type(header.get("version")) is not int:
        raise InputError(f"{path} is {'not an rlmenv trace' if line else 'empty'}. Record a trace with --trace FILE.")
    if header["version"] > VERSION:
        raise InputError(
            f"{path} is a version {header['version']} trace, from a newer rlmenv. This one reads up to version "
            f"{VERSION}. Upgrade rlmenv to read it."
        )
    return header


def _lines(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Each line with its size. A stored context counts as a blank line, and is never held in memory."""
    piece = file.readline(len(CONTEXT_LINE))
    if piece == CONTEXT_LINE:
        size = len(piece)
        while piece and not piece.endswith(b"\n"):
            size += len(piece := file.readline(2**20))
        yield b"" if piece else CONTEXT_LINE, size
    elif piece:
        piece += b"" if piece.endswith(b"\n") else file.readline()
        yield piece, len(piece)
    for line in file:
        yield line, len(line)


def _problem(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return str(error) if type(error) is ValueError else "it is not JSON"
