"""This module holds `Inputs`, the account of what a load gave, and the folder that keeps its unpacked files."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmenv.inputs.notices import note_lines, reason_lines

_ONLY_FILES_NAMED = 20

_scratch_paths: set[str] = set()
os.register_at_fork(after_in_child=_scratch_paths.clear)  # A fork's exit must not remove what its parent uses.


class ScratchFolder:
    """A private temporary folder. It is made when it is first needed, and removed when nothing refers to it."""

    def __init__(self) -> None:
        self._path = ""
        self._count = 0

    def new_path(self) -> str:
        """Return a path in the folder that nothing has taken."""
        if not self._path:
            self._path = os.path.realpath(tempfile.mkdtemp(prefix="rlmenv-inputs-"))
            _scratch_paths.add(self._path)
            weakref.finalize(self, _remove, self._path)
        self._count += 1
        return os.path.join(self._path, str(self._count))

    def keep_only(self, paths: Iterable[str]) -> None:
        """Remove every other file, so that no copy of a secret stays behind."""
        kept = set(paths)
        for folder, _, names in os.walk(self._path) if self._path else ():
            for path in {os.path.join(folder, name) for name in names} - kept:
                os.unlink(path)


def remove_scratch_folders() -> None:
    """Remove every scratch folder, for a process that is about to end without its exit handlers."""
    for path in list(_scratch_paths):
        _remove(path)


def _remove(path: str) -> None:
    if path in _scratch_paths:
        _scratch_paths.discard(path)
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True, repr=False)
class Inputs:
    """A context, with the files behind it and an account of all that is not in it.

    Attributes:
        context: What `load_context` gives. If nothing is text, it is "" for one file and otherwise an empty mapping.
        name: The name of the one file, folder or glob that was loaded. For a single file, it is the key in `files`.
        files: The real path of every file that code may read, text or not, by its key.
        only_files: The reason for each key of `files` that is not in the context.
        left_out: The reason for each key that is in neither. The key of a folder ends in "/".
        notes: The keys that each guess or loss applies to, by its heading.
        key: The key of the one file or stream, such as "stdin", if the context is not a mapping.
        scratch: Holds the files that came from an archive or a pipe. They last while this object or a copy does.
    """

    context: Any
    name: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    only_files: Mapping[str, str] = field(default_factory=dict)
    left_out: Mapping[str, str] = field(default_factory=dict)
    notes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    key: str | None = None
    scratch: ScratchFolder | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        counts = f"{len(self._loaded())} loaded, {len(self.only_files)} only files, {len(self.left_out)} left out"
        return f"Inputs(name={self.name!r}, {counts})"

    def record(self) -> dict[str, Any]:
        """Return the whole account as JSON data."""
        return {
            "loaded": self._loaded(),
            "only_files": dict(self.only_files),
            "left_out": dict(self.left_out),
            "notes": {heading: list(keys) for heading, keys in self.notes.items()},
        }

    def lines(self) -> list[str]:
        """Return the account as a few lines, grouped by cause, that are safe to print."""
        most_names = max(3, _ONLY_FILES_NAMED // (len(set(self.only_files.values())) or 1))
        if len(self.only_files) <= _ONLY_FILES_NAMED:
            most_names = _ONLY_FILES_NAMED
        only_files = reason_lines("Only a file, not in the context", self.only_files, most_names)
        return only_files + reason_lines("Left out", self.left_out) + note_lines(self.notes)

    def _loaded(self) -> list[str]:
        if isinstance(self.context, Mapping):
            return [str(key) for key in self.context]
        key = self.key or self.name
        return [key] if key and key not in self.only_files else []
