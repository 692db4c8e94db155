"""Tell a marker that a cell printed as its answer from one that merely stands in printed data."""

import ast
import re
import sys
from collections.abc import Callable

from rlmenv.episode.guest.markers import Marker, find_markers

_AT_LINE_START = re.compile(r"^[ \t]*(?=FINAL(?:_VAR)?\()", re.MULTILINE)
_MAX_CANDIDATES = 64
# A marker with one value filled in, as `ast.unparse` writes it. Its end is known, whatever brackets the value holds.
_TEMPLATE = r"""f(['"]+)FINAL\(\{[^{}]*\}\)\1|'FINAL\(%s\)' % [\w.]+|'FINAL\(' \+ .* \+ '\)'"""


class PrintedMarkers:
    """Watches stdout. A marker counts if it starts a line and the model's own code spelt its opening.

    That is certain when the printing statement holds the literal. When the literal stands elsewhere in the code, as in
    `line = f"FINAL({x})"`, the marker counts unless `is_data` finds it in the context or in a sub-call's reply.
    """

    def __init__(self, is_data: Callable[[str], bool], max_characters: int) -> None:
        self._is_data = is_data
        self._max_characters = max_characters
        self._spelt = False
        self._printing_lines: dict[tuple[str, int] | None, bool] = {}  # Whether the line prints a bare template.
        self.clear()

    def clear(self) -> None:
        self._chunks: list[str] = []
        self._length = 0
        self._candidates: list[tuple[int, bool, int | None]] = []
        self._at_line_start = True

    def read_code(self, code: str, filename: str) -> None:
        """Note where this cell spells a marker."""
        if "FINAL" not in code:
            return
        try:
            tree = ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        self._spelt = self._spelt or any(_spells_marker(node) for node in ast.walk(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and _prints_marker(node):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                bare = re.fullmatch(_TEMPLATE, ast.unparse(node.args[0])) is not None
                self._printing_lines.update(((filename, line), bare) for line in lines)

    def on_stdout(self, text: str) -> None:
        if not self._spelt or not text:
            return
        if "FINAL" in text:
            for match in _AT_LINE_START.finditer(text):
                if match.start() or self._at_line_start:
                    bare = self._printing_lines.get(self._printer())
                    deliberate = bare is not None
                    if len(self._candidates) >= _MAX_CANDIDATES * (2 if deliberate else 1):
                        break
                    length = len(text) if bare and text.startswith("FINAL(") and text.endswith(")") else None
                    self._candidates.append((self._length + match.end(), deliberate, length))
        self._at_line_start = text.endswith("\n")
        if self._candidates and self._length < self._max_characters:
            self._chunks.append(text)
            self._length += len(text)

    def first(self) -> Marker | None:
        """The first marker that this cell printed as its answer."""
        output = "".join(self._chunks)
        for start, deliberate, length in self._candidates:
            rest = output[start:]
            if length is not None and length <= len(rest):
                return Marker(False, rest[len("FINAL(") : length - 1], 0, length)
            marker = next(find_markers(rest), None)
            if marker and marker.start == 0 and (deliberate or not self._is_data(rest[: marker.end])):
                return marker
        return None

    @staticmethod
    def _printer() -> tuple[str, int] | None:
        """The cell and line that are writing now."""
        frame = sys._getframe().f_back
        while frame is not None and not frame.f_code.co_filename.startswith("<cell"):
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)


def _spells_marker(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(_AT_LINE_START.search(node.value))


def _prints_marker(call: ast.Call) -> bool:
    match call:
        case ast.Call(func=ast.Name(id="print") | ast.Attribute(attr="write"), args=[first, *_]):
            return _starts_with_marker(first)
    return False


def _starts_with_marker(node: ast.AST) -> bool:
    """Whether this expression builds its text from a marker literal: plain, f-string, `+`, `%` or `.format`."""
    match node:
        case ast.JoinedStr(values=[first, *_]) | ast.BinOp(left=first):
            return _starts_with_marker(first)
        case ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _starts_with_marker(template)
    return _spells_marker(node)
