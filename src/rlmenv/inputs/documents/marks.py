"""This module writes down what a document shows by the look of its text, in the same way for every format."""

import re
from collections.abc import Iterable
from itertools import groupby

# Each is closed on both sides, so that marked text never runs into a number beside it. The first is the innermost.
_MARKS = {
    "raised": "^{{{}}}",
    "lowered": "_{{{}}}",
    "struck": "~~{}~~",
    "inserted": "[inserted: {}]",
    "placeholder": "[placeholder: {}]",
    "hidden": "[hidden: {}]",
}
_LINE = re.compile(r"\S(?:.*\S)?")

IMAGE = "[image]"
"""What stands for a picture that has no description."""

Marks = frozenset[str]
"""The names of the marks that apply to a piece of text."""


def marks_of(**looks: object) -> Marks:
    """Return the marks whose arguments are true, as in `marks_of(struck=font.strike)`."""
    return frozenset(name for name, applies in looks.items() if applies)


def marked(text: str, marks: Marks) -> str:
    """Return a text with each of its lines in these marks. The space around a line stays outside them."""
    if not marks:
        return text

    def wrap(line: re.Match[str]) -> str:
        wrapped = line[0]
        for name, form in _MARKS.items():
            wrapped = form.format(wrapped) if name in marks else wrapped
        return wrapped

    return _LINE.sub(wrap, text)


def join_runs(runs: Iterable[tuple[str, Marks]]) -> str:
    """Join pieces of text. Neighbours that look the same share their marks, as editors split text anywhere."""
    groups = groupby((run for run in runs if run[0]), key=lambda run: run[1])
    return "".join(marked("".join(text for text, _ in group), marks) for marks, group in groups)


def aside(label: str, text: str) -> str:
    """Return text that stands outside the flow, such as a comment, on one line in brackets. Blank text gives ""."""
    return f"[{label}: {one_line(text)}]" if text.strip() else ""


def comment(author: str | None, text: str) -> str:
    """Return a comment as an aside that names its author."""
    return aside(f"comment by {one_line(author)}" if author else "comment", text)


def one_line(text: str) -> str:
    """Return a text with each stretch of white space as one space."""
    return " ".join(text.split())
