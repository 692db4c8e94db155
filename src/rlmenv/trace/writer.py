"""Write a trace as the run goes."""

import json
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

from pydantic_core import PydanticSerializationError, to_json

from rlmenv import __version__
from rlmenv.context import TRACE_JSON, as_text, context_sha256
from rlmenv.errors import ConfigError, TraceWriteError
from rlmenv.run_folder import try_lock
from rlmenv.trace.credentials import Credentials
from rlmenv.trace.events import CallStarted, Event, Purpose, RunStarted, ToolCalled
from rlmenv.trace.excerpts import shortened
from rlmenv.trace.format import CONTEXT_LINE, FORMAT, VERSION, to_record
from rlmenv.trace.reader import Trace


@dataclass(frozen=True)
class TraceFile:
    """The place for a new trace, and the way in which it knows its context.

    With `paths` or `source`, the context is not stored.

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
    """An event sink that appends to a trace. An event is with the operating system at once, so it outlives a kill."""

    def __init__(self, path: Path, file: BinaryIO, credentials: Credentials) -> None:
        self.path = path
        self._file = file
        self._credentials = credentials
        self._lock = threading.Lock()
        self._failure: str | None = None
        if not try_lock(file):
            file.close()
            raise ConfigError(f"Another run is still writing the trace {path}. Wait for it, or stop it.")

    @classmethod
    def create(cls, target: TraceFile, context: Any, settings: Mapping[str, Any], credentials: Credentials) -> Self:
        """Begin a new file."""
        path, described = new_path(target), _context_entry(target, context)
        header = {"format": FORMAT, "version": VERSION, "rlmenv": __version__, "created": time.time(), **settings}
        header |= {"context": described, "metadata": dict(target.metadata)}
        writer = cls(path, create_private(path), credentials)
        try:
            writer._write(writer._encode(header), b"\n")
            if described["stored"]:
                writer._write(CONTEXT_LINE, writer._encode(TRACE_JSON.tag(context)), b"}\n")
        except BaseException:
            writer.close()
            path.unlink()
            raise
        return writer

    @classmethod
    def reopen(cls, trace: Trace, credentials: Credentials) -> Self:
        """Go on with a file after its last whole event."""
        try:
            file = open(trace.path, "r+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"The trace {trace.path} cannot be written ({error.strerror}). Resume a copy.") from None
        writer = cls(trace.path, file, credentials)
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
        self._write(self._encode(self._record(event)) + b"\n")

    def close(self) -> None:
        """Close the file, and give up its lock."""
        with self._lock:
            self._file.close()

    def _record(self, event: Event) -> dict[str, Any]:
        """The event as it is stored: what a cell sent is shortened, and errors lose their credentials."""
        record, clean = to_record(event), self._credentials.clean_error
        if isinstance(event, CallStarted) and event.purpose is Purpose.SUBCALL:
            prompt, *corrections = event.new_messages
            record["new_messages"] = [prompt | {"content": self._shortened(prompt["content"])}, *corrections]
        elif isinstance(event, RunStarted) and event.context is not None:
            record["context"] = self._shortened(as_text(event.context))
        elif isinstance(event, ToolCalled) and (raised := event.outcome.get("raise")):
            record["outcome"] = {"raise": raised | {"message": clean(raised["message"])}}
        return record | {name: clean(record[name]) for name in ("error", "outage") if record.get(name)}

    def _shortened(self, text: str) -> str:
        # Cleaned first, since a secret that the cut runs through would no longer be recognised.
        return shortened(self._credentials.clean_text(text))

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
            if self._failure is None and not self._file.closed:
                try:
                    for piece in pieces:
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
    """Give the file to create. Raises if it exists."""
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
