"""This module adds to the text of one PDF page what only its geometry shows, and what was filled in on it.

A PDF does not say that text is raised or struck. It draws the text smaller and higher, or draws a line across it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import floor, hypot
from typing import Any

from pypdf import PageObject, mult
from pypdf.generic import ContentStream, NameObject, NumberObject, create_string_object

from rlmenv.inputs.documents.marks import Marks, aside, comment, join_runs, marks_of

_SHOW_TEXT = (b"Tj", b"TJ", b"'", b'"')
_NO_MOVE = ([NumberObject(each) for each in (1, 0, 0, 1, 0, 0)], b"cm")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_INVISIBLE = 3  # A mode of drawing text.
_RADIO_BUTTON, _PUSH_BUTTON = 1 << 15, 1 << 16  # These are flags of a field.


@dataclass
class _Run:
    """A `_Run` is a piece of text, with the point at which its baseline starts."""

    text: str = ""
    x: float = 0
    y: float = 0
    size: float = 0  # It is 0 for text that is not upright, which gets no marks.
    was_placed: bool = False  # Otherwise it goes on from the run before, and `x` is where that one started.
    marks: Marks = frozenset()
    before: str = ""  # The fields and comments on its left.
    after: str = ""

    def pieces(self) -> list[tuple[str, Marks]]:
        text = self.text.rstrip() if self.after else self.text
        return [(self.before, frozenset()), (text, self.marks), (self.after + self.text[len(text) :], frozenset())]


def page_text(page: PageObject) -> str:
    """Return the text of a page, with each field and comment beside the text that is level with it."""
    drawing = _Drawing(_split_into_runs(page))
    if _RIGHT_TO_LEFT.search(drawing.text):  # pypdf puts such text in order only within a run.
        drawing = _Drawing(page)
    runs = drawing.runs
    inked = [run for run in runs if run.size and run.text.strip()]
    _mark_shifted(runs)
    _mark_struck(inked, drawing.rules)
    if sum(len(run.text) * (1 if "hidden" in run.marks else -1) for run in inked) > 0:  # It is the OCR of a scan.
        for run in runs:
            run.marks = frozenset()

    last = []
    for (left, bottom, _, top), text in sorted(_annotations(page)):
        level = [run for run in inked if bottom - 0.7 * run.size < run.y < top]
        if on_left := [run for run in level if run.x < left]:
            max(on_left, key=lambda run: (round(run.y), run.x)).after += f" {text}"
        elif level:
            min(level, key=lambda run: run.x).before += f"{text} "
        else:
            last.append(text)
    return "\n".join([join_runs(piece for run in runs for piece in run.pieces()).rstrip(), *last])


def _split_into_runs(page: PageObject) -> PageObject:
    """Return a copy of a page on which pypdf reports each string by itself, as it does after any `cm` operator."""
    copy = PageObject(page.pdf)
    copy.update(page)
    with suppress(AttributeError, KeyError):  # As in pypdf, a page without a readable drawing is blank.
        content = ContentStream(page["/Contents"].get_object(), page.pdf, "bytes")
        content.operations = [
            each for step in content.operations for each in ((_NO_MOVE, step) if step[1] in _SHOW_TEXT else (step,))
        ]
        copy[NameObject("/Contents")] = content
    return copy


class _Drawing:
    """A `_Drawing` follows pypdf through a page, and notes its runs of text and its level lines."""

    def __init__(self, page: PageObject) -> None:
        self.rules: list[tuple[float, float, float]] = []  # The left end, right end and height of each line.
        self._reported: list[_Run] = []
        self._next: _Run | None = None
        self._start: list[float] = []
        self._pen = (0.0, 0.0)
        self._state = {b"Tf": 0.0, b"Ts": 0.0, b"Tr": 0.0}  # The font's size, the rise, and the mode of drawing.
        self._saved: list[dict[bytes, float]] = []
        self.text = page.extract_text(visitor_operand_after=self._follow, visitor_text=self._report)
        self.runs: list[_Run] = []
        end = 0
        for run in self._reported:  # Older versions of pypdf report some text twice, so `text` has the last word.
            if self.text.startswith(run.text, end):
                self.runs.append(run)
                end += len(run.text)
        self.runs.append(_Run(self.text[end:]))

    def _report(self, text: str, *_: object) -> None:
        if text.strip() or (text and not self._reported):
            self._reported.append(replace(self._next or _Run(), text=text))
        elif text:
            self._reported[-1].text += text
        self._next = None

    def _follow(self, operator: bytes, operands: list[Any], page_matrix: list[float], text_matrix: list[float]) -> None:
        with suppress(IndexError, TypeError, ValueError):  # Viewers pass over a malformed operator.
            if operator in _SHOW_TEXT:
                a, b, c, d, x, y = start = mult(text_matrix, page_matrix)
                size = self._state[b"Tf"] * hypot(c, d) if a > 0 and abs(b) < 0.01 * a else 0.0
                marks = marks_of(hidden=self._state[b"Tr"] == _INVISIBLE)
                self._next = self._next or _Run("", x, y + self._state[b"Ts"] * d, size, start != self._start, marks)
                self._start = start
            elif operator in self._state:
                self._state[operator] = float(operands[-1])
            elif operator == b"q":
                self._saved.append(self._state.copy())
            elif operator == b"Q":
                self._state = self._saved.pop()
            elif operator in (b"m", b"l", b"re"):
                x, y, *extent = map(float, operands)
                last, self._pen = self._pen, _on_page(x, y, page_matrix)
                other = _on_page(x + extent[0], y + extent[1], page_matrix) if extent else last
                if operator != b"m" and abs(other[1] - self._pen[1]) < 2:
                    left, right = sorted((other[0], self._pen[0]))
                    self.rules.append((left, right, (other[1] + self._pen[1]) / 2))


def _on_page(x: float, y: float, matrix: list[float]) -> tuple[float, float]:
    return x * matrix[0] + y * matrix[2] + matrix[4], x * matrix[1] + y * matrix[3] + matrix[5]


def _mark_shifted(runs: list[_Run]) -> None:
    """Mark each run that touches larger text, and stands above or below its baseline."""
    for ordered in (runs, runs[::-1]):  # A mark may follow its text, or come before it.
        base = last = _Run()
        for run in ordered:
            first, second = (last, run) if ordered is runs else (run, last)
            touches = not first.text[-1:].isspace() and not second.text[:1].isspace()
            shift = (run.y - base.y) / base.size if base.size and 0 < run.size < 0.9 * base.size else 0
            marks = marks_of(raised=0.15 < shift < 0.8, lowered=-0.5 < shift < -0.05)
            if marks and (touches or last is not base) and not run.marks & {"raised", "lowered"}:
                run.marks |= marks
            else:
                base = run
            last = run


def _mark_struck(runs: list[_Run], rules: list[tuple[float, float, float]]) -> None:
    """Mark the runs that a line crosses, if it starts where one of them does, as a chart's grid line does not."""
    by_height = defaultdict(list)
    for run in runs:
        if run.was_placed and run.size < 100:
            for level in range(floor(run.y + 0.15 * run.size), floor(run.y + 0.45 * run.size) + 1):
                by_height[level].append(run)
    for left, right, height in set(rules):
        crossed = [
            run
            for run in by_height.get(floor(height), ())
            if left - 0.1 * run.size <= run.x <= right - 0.25 * run.size * len(run.text.strip())
        ]
        if any(run.x - left < 0.35 * run.size for run in crossed):
            for run in crossed:
                run.marks |= {"struck"}


def _annotations(page: PageObject) -> Iterator[tuple[tuple[float, ...], str]]:
    """Yield the rectangle and the text of each filled field, typed note and comment."""
    references = _entry(page, "/Annots")
    for reference in references if isinstance(references, list) else ():
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # A broken one must not cost the page.
            annotation = reference.get_object()
            kind, contents = annotation["/Subtype"], _text(_entry(annotation, "/Contents"))
            if kind == "/Widget":
                name = _text(_entry(annotation, "/TU") or _entry(annotation, "/T"))
                text = aside(" ".join(["field", *name.split()]), _field_value(annotation))
            else:
                text = "" if kind in ("/Link", "/Popup") else comment(_text(_entry(annotation, "/T")), contents)
            x1, y1, x2, y2 = (float(each.get_object()) for each in annotation["/Rect"])
            if text:
                yield (min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), text


def _field_value(widget: Any) -> str:
    kind, value = _entry(widget, "/FT"), _entry(widget, "/V")
    if kind == "/Sig":
        return "signed" if value else ""
    if kind == "/Btn":
        if (flags := _entry(widget, "/Ff") or 0) & _PUSH_BUTTON:
            return ""
        # The buttons of a group share one value, which is the name of the chosen one's state.
        states = _entry(_entry(widget, "/AP"), "/N") or [value]
        state = value if value in states and value is not None else _entry(widget, "/AS")
        if _text(state) in ("", "/Off"):
            return "not checked"
        is_plain = state in ("/Yes", "/On") and not flags & _RADIO_BUTTON
        return "checked" if is_plain else f"checked ({_text(state).removeprefix('/')})"
    options = [each.get_object() for each in _entry(widget, "/Opt") or ()]
    shown = {_text(each[0]): _text(each[1]) for each in options if isinstance(each, list)}
    return ", ".join(shown.get(each, each) for each in map(_text, value if isinstance(value, list) else [value]))


def _entry(item: Any, key: str) -> Any:
    """Return an entry of a dictionary or of its nearest parent that has it, or None."""
    for _ in range(32):  # The parents of a damaged file may form a loop.
        if not isinstance(item, dict):
            break
        if key in item:
            return item[key] if isinstance(item[key], dict | list | str | bytes | int | float) else None
        item = item["/Parent"] if "/Parent" in item else None  # noqa: SIM401 (`get` does not follow a reference.)
    return None


def _text(value: Any) -> str:
    value = value.get_object() if value is not None else ""
    value = value.get_data() if hasattr(value, "get_data") else value  # A long value may be a stream.
    return str(create_string_object(value) if isinstance(value, bytes) else value)
