"""This module resolves the sources that a caller names into inputs, each with its key in the context."""

import difflib
import io
import os
import re
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, BinaryIO

from rlmenv.errors import InputError
from rlmenv.inputs.archives import has_archive_name
from rlmenv.inputs.folders import Exclusions, FolderWalk, FoundFile, relative_name
from rlmenv.inputs.notices import Notices, show_name, unreadable

Source = str | os.PathLike[str] | BinaryIO
"""A file, a folder, a glob, "-" for standard input, or a binary stream."""

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_DESCRIPTOR = re.compile(r"/dev/stdin|/(?:dev|proc/\w+)/fd/\d+")


@dataclass(frozen=True)
class Input:
    """One file or stream to read."""

    key: str
    label: str  # What messages call it.
    origin: str | IO[bytes]
    size: int | None = None  # Known for regular files only.
    named: bool = True  # Otherwise it was found in a folder or by a glob.
    in_project: bool = False
    depth: int = 0  # How many archives or mails lie around it.
    counted: int = 0  # How much of it has counted toward the size limit already, with its archive or mail.

    @classmethod
    def of(cls, file: FoundFile) -> "Input":
        """Return the input for a file that a walk found."""
        return cls(file.key, file.key, file.path, file.size, named=False, in_project=file.in_project)

    @cached_property
    def name(self) -> str:
        """The name is the last part of the key."""
        return self.key.rpartition("/")[2]

    @cached_property
    def suffix(self) -> str:
        """The suffix is in lower case, and is the one before any `.gz`."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]


@dataclass(frozen=True)
class _PathSource:
    """A source in the file system: a file in `folder`, the files under it, or those that match a glob there."""

    label: str
    folder: str
    file: Input | None = None
    pattern: tuple[str, ...] = ()


def resolve_sources(sources: Sequence[Source], notices: Notices, exclusions: Exclusions) -> tuple[list[Input], bool]:
    """Return the inputs, sorted by key, and whether the context is a single string."""
    located = [_locate(source) for source in sources]
    places = [place for place in located if isinstance(place, _PathSource)]
    streams = {item.origin: item for item in located if isinstance(item, Input)}
    files: dict[str | IO[bytes], Input] = {}
    base = os.path.commonpath([place.folder for place in places]) if places else ""
    for place in places:
        for item in _files_at(place, base, notices, exclusions):
            is_root = item.named and len(located) == 1 and has_archive_name(item.key)  # Its name is in no key.
            if item.named and not is_root and (excluded := exclusions.match(item.key)):
                notices.left_out[excluded] = Exclusions.REASON
            elif item.named or item.origin not in files:
                files[item.origin] = item
    for item in files.values():
        notices.left_out.pop(item.key, None)  # One source left it out, and another asked for it.
    is_single = len(located) == 1 and (not places or (places[0].file is not None and bool(files)))
    return _with_distinct_keys([*files.values(), *streams.values()]), is_single


def label_of(source: Source) -> str:
    """Return what messages call a source."""
    if isinstance(source, str | os.PathLike):
        return "Standard input" if source == "-" else show_name(os.fsdecode(source))
    name = getattr(source, "name", None)
    if name in ("<stdin>", 0):
        return "Standard input"
    return show_name(name) if isinstance(name, str) and name else "The stream"


def _locate(source: Source) -> _PathSource | Input:
    if isinstance(source, str) and source == "-":
        return _stream_input(sys.stdin, "Standard input")
    if hasattr(source, "read") and not isinstance(source, os.PathLike):
        return _stream_input(source, label_of(source))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f'A source is a path, a glob, "-" or a binary stream, not {type(source).__name__}.')

    label, path = label_of(source), os.fsdecode(source)
    if not path or "\0" in path:
        raise InputError(f"'{label}' is not a path. Pass a file, a folder or a glob.")
    if not os.path.lexists(path):
        path = os.path.expanduser(path)
    if not os.path.lexists(path) and _WILDCARD.search(path) and not _is_url(path):
        return _glob_source(path, label)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{label} does not exist. {_advice_for_missing(path)}") from None
    except OSError as error:
        raise InputError(f"{label} {unreadable(error).problem}") from None

    path = _absolute(path)
    if stat.S_ISDIR(status.st_mode):
        return _PathSource(label, path)
    if _DESCRIPTOR.fullmatch(path):
        return Input("stdin" if path == "/dev/stdin" else "pipe", label, path)
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    return _PathSource(label, os.path.dirname(path), Input("", label, path, size))


def _stream_input(stream: object, label: str) -> Input:
    if stream is None or getattr(stream, "closed", False):
        raise InputError(f"{label} is closed. Name a file or folder, or pass an open stream.")
    if isinstance(stream, io.IOBase) and stream.isatty():
        raise InputError(f"{label} is a terminal, with nothing piped in. Name a file or folder, or pipe text in.")
    name = getattr(stream, "name", None)
    key = "stdin" if label == "Standard input" else os.path.basename(name) if isinstance(name, str) else ""
    binary = (
        io.BytesIO(stream.read().encode()) if isinstance(stream, io.StringIO) else getattr(stream, "buffer", stream)
    )
    return Input(relative_name(key or "stream", ""), label, binary)  # type: ignore[arg-type]


def _glob_source(path: str, label: str) -> _PathSource:
    """Split a glob after the last folder that exists, since a folder's name may hold brackets too."""
    parts = Path(path).parts
    fixed = max(count for count in range(len(parts)) if count == 0 or os.path.isdir(Path(*parts[:count])))
    return _PathSource(label, _absolute(str(Path(*parts[:fixed]))), pattern=parts[fixed:])


def _files_at(place: _PathSource, base: str, notices: Notices, exclusions: Exclusions) -> Iterator[Input]:
    if place.file:
        yield replace(place.file, key=relative_name(str(place.file.origin), base))
        return
    try:
        os.scandir(place.folder).close()
    except OSError as error:
        raise InputError(f"{place.label} {unreadable(error).problem}") from None
    found = list(FolderWalk(place.folder, base, notices, exclusions).files(place.pattern))
    if place.pattern and not found:
        advice = "; ".join(notices.lines()) or "Check the path or pattern; ** reaches into subfolders"
        raise InputError(f"{place.label} does not exist and matches no file to load. {advice}.")
    yield from map(Input.of, found)


def _with_distinct_keys(inputs: list[Input]) -> list[Input]:
    """Paths are distinct already. Two pipes are not, nor are standard input and a file called `stdin`."""
    by_key: dict[str, Input] = {}
    for item in inputs:
        key, number = item.key, 1
        while key in by_key:
            number += 1
            key = f"{item.key} ({number})"
        by_key[key] = item if key == item.key else replace(item, key=key)
    return [by_key[key] for key in sorted(by_key)]


def _absolute(path: str) -> str:
    """Links keep the name that the caller used, except before `..`, which only the file system can resolve."""
    return os.path.realpath(path) if os.pardir in Path(path).parts else os.path.abspath(path)


def _is_url(path: str) -> bool:
    return re.match(r"https?://", path) is not None


def _advice_for_missing(path: str) -> str:
    if _is_url(path):
        return "Download it first, or pipe it in."
    if os.path.islink(path):
        return "It is a link whose target is gone."
    folder, name = os.path.split(path)
    with suppress(OSError):
        for close in difflib.get_close_matches(name, os.listdir(folder or "."), n=1, cutoff=0.75):
            return f"Did you mean {show_name(os.path.join(folder, close))}?"
    return "Check the path, and quote it if it holds spaces."


def name_of(paths: Sequence[str]) -> str | None:
    """Name an input for a model. The folders above it are left out, since they are the user's own business."""
    if len(paths) != 1 or paths[0] == "-":
        return None  # Several inputs have their names as keys.
    return os.path.basename(os.path.abspath(paths[0]))
