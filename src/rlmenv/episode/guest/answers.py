"""This module reads a cell's answer from a `FINAL` call, from the `answer` dict, or from a printed marker."""

import ast
import contextlib
import json
import re
import sys
import threading
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import Any

from rlmenv.episode.guest.arrays import without_arrays
from rlmenv.episode.guest.markers import Marker, find_markers
from rlmenv.episode.guest.values import to_json

MAX_ANSWER_CHARACTERS = 10_000_000

_AT_LINE_START = re.compile(r"^[ \t]*(?=FINAL(?:_VAR)?\()", re.MULTILINE)
_MAX_CANDIDATES = 64
_LISTED_VARIABLES = 30
# A marker with one value filled in, as `ast.unparse` writes it. Its end is known, whatever brackets the value holds.
_TEMPLATE = r"""f(['"]+)FINAL\(\{[^{}]*\}\)\1|'FINAL\(%s\)' % [\w.]+|'FINAL\(' \+ .* \+ '\)'"""


class Answers:
    """This collects at most one answer for each cell. With `typed`, an answer carries JSON for the host to check."""

    def __init__(self, namespace: dict[str, Any], reserved: Collection[str] = ()) -> None:
        self._namespace = namespace
        self._reserved = reserved
        self._lock = threading.Lock()
        self._called: dict[str, str] | None = None
        self._stale_threads: list[threading.Thread] = []
        self.typed = False

    def begin_question(self) -> None:
        """Forget the last question's `answer` dict, and ignore answers from the threads that it left running."""
        self._stale_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        if self._answer_dict() is not None:
            self._namespace["answer"] = {"content": "", "ready": False}

    def clear(self) -> None:
        self._called = None

    def FINAL(self, value: Any) -> str:
        """Give `value` as the final answer. The first call wins, and the cell runs on to its end."""
        answer = self._encode(value)
        with self._lock:
            if threading.current_thread() not in self._stale_threads:
                self._called = self._called or answer
        return f"FINAL({answer['text']})"

    def FINAL_VAR(self, name: str) -> str:
        """Give the value of the variable called `name` as the final answer."""
        return self.FINAL(self._look_up(name))

    def collect(self, printed: Marker | None) -> dict[str, str] | None:
        """Return this cell's answer, if any. Raise if the cell tried to give one that cannot be read."""
        answer = self._answer_dict() or {}
        if ready := bool(answer.get("ready")):
            answer["ready"] = False  # A refused answer, or the last question's, must not end the next cell.
        if self._called:
            return self._called
        if ready:
            if "content" not in answer:
                raise KeyError("answer['ready'] is set, but there is no answer['content'].")
            return self._encode(answer["content"])
        if printed:
            return self._encode(self._look_up(printed.value) if printed.names_variable else printed.value)
        return None

    def _look_up(self, name: object) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"FINAL_VAR takes a variable's name in quotes. For a {type(name).__name__}, call FINAL.")
        name = name.strip().strip("\"'")
        if name not in self._namespace:
            problem = f"FINAL_VAR: no variable is called {name[:80]!r}. Assign it first, or call FINAL(value)."
            known = ", ".join(variable[:80] for variable in self._variables()[-_LISTED_VARIABLES:])
            raise NameError(f"{problem} Your variables: {known}." if known else problem)
        value = self._namespace[name]
        if value is not None and value is self._answer_dict() and value.get("content") == "":
            raise ValueError("FINAL_VAR: answer['content'] is still empty. Call FINAL with the answer itself.")
        if isinstance(value, ModuleType | FunctionType):
            raise TypeError(
                f"FINAL_VAR: {name} is a {type(value).__name__}. For the word itself, call FINAL({name!r})."
            )
        return value

    def _variables(self) -> list[str]:
        """The names that the code has given to data, oldest first."""
        return [
            name
            for name, value in list(self._namespace.items())
            if not (name.startswith("_") or name in self._reserved or isinstance(value, ModuleType | FunctionType))
        ]

    def _answer_dict(self) -> Any:
        """Return `answer`, unless the code has taken that name for something else."""
        answer = self._namespace.get("answer")
        return answer if isinstance(answer, dict) and "ready" in answer else None

    def _encode(self, value: Any) -> dict[str, str]:
        if value is not None and value is self._answer_dict():
            value = value.get("content", value)
        answer = {"text": str.__str__(_as_text(value))}
        if len(answer["text"]) > MAX_ANSWER_CHARACTERS:
            raise ValueError(f"An answer may have {MAX_ANSWER_CHARACTERS:,} characters, not {len(answer['text']):,}.")
        if self.typed:
            answer["json"] = json.dumps(to_json(value))
        return answer


class PrintedMarkers:
    """This watches stdout, to tell a marker that a cell printed as its answer from one that stands in printed data.

    A marker counts if it starts a line and the model's own code spelt its opening. That is certain when the printing
    statement holds the literal. When the literal stands elsewhere in the code, as in `line = f"FINAL({x})"`, the marker
    counts unless `is_data` finds it in the context or in a sub-call's reply.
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
        # Each has its position, whether its print statement spelt it, and its length if that is known.
        self._candidates: list[tuple[int, bool, int | None]] = []
        self._at_line_start = True

    def read_code(self, code: str, filename: str) -> None:
        """Note where this cell spells a marker."""
        if "FINAL" not in code:
            return
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            tree = ast.parse(code)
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
        """Return the first marker that this cell printed as its answer."""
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
        """Return the cell and line that are writing now."""
        frame = sys._getframe().f_back
        while frame is not None and not frame.f_code.co_filename.startswith("<cell"):
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)


def _as_text(value: Any) -> str:
    try:
        return str(without_arrays(value))
    except RecursionError:  # The value holds itself, which `str` can write.
        return str(value)


def _spells_marker(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(_AT_LINE_START.search(node.value))


def _prints_marker(call: ast.Call) -> bool:
    match call:
        case ast.Call(func=ast.Name(id="print") | ast.Attribute(attr="write"), args=[first, *_]):
            return _starts_with_marker(first)
    return False


def _starts_with_marker(node: ast.AST) -> bool:
    """Tell whether this expression builds its text from a marker literal: plain, f-string, `+`, `%` or `.format`."""
    match node:
        case ast.JoinedStr(values=[first, *_]) | ast.BinOp(left=first):
            return _starts_with_marker(first)
        case ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _starts_with_marker(template)
    return _spells_marker(node)
