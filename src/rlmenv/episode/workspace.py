"""The workspace of a run that works for a person: the files that `input/` shows, and where `output/` goes."""

import contextlib
import hashlib
import os
import shutil
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlmenv.context import digest, has_packed, pack_objects, require_size
from rlmenv.episode.outputs import Delivery
from rlmenv.errors import InputError
from rlmenv.inputs import Inputs
from rlmenv.inputs.loaded import ScratchFolder
from rlmenv.sandbox.guest import landlock
from rlmenv.sandbox.limits import SandboxOptions

_HASHED_BYTES = 2**20


class InputFolder:
    """The private folder for which `input/` stands. It is removed when nothing refers to it."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files
        self._scratch = ScratchFolder()
        self._path: str | None = None
        self._lock = threading.Lock()

    def path(self, options: SandboxOptions) -> str:
        """Give the folder. The first call makes it, and blocks."""
        with self._lock:
            self._path = self._path or self._make(options)
            return self._path

    def _make(self, options: SandboxOptions) -> str:
        # Where nothing keeps a cell from writing through a link, it gets a copy.
        put = os.symlink if options.isolation != "none" and landlock.version() else shutil.copyfile
        folder = self._scratch.new_path()
        for key, path in self._files.items():
            try:
                os.makedirs(os.path.dirname(target := os.path.join(folder, key)), exist_ok=True)
                put(path, target)
            except OSError as error:
                problem = f"{key!r} cannot be put under input/ ({error.strerror})"
                raise InputError(f"{problem}. Exclude it, or set TMPDIR to a folder with more room.") from None
        return folder


@dataclass(frozen=True)
class Workspace:
    """A person's input, with its files. A REPL that is opened in a workspace has `input/` and `output/`.

    Attributes:
        inputs: The context, with its objects packed. Its files are those that were loaded, and those that it names.
        has_objects: Whether the context holds anything that is packed.
        was_loaded: Whether the context came from `load_inputs`, as the command's does.
        listings: What each path in the context holds. A listing keeps the files of any archive in it alive.
        delivery: Where the current question's files go, if they are delivered.
    """

    inputs: Inputs
    folder: InputFolder
    has_objects: bool
    was_loaded: bool
    listings: dict[str, Inputs] = field(repr=False)
    delivery: Delivery | None = None

    @classmethod
    def of(cls, context: Any, name: str | None = None) -> "Workspace":
        """Take an `Inputs`, or any context. This reads all of a context that is not text."""
        inputs = context if isinstance(context, Inputs) else Inputs(context)
        require_size(inputs.context)
        named = _NamedPaths(inputs)
        packed = pack_objects(inputs.context, named.place_of)
        inputs = replace(named.inputs, context=packed, name=name or inputs.name)
        return cls(inputs, InputFolder(inputs.files), has_packed(packed), isinstance(context, Inputs), named.listings)

    def files_digest(self) -> str | None:
        """Name the files by their sizes and first bytes, since their text may not show all that they hold."""
        files = self.inputs.files
        return digest({key: _mark(files[key]) for key in sorted(files)}) if files else None


class _NamedPaths:
    """The files and folders that a context names, which are added to `inputs` as they are met."""

    def __init__(self, inputs: Inputs) -> None:
        self.listings: dict[str, Inputs] = {}
        self._places: dict[str, str] = {}
        self._taken = {key.partition("/")[0] for key in inputs.files}
        self._parts = {part: dict(getattr(inputs, part)) for part in ("files", "only_files", "left_out")}
        self.inputs = replace(inputs, **self._parts)  # type: ignore[arg-type]

    def place_of(self, path: str) -> str:
        """Give the path that a file or a folder has in the REPL. It keeps its name, unless another has that."""
        path = os.path.abspath(os.path.expanduser(path))
        if path not in self._places:
            from rlmenv.inputs import list_files  # An episode with no paths need not import the readers.

            self.listings[path], place = list_files(path), Path(path).name
            while place in self._taken:
                place = f"{len(self.listings)}-{place}"
            self._taken.add(place)
            self._places[path], is_folder = place, os.path.isdir(path)
            for part, entries in self._parts.items():
                for key, value in getattr(self.listings[path], part).items():
                    entries[f"{place}/{key}" if is_folder else place] = value
        return f"input/{self._places[path]}"


def _mark(path: str) -> tuple[int, str] | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size, hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()
    return None
