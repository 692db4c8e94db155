"""Write a trace as the run goes."""

import asyncio
import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

from pydantic_core import PydanticSerializationError, to_json

from rlmenv.errors import ConfigError, RLMEnvError
from rlmenv.locks import try_lock
from rlmenv.text import excerpt
from rlmenv.trace.contexts import context_sha256, tagged
from rlmenv.trace.credentials import Credentials
from rlmenv.trace.events import (
    CallFinished,
    CallStarted,
    CellFinished,
    CellStarted,
    Event,
    Purpose,
    StepFinished,
    ToolCalled,
)
from rlmenv.trace.format import CONTEXT_LINE, FORMAT, KINDS, VERSION, release
from rlmenv.trace.reader import Trace
from rlmenv.types import Message, Usage

SUBCALL_PROMPT_CHARACTERS = 2000
"""How much of a sub-call's prompt is kept. In full, the prompts would repeat the context many times over."""

_UNPAID = frozenset({CallStarted, CellStarted, CellFinished, StepFinished})
_LONGEST_WAIT_S = 0.05
_KEYS = {kind: [item.name for item in fields(kind)] for kind in KINDS.values()}
_USAGE_KEYS = [item.name for item in fields(Usage)]
_NAMES = {kind: name for name, kind in KINDS.items()}


class TraceWriteError(RLMEnvError):
    """The trace cannot take another event, so the run stops rather than pay for calls that would be lost."""


@dataclass(frozen=True)
class TraceFile:
    """Where a trace goes, and how it knows its context. With `paths` or `source`, the context is not stored.

    Attributes:
        path: A new file, or a folder in which each run gets a new file.
        paths: The files, folders or globs from which `load_context(*paths, **loading)` gives the context.
        loading: The options with which `paths` were loaded.
        source: A label for a context that you can produce again, such as a task's id.
        sha256: `context_sha256(context)`, if you have it already.
        metadata: JSON data of your own, kept in the header.
    """

    path: str | os.PathLike[str]
    paths: Sequence[str | os.PathLike[str]] = ()
    loading: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    sha256: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike) or not os.fspath(self.path):
            raise ConfigError(f"trace takes the path of a new file, such as 'run.jsonl', not {self.path!r}.")
        if isinstance(self.paths, str | os.PathLike):
            object.__setattr__(self, "paths", (self.paths,))


TraceLike: TypeAlias = str | os.PathLike[str] | TraceFile


class TraceWriter:
    """An event sink. What was paid for is with the operating system when the call returns, so it outlives a kill.

    Events that cost nothing wait a moment to share a later write, since each write lets other threads take the GIL.
    """

    def __init__(self, path: Path, file: BinaryIO, secrets: Iterable[str]) -> None:
        self.path = path
        self._file = file
        self._credentials = Credentials(secrets)
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._waiting: list[bytes] = []
        self._flush_due = False
        if not try_lock(file):
            file.close()
            raise ConfigError(f"Another run is still writing the trace {path}. Wait for it, or stop it.")

    @classmethod
    def create(cls, target: TraceFile, context: Any, settings: Mapping[str, Any], secrets: Iterable[str]) -> Self:
        """Begin a new file."""
        path, described = new_path(target), _context_entry(target, context)
        header = {"format": FORMAT, "version": VERSION, "rlmenv": release(), "created": time.time(), **settings}
        header |= {"context": described, "metadata": dict(target.metadata)}
        writer = cls(path, create_private(path), secrets)
        try:
            writer._write(writer._encode(header), b"\n")
            if described["stored"]:
                writer._write(CONTEXT_LINE, writer._encode(tagged(context)), b"}\n")
        except BaseException:
            writer.close()
            path.unlink()
            raise
        return writer

    @classmethod
    def reopen(cls, trace: Trace, secrets: Iterable[str]) -> Self:
        """Go on with a file after its last whole event."""
        try:
            file = open(trace.path, "r+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"The trace {trace.path} cannot be written ({error.strerror}). Resume a copy.") from None
        writer = cls(trace.path, file, secrets)
        file.seek(trace._whole_bytes - 1)
        ending = file.read()
        if not ending or b"\n" in ending[1:]:
            file.close()
            raise ConfigError(f"The trace {trace.path} has changed since it was read. Resume it again.")
        file.truncate(file.seek(trace._whole_bytes))
        if not ending.startswith(b"\n"):
            writer._write(b"\n")
        return writer

    def __call__(self, event: Event) -> None:
        line = self._encode(self._record(event)) + b"\n"
        if type(event) not in _UNPAID or self._failure is not None:
            self._write(line)
            return
        with self._lock:
            self._waiting.append(line)
            if not self._flush_due:
                self._flush_due = True
                asyncio.get_running_loop().call_later(_LONGEST_WAIT_S, self._flush)

    def close(self) -> None:
        self._flush()
        with self._lock:
            self._file.close()

    def _flush(self) -> None:
        self._flush_due = False
        with contextlib.suppress(TraceWriteError):  # The next event raises it.
            self._write(b"")

    def _record(self, event: Event) -> dict[str, Any]:
        """The event in built-in types, which encode faster than dataclasses and enums do."""
        record: dict[str, Any] = {"event": _NAMES[type(event)]}
        for key in _KEYS[type(event)]:
            record[key] = getattr(event, key)
        if type(event) is CallStarted:
            record["purpose"] = str(event.purpose)
            if event.purpose is Purpose.SUBCALL:
                record["new_messages"] = list(map(self._shortened, event.new_messages))
        elif type(event) is CallFinished:
            record["purpose"] = str(event.purpose)
            record["usage"] = {key: getattr(event.usage, key) for key in _USAGE_KEYS}
        elif type(event) is ToolCalled and (raised := event.outcome.get("raise")):
            record["outcome"] = {"raise": raised | {"message": self._credentials.clean_error(raised["message"])}}
        if error := record.get("error"):
            record["error"] = self._credentials.clean_error(error)
        return record

    def _shortened(self, message: Message) -> Message:
        if len(text := message["content"]) <= SUBCALL_PROMPT_CHARACTERS:
            return message
        # Cleaned first, since a secret that the cut runs through would no longer be recognised.
        return message | {"content": excerpt(self._credentials.clean_text(text), SUBCALL_PROMPT_CHARACTERS)}

    def _encode(self, value: Any) -> bytes:
        try:
            line = to_json(value, fallback=_plain)
        except (PydanticSerializationError, UnicodeError):  # Text with a lone surrogate has no UTF-8.
            line = json.dumps(value, default=_plain, separators=(",", ":")).encode()
        if self._credentials.appear_in(line):
            return json.dumps(self._credentials.clean(json.loads(line)), separators=(",", ":")).encode()
        return line

    def _write(self, *pieces: bytes) -> None:
        with self._lock:
            if self._waiting:
                pieces, self._waiting = (b"".join([*self._waiting, *pieces]),), []
            if self._failure is None and not self._file.closed:
                try:
                    for piece in filter(None, pieces):
                        written = self._file.write(piece)
                        while written < len(piece):
                            written += self._file.write(memoryview(piece)[written:])
                except OSError as error:
                    self._failure = error.strerror or str(error)
            if self._failure is not None:  # For good: nothing may follow a torn line.
                raise TraceWriteError(
                    f"The trace {self.path} cannot be written ({self._failure}), so the run was stopped. "
                    "Free some space, then resume it."
                )


def new_path(target: TraceFile) -> Path:
    """The file to create. Raises if it exists."""
    path = Path(target.path).expanduser()
    if os.path.isdir(path) or os.fspath(target.path).endswith(os.sep):
        return path / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}.jsonl"
    if os.path.lexists(path):
        raise _exists(path)
    return path


def create_private(path: Path) -> BinaryIO:
    """Open a new, unbuffered file that only its owner can read."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))
    except OSError as error:
        problem = f"The trace {path} cannot be created ({error.strerror}). Choose another path."
        raise (_exists(path) if os.path.lexists(path) else ConfigError(problem)) from None


def _context_entry(target: TraceFile, context: Any) -> dict[str, Any]:
    return {
        "sha256": target.sha256 or context_sha256(context),
        "source": target.source,
        "paths": [os.path.abspath(os.path.expanduser(path)) for path in target.paths],
        "loading": dict(target.loading),
        "stored": not target.paths and target.source is None,
    }


def _plain(value: Any) -> Any:
    """JSON data for a value that has none of its own, such as an unusual expected answer."""
    if is_dataclass(value):
        return {item.name: getattr(value, item.name) for item in fields(value)}
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _exists(path: Path) -> ConfigError:
    return ConfigError(f"The trace {path} exists, and is never overwritten. Resume it, remove it, or name a new file.")
