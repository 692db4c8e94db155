"""The folder `output/` of a REPL: reading it without trusting it, and delivering its files to a person."""

import contextlib
import errno
import hashlib
import itertools
import os
import stat
import tempfile
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from rlmenv.errors import ConfigError
from rlmenv.inputs.notices import show_size

MAX_FILES = 1000

_DEEPEST = 16
_NO_FOLLOW = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A cell may have left a link, or a pipe that would block.


@dataclass(frozen=True)
class Refusal:
    """The reason for which an entry of `output/` is not delivered."""

    reason: str


Changes: TypeAlias = dict[str, bytes | Refusal]
"""The content of files, or the reason for which it is not read, by their paths in `output/`."""

_LINK = Refusal("it is a link")
_STRAY = Refusal("it was not written under output/")


class OutputFolder:
    """The host's view of one REPL's `output/`, through the descriptor of its working folder. It outlasts the REPL."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor
        self._seen: dict[str, bytes | Refusal] = {}
        self._strays: set[str] = set()
        self._lock = threading.Lock()

    def changes(self, max_bytes: int) -> Changes:
        """Give each entry that is new or has changed since the last call. The folder may hold `max_bytes` in all."""
        with self._lock:
            if self._descriptor is None:
                return {}
            found = _read_folder(self._descriptor, max_bytes)
            marks = {
                name: hashlib.sha256(each).digest() if isinstance(each, bytes) else each for name, each in found.items()
            }
            seen, self._seen = self._seen, marks
        return {name: each for name, each in found.items() if seen.get(name) != marks[name]}

    def strays(self) -> Changes:
        """Name the new files that lie beside `output/`, where a model may have meant them for the user."""
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None:
                with os.scandir(self._descriptor) as entries:
                    names = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
                new, self._strays = sorted(names - self._strays), names
                return {f"../{name}": _STRAY for name in new[:MAX_FILES] if not name.startswith((".", "tmp"))}
        return {}

    def branch(self, descriptor: int) -> "OutputFolder":
        """Give the view of a fork's folder, in which what was taken here is not new."""
        branch = OutputFolder(descriptor)
        branch._seen, branch._strays = self._seen, self._strays
        return branch

    def close(self) -> None:
        """Let go of the folder, whose memory is then freed."""
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


def _read_folder(working: int, max_bytes: int) -> Changes:
    found: Changes = {}
    room = max_bytes
    with contextlib.closing(_entries(working, "output", "")) as entries:
        for name, entry in entries:
            if len(found) == MAX_FILES:
                found["..."] = Refusal(f"output/ may hold {MAX_FILES:,} files")
                break
            if isinstance(entry, Refusal) or (size := os.fstat(entry).st_size) > room:
                found[name] = entry if isinstance(entry, Refusal) else _too_large(max_bytes)
                continue
            with open(entry, "rb", closefd=False) as file:
                found[name] = file.read(size)
            room -= size
    return found


def _entries(folder: int, entry: str, name: str) -> Generator[tuple[str, int | Refusal], None, None]:
    """Yield each plain file at or under `entry` of `folder`, by its name below `name`, with an open descriptor."""
    shown = name or entry
    if entry.startswith(".") or not entry.isprintable():
        yield shown, Refusal("its name is hidden or unprintable")
        return
    try:
        descriptor = os.open(entry, _NO_FOLLOW, dir_fd=folder)
    except OSError as error:
        if error.errno != errno.ENOENT:
            yield shown, _LINK if error.errno == errno.ELOOP else Refusal(f"it cannot be read: {error.strerror}")
        return
    try:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            yield shown, _LINK if status.st_nlink > 1 else descriptor
        elif not stat.S_ISDIR(status.st_mode):
            yield shown, Refusal("it is not a plain file")
        elif name.count("/") >= _DEEPEST:
            yield shown, Refusal(f"it is more than {_DEEPEST} folders deep")
        else:
            for below in sorted(os.listdir(descriptor)):
                yield from _entries(descriptor, below, f"{name}/{below}" if name else below)
    finally:
        os.close(descriptor)


def _too_large(max_bytes: int) -> Refusal:
    return Refusal(f"it would pass the limit of {show_size(max_bytes)} for all files; raise max_out_bytes")


class Delivery:
    """The files that one question hands over, from its root and its children.

    Attributes:
        out: The folder that the user named. With none, the first file makes a temporary one, which is `folder`.
        files: Where each file is now.
        undelivered: The reason for each entry of `output/` that was not delivered, by its path there.
    """

    def __init__(self, out: Path | None, max_bytes: int) -> None:
        self.out = self.folder = out
        self.files: list[Path] = []
        self.undelivered: dict[str, str] = {}
        self._max_bytes = self._room = max_bytes
        self._lock = threading.Lock()

    def take(self, changes: Changes) -> list[Path]:
        """Deliver what is new in a REPL's `output/`, and say where those files are. This blocks."""
        with self._lock:
            earlier = len(self.files)
            for name, content in changes.items():
                if refusal := content if isinstance(content, Refusal) else self._deliver(name, content):
                    self.undelivered[name] = refusal.reason
            return self.files[earlier:]

    def recall(self, files: Iterable[str]) -> None:
        """List the files that a trace says were delivered, if they are still in the folder that the user named."""
        with self._lock:
            for path in map(Path, map(os.path.normpath, files)):
                if self.out and path.is_relative_to(self.out) and path.is_file() and path not in self.files:
                    self.files.append(path)

    def hand_over(self) -> tuple[list[Path], dict[str, str]]:
        """Give `files` and `undelivered`, and start again with the whole allowance."""
        with self._lock:
            files, undelivered = self.files, self.undelivered
            self.files, self.undelivered, self._room = [], {}, self._max_bytes
        return files, undelivered

    def _deliver(self, name: str, content: bytes) -> Refusal | None:
        if len(content) > self._room:  # Each child has a folder of its own, and the limits are the tree's.
            return _too_large(self._max_bytes)
        if len(self.files) == MAX_FILES:
            return Refusal(f"a run may deliver {MAX_FILES:,} files")
        try:
            self.folder = self.folder or Path(tempfile.mkdtemp(prefix="rlmenv-output-"))
            path = _write_beside(_make_folders(self.folder, name), content)
        except OSError as error:
            return Refusal(f"it cannot be written: {error.strerror}")
        if path not in self.files:
            self.files.append(path)
            self._room -= len(content)
        return None


def out_folder(out: str | os.PathLike[str] | None) -> Path | None:
    """Create the folder that a user named for a run's files, so that a mistake shows before anything is paid for."""
    if out is None:
        return None
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise ConfigError(f"out takes the path of a folder, such as 'results', not {out!r}.")
    folder = Path(out).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConfigError(f"No file can be delivered to {folder} ({error.strerror}). Name another folder.") from None
    return folder


def _names_like(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def _make_folders(top: Path, name: str) -> Path:
    """Make the folders above `name`. A link or a file of the user's that is in the way is stepped around."""
    *folders, last = name.split("/")
    for folder in folders:
        top = next(path for path in _names_like(top / folder) if not os.path.lexists(path) or _is(path, stat.S_IFDIR))
        top.mkdir(exist_ok=True)
    return top / last


def _write_beside(wanted: Path, content: bytes) -> Path:
    """Write a new file under the first free name. One that has this content already, as after a resume, will do."""
    for path in _names_like(wanted):
        with contextlib.suppress(FileExistsError), path.open("xb") as file:
            try:
                file.write(content)
                file.flush()
            except OSError:
                path.unlink()
                raise
            break
        with contextlib.suppress(OSError):
            if _is(path, stat.S_IFREG) and path.stat().st_size == len(content) and path.read_bytes() == content:
                break
    return path


def _is(path: Path, kind: int) -> bool:
    return stat.S_IFMT(path.lstat().st_mode) == kind
