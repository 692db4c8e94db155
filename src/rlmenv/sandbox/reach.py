"""This module refuses to run where cells could read a task file, a trace or an evaluation folder."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator

from rlmenv.errors import ConfigError
from rlmenv.sandbox.guest import readable
from rlmenv.sandbox.guest.files import is_within
from rlmenv.sandbox.limits import SandboxOptions

MAX_SEARCHED_FILES = 20_000
_OPTION = "readable_paths (--allow-read)"
_STORED_RUN = re.compile(rb'\{\s*"format":\s*"rlmenv-(trace|evaluation)"')


def require_out_of_reach(options: SandboxOptions, paths: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Raise `ConfigError` if cells with these options could read answers. Call this before episodes that are scored.

    `paths` are the files and folders that hold answers, or will. Earlier traces and evaluation folders are looked for
    too, so this reads the disk.
    """
    named = [os.path.realpath(path) for path in options.readable_paths]
    places = {_OPTION: named, "The Python installation": readable.installation()}
    for path in paths:
        real = os.path.realpath(os.path.expanduser(path))
        for place, folders in places.items():
            if any(is_within(real, folder) or is_within(folder, real) for folder in folders):
                raise _refusal(place, real)
    for file in itertools.islice(_entries_under(named), MAX_SEARCHED_FILES):
        if kind := _kind_of_stored_run(file):
            raise _refusal(_OPTION, os.path.dirname(file) if kind == "evaluation" else file)


def _refusal(place: str, path: str) -> ConfigError:
    return ConfigError(f"{place} would let cells read the answers in {path}. Keep that outside what cells may read.")


def _entries_under(paths: list[str]) -> Iterator[str]:
    """Yield the paths and all that lies under them, nearest first. A link grants nothing, so links are passed over."""
    pending = deque(paths)
    yield from paths
    while pending:
        try:
            with os.scandir(pending.popleft()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    if not entry.is_symlink():
                        yield entry.path
        except OSError:
            continue


def _kind_of_stored_run(path: str) -> str | None:
    """Tell a trace or an evaluation's settings by their first bytes, since a trace may have any name."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb", buffering=0) as file:
            found = _STORED_RUN.match(file.read(64))
    except OSError:
        return None
    return found[1].decode() if found else None
