"""This module says what a reader is given beside a document's bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from rlmenv.inputs.notices import Notify


@dataclass(frozen=True)
class Reading:
    """A `Reading` holds the loader's rules for one document."""

    max_bytes: int  # It holds for the unpacked document, and for its text.
    encoding: str | None  # The one that the caller gave.
    notify: Notify
    attachment: Callable[[str, bytes], str]  # Converts an attachment by name and content, or raises `UnusableInput`.
