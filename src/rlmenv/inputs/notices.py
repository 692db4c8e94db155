"""This module words what the loader tells people: why an input is unusable, and what was left out or guessed."""

from collections import defaultdict
from collections.abc import Callable

_NAMES_SHOWN = 3
_LONGEST_NAME = 200

Notify = Callable[[str], None]
"""A function that takes one notice about the input that is being read."""


class UnusableInput(Exception):
    """One input cannot become text. That is an error if the input was named, and a notice if it was found."""

    def __init__(self, problem: str, summary: str) -> None:
        self.problem = problem  # Follows the name of the input, and gives the fix.
        self.summary = summary  # The heading under which a notice lists inputs with this problem.


def unreadable(error: OSError) -> UnusableInput:
    """Describe an input that the operating system would not read."""
    cause = error.strerror or str(error)
    fix = "Give your user read access to it" if isinstance(error, PermissionError) else "Check the path and try again"
    return UnusableInput(f"cannot be read ({cause}). {fix}.", f"unreadable: {cause}")


def too_large(max_bytes: int, *, once: str = "") -> UnusableInput:
    """Describe an input past the size limit. `once` names a step that made it larger, such as "decompressed"."""
    cause = f"larger than the limit of {show_size(max_bytes)}" + (f" once {once}" if once else "")
    return UnusableInput(f"is {cause}. Pass a part of it, or raise max_bytes.", f"{cause}; raise max_bytes")


class Notices:
    """The notices of one load, grouped by cause so that a thousand files with one cause make one line."""

    def __init__(self) -> None:
        self._left_out: defaultdict[str, set[str]] = defaultdict(set)
        self._notes: defaultdict[str, set[str]] = defaultdict(set)

    def leave_out(self, name: str, reason: str) -> None:
        self._left_out[reason].add(name)

    def add(self, name: str, heading: str) -> None:
        self._notes[heading].add(name)

    def include(self, name: str) -> None:
        """Take back a mention of a file that one source left out and another asked for."""
        for names in self._left_out.values():
            names.discard(name)

    def lines(self) -> list[str]:
        groups = {f"Left out ({reason})": names for reason, names in self._left_out.items()} | self._notes
        return [f"{heading}: {_show_some(names)}" for heading, names in groups.items() if names]


def show_name(name: str) -> str:
    """Return a name as one line of bounded length that cannot steer a terminal."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def show_size(size: int) -> str:
    """Return a size in GiB or MiB where that is exact, and otherwise in bytes."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if size % scale == 0:
            return f"{size // scale} {unit}"
    return f"{size:,} bytes"


def _show_some(names: set[str]) -> str:
    shallowest = sorted(names, key=lambda name: (name.rstrip("/").count("/"), name))[:_NAMES_SHOWN]
    shown = ", ".join(map(show_name, shallowest))
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else shown
