"""This module words what the loader tells people: why an input is unusable, and what was left out or guessed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

_NAMES_SHOWN = 3
_MOST_LINES = 20
_LONGEST_NAME = 200

Notify = Callable[[str], None]
"""A function that takes one notice about the input that is being read."""


class UnusableInput(Exception):
    """One input cannot become text. That is an error if the input was named, and a notice if it was found."""

    def __init__(self, problem: str, summary: str) -> None:
        self.problem = problem  # Follows the name of the input, and gives the fix.
        self.summary = summary  # The heading under which a notice lists inputs with this problem.


class NotText(UnusableInput):
    """A sound file has no text form, as an image or a database has none. Code may still open the file itself."""


def unreadable(error: OSError) -> UnusableInput:
    """Describe an input that the operating system would not read."""
    cause = error.strerror or str(error)
    fix = "Give your user read access to it" if isinstance(error, PermissionError) else "Check the path and try again"
    return UnusableInput(f"cannot be read ({cause}). {fix}.", f"unreadable: {cause}")


def too_large(max_bytes: int, *, once: str = "") -> UnusableInput:
    """Describe an input past the size limit. `once` names a step that made it larger, such as "decompressed"."""
    cause = f"larger than the limit of {show_size(max_bytes)}" + (f" once {once}" if once else "")
    return UnusableInput(f"is {cause}. Pass a part of it, or raise max_bytes.", f"{cause}; raise max_bytes")


@dataclass
class Notices:
    """What one load has to tell, by each input's key."""

    left_out: dict[str, str] = field(default_factory=dict)  # The values are reasons.
    notes: dict[str, list[str]] = field(default_factory=dict)  # The keys are headings.

    def add(self, key: str, heading: str) -> None:
        keys = self.notes.setdefault(heading, [])
        if keys[-1:] != [key]:
            keys.append(key)

    def merge(self, other: "Notices") -> None:
        self.left_out |= other.left_out
        for heading, keys in other.notes.items():
            self.notes.setdefault(heading, []).extend(keys)

    def lines(self) -> list[str]:
        return reason_lines("Left out", self.left_out) + note_lines(self.notes)


def reason_lines(fate: str, reasons: Mapping[str, str], most_names: int = _NAMES_SHOWN) -> list[str]:
    """Return a line for each reason, so that a thousand files with one cause make one line."""
    groups: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        groups.setdefault(f"{fate} ({reason})", []).append(key)
    return note_lines(groups, most_names)


def note_lines(groups: Mapping[str, Sequence[str]], most_names: int = _NAMES_SHOWN) -> list[str]:
    """Return a line for each heading, with its first keys. Past twenty headings, one line sums up the rest."""
    headings = list(groups)
    lines = [f"{show_name(each)}: {_show_some(groups[each], most_names)}" for each in headings[:_MOST_LINES]]
    if rest := {key for each in headings[_MOST_LINES:] for key in groups[each]}:
        lines.append(f"And likewise, for other causes: {_show_some(rest, _NAMES_SHOWN)}")
    return lines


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


def _show_some(names: Collection[str], most: int) -> str:
    shallowest = sorted(names, key=lambda name: (name.rstrip("/").count("/"), name))[:most]
    shown = ", ".join(map(show_name, shallowest))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown
