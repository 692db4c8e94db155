"""This module holds what every reader shares: the loader's rules, and the errors that any format can meet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVarTuple

from rlmenv.errors import describe, install_command
from rlmenv.inputs.notices import Notify, UnusableInput, show_name, too_large

_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Reading:
    """A `Reading` holds the loader's rules for one document."""

    max_bytes: int  # It holds for the unpacked document, and for its text.
    encoding: str | None  # The one that the caller gave.
    notify: Notify
    attachment: Callable[[str, bytes], str]  # Converts an attachment by name and content, or raises `UnusableInput`.


def join_blocks(blocks: Iterable[str], max_bytes: int) -> str:
    """Return the blocks that have text, with a blank line between them. None is made once they are too large."""
    kept = []
    size = -1
    for block in blocks:
        if block.strip():
            kept.append(block.strip("\n").encode(errors="replace") + b"\n")  # This replaces any lone surrogate.
            size += len(kept[-1]) + 1
            if size > max_bytes:
                raise too_large(max_bytes, once="converted to text")
    return b"\n".join(kept).decode()


def text_or_reason(reading: Reading, convert: Callable[[*_Arguments], str], *arguments: *_Arguments) -> str:
    """Return the text of one part of a document, or a line that says why it has none, so that the rest is not lost."""
    try:
        return convert(*arguments)
    except UnusableInput as error:
        reading.notify(f"An attachment or another part was not read ({error.summary})")
        return f"[not read: {error.summary}]"


@contextmanager
def explaining_failure(kind: str, extra: str = "") -> Iterator[None]:
    """Turn a library's absence or failure into `UnusableInput`. `kind` is a name such as "PDF"."""
    try:
        yield
    except UnusableInput:
        raise
    except Exception as error:  # On a damaged file, these libraries raise all kinds.
        if extra and isinstance(error, ImportError):
            library, install = str(error.name).partition(".")[0], install_command(extra)
            library = f"python-{library}" if library in ("docx", "pptx") else library  # PyPI's docx is another package.
            raise UnusableInput(
                f"is a {kind}, and reading one needs {library}. Run {install}.",
                f"{kind} needs {library}: run {install}",
            ) from None
        cause = show_name(describe(error))
        raise UnusableInput(
            f"is a damaged {kind} ({cause}). Download or export it again.", f"damaged {kind}"
        ) from error
