"""An evaluation's folder: its settings, and its results in the order in which they came."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from rlmenv import __version__
from rlmenv.errors import ConfigError, InputError, RLMEnvError
from rlmenv.eval.records import EpisodeResult, Status, parse_result
from rlmenv.eval.settings import differences
from rlmenv.locks import try_lock

FORMAT, VERSION = "rlmenv-evaluation", 1
HEADER, RESULTS, SUMMARY, REPORT = "evaluation.json", "results.jsonl", "summary.json", "report.html"

_BLOCK = 65536


class ResultsWriteError(RLMEnvError):
    """The folder cannot take another result, so the evaluation stops rather than pay for what would be lost."""


class Folder:
    """Open for writing, by one process at a time. A result is with the operating system when `append` returns."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not (path / HEADER).exists():
                _require_unused(path)
            file = (path / RESULTS).open("a+b", buffering=0)
        except OSError as error:
            raise ConfigError(f"{path} cannot be used as a folder ({error.strerror}). Choose another.") from None
        with file:
            if not try_lock(file):
                raise ConfigError(f"Another evaluation is running in {path}. Wait for it, or stop it.")
            yield cls(path, file)

    def adopt(self, settings: dict[str, Any]) -> None:
        """Go on with the stored results if they have these settings. With none worth keeping, start afresh."""
        changes = differences(read_settings(self.path), settings) if (self.path / HEADER).exists() else None
        if changes and any(result.status is not Status.ERROR for result in self.results()):
            raise ConfigError(
                f"{self.path} holds results with other settings: {'; '.join(changes)}. "
                "Restore those to resume, or choose another folder."
            )
        if changes == []:
            self._mend_last_line()
        else:
            self._file.truncate(0)
            header = {"format": FORMAT, "version": VERSION, "rlmenv": __version__, "created": time.time()}
            self.write(HEADER, json.dumps(header | {"settings": settings}, indent=2).encode() + b"\n")
        for stale in (SUMMARY, REPORT):
            (self.path / stale).unlink(missing_ok=True)

    def results(self) -> Iterator[EpisodeResult]:
        return stored_lines(self.path)

    def append(self, result: EpisodeResult) -> None:
        line = json.dumps(result.to_dict(), separators=(",", ":")).encode() + b"\n"
        with self._writing():
            while line:
                line = line[self._file.write(line) :]

    def write(self, name: str, content: bytes, *, mode: int = 0o666) -> None:
        """Replace a file whole, or not at all."""
        path = self.path / name
        draft = path.with_name(f".{path.name}.part")
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(mode)
            draft.write_bytes(content)
            draft.replace(path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResultsWriteError(f"Cannot write to {self.path} ({error.strerror}). Mend that and resume.") from None

    def _mend_last_line(self) -> None:
        """Drop a line that a kill cut short, and end one that lacks only its line break."""
        descriptor, tail = self._file.fileno(), b""
        start = os.fstat(descriptor).st_size
        while start and b"\n" not in tail:
            step = min(start, _BLOCK)
            start -= step
            tail = os.pread(descriptor, step, start) + tail
        if last := tail.rpartition(b"\n")[2]:
            try:
                parse_result(last)
            except ValueError:
                self._file.truncate(start + len(tail) - len(last))
            else:
                self._file.write(b"\n")


def _require_unused(path: Path) -> None:
    for name in (RESULTS, SUMMARY, REPORT):
        if (path / name).exists() and (path / name).stat().st_size:
            raise ConfigError(f"{path} has a {name} but no {HEADER}, so it is not resumed. Choose another folder.")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        header = json.loads((path / HEADER).read_bytes())
        version = header["version"] if header["format"] == FORMAT else None
        if version > VERSION:  # type: ignore[operator]
            raise InputError(f"{path} has version {version} of the results format. Upgrade rlmenv to open it.")
        return dict(header["settings"])
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        raise InputError(f"{path} is not an evaluation's folder: its {HEADER} is missing or damaged.") from None


def stored_lines(path: Path) -> Iterator[EpisodeResult]:
    """Every whole line, even the errors that a later line has made good."""
    if not (path / RESULTS).exists():
        return
    with (path / RESULTS).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                result = parse_result(line)
            except ValueError:
                if line.strip() and line.endswith(b"\n"):
                    raise InputError(
                        f"Line {number} of {path / RESULTS} is damaged. Delete it, and its episode will run again."
                    ) from None
            else:
                yield result


def latest(lines: Iterator[EpisodeResult]) -> Iterator[EpisodeResult]:
    """One result for each episode. The errors that still stand come last."""
    errors = {}
    for result in lines:
        if result.status is Status.ERROR:
            errors[result.key] = result
        else:
            errors.pop(result.key, None)
            yield result
    yield from errors.values()


def read_results(folder: str | os.PathLike[str]) -> Iterator[EpisodeResult]:
    """The result of each episode in a folder, one at a time. The evaluation may still be running."""
    path = Path(folder).expanduser()
    read_settings(path)
    return latest(stored_lines(path))
