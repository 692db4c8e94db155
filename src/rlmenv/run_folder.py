"""The folder in which a long run keeps its work, so that it can be resumed after a kill.

Evaluation and training each subclass `RunFolder` with their own file names and their own rules for settings.
"""

import contextlib
import fcntl
import os
import reprlib
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, Generic, Self, TypeVar

from rlmenv.errors import ConfigError, RLMEnvError

Record = TypeVar("Record")

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


class FolderWriteError(RLMEnvError):
    """A run's folder cannot be written, so the run stops instead of paying for work that would be lost."""


class RunFolder(ABC, Generic[Record]):
    """A run's folder, with a lock, stored settings, files that are replaced whole, and a JSON Lines log of records.

    Any process may read a folder. To write to one, enter `open` and then call `adopt` with the run's settings.

    Attributes:
        path: The folder that the user named.
        run: Where the run's own files are, which is `path` or a folder inside it. File names are relative to it.
    """

    kind: ClassVar[str]  # What the run is called in messages, such as "evaluation".
    subfolder: ClassVar[str] = ""
    lock_name: ClassVar[str]
    log_name: ClassVar[str]
    digest_settings: ClassVar[Mapping[str, str]] = {}  # What to say when one changes, as its value tells nothing.

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / self.subfolder
        self._log = self.run / self.log_name

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """Create the folder if it is new, and keep other writers out of it until the block ends."""
        folder = cls(path)
        try:
            folder._refuse_foreign_files()
            folder.run.mkdir(parents=True, exist_ok=True)
            lock = (folder.run / cls.lock_name).open("ab")
        except OSError as error:
            raise ConfigError(f"{path} cannot be used as a folder ({error.strerror}). Choose another.") from None
        with lock:
            if not try_lock(lock):
                raise ConfigError(f"Another {cls.kind} is running in {path}. Wait for it, or stop it.")
            yield folder

    @abstractmethod
    def adopt(self, settings: dict[str, Any]) -> None:
        """Begin a run with these settings, or resume the stored run if it has them. Refuse any other."""

    def write(self, name: str, content: str | bytes, *, mode: int = 0o666) -> None:
        """Replace one of the run's files, whole or not at all."""
        with self._writing():
            replace_file(self.run / name, [content.encode() if isinstance(content, str) else content], mode)

    def records(self) -> Iterator[Record]:
        """Read the log's records, oldest first. A last line that a kill cut short is passed over."""
        if not self._log.exists():
            return
        with self._log.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = self._parse(line)
                except ValueError:
                    if line.strip() and line.endswith(b"\n"):
                        self._on_damaged_line(number)
                else:
                    yield record

    @abstractmethod
    def _refuse_foreign_files(self) -> None:
        """Raise `ConfigError` if the folder has another program's files, which the run could overwrite."""

    @abstractmethod
    def _parse(self, line: bytes) -> Record:
        """Turn a line of the log into a record, or raise `ValueError`."""

    @abstractmethod
    def _on_damaged_line(self, number: int) -> None:
        """Raise an error for a whole line that is not a record, or return to pass over it."""

    def _append(self, line: str) -> None:
        """Add a line to the log. The operating system has it when this returns, so a kill cannot lose it."""
        with self._writing(), self._log.open("ab") as file:
            file.write(line.encode() + b"\n")

    def _mend_log(self) -> None:
        """Drop a last line that a kill cut short, or end one that lacks only its line break."""
        if not self._log.exists():
            return
        with self._writing(), self._log.open("r+b") as file:
            last = b"".join(deque(file, maxlen=1))
            if last.endswith(b"\n"):
                return
            try:
                self._parse(last)
            except ValueError:
                file.truncate(file.tell() - len(last))
            else:
                file.write(b"\n")

    def _changes(self, stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
        """Describe each setting that differs. A setting that only one release knows is not a change."""
        return [
            self.digest_settings.get(name, f"{name} was {_SHORT.repr(stored[name])} and is now {_SHORT.repr(now)}")
            for name, now in given.items()
            if stored.get(name, now) != now
        ]

    def _other_settings_error(self, changes: Sequence[str]) -> ConfigError:
        return ConfigError(
            f"{self.path} holds results with other settings: {'; '.join(changes)}. "
            "Restore those to resume, or choose another folder."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FolderWriteError(f"Cannot write to {self.path} ({error.strerror}). Mend that and resume.") from None


def try_lock(file: IO[Any] | int) -> bool:
    """Lock `file` until it is closed. Return false if another writer has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True


def replace_file(path: Path, pieces: Iterable[bytes], mode: int = 0o666) -> None:
    """Write a file so that a reader finds the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(pieces)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
