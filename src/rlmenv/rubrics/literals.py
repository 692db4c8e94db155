"""Read JSON and Python literals that a model wrote.

Each of Python's parsers is one call into C, during which no other thread runs. So a text is measured first.
"""

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_VALUES = 1_000_000
MAX_COLLECTIONS = 250_000
MAX_DEPTH = 100
_MAX_SAME_HASH = 16
_MAX_PYTHON_CHARACTERS = 1_000_000
_MAX_CODE_CHARACTERS = 100_000  # Outside strings, in one call of the parser.
_PIECE_CHARACTERS = 10_000
_SOURCE_NAME = "<answer>"

# A string is matched whole, closed or not, so that the brackets in it are passed over.
_STRING_OR_COMMENT = re.compile(
    r"""\"\"\"(?:[^"\\]++|\\.|"(?!"")|(?!))*+(?:\"\"\")?|'''(?:[^'\\]++|\\.|'(?!'')|(?!))*+(?:''')?"""
    r"""|"(?:[^"\\]++|\\.|(?!))*+"?|'(?:[^'\\]++|\\.|(?!))*+'?|#[^\r\n]*""",
    re.DOTALL,
)
_TOKEN = re.compile(rf"{_STRING_OR_COMMENT.pattern}|[][(){{}},]", re.DOTALL)
_DEPTH_CHANGE = {"[": 1, "(": 1, "{": 1, "]": -1, ")": -1, "}": -1}
_DIGITS = re.compile(r"[0-9]+")
_LONG_INTEGER_DIGITS = range(19, 4301)  # Shorter ones are their own hash, and Python reads no longer ones.
_NOT_IN_A_LITERAL = re.compile(r"[^\0-\x7f]|[fF][rR]?'")  # Unicode names and f-strings parse in quadratic time.


def too_complex(text: str) -> str | None:
    """Say why a literal would take too long to build, or give `None` if it would not."""
    depth = commas = collections = 0
    for count, token in enumerate(_TOKEN.finditer(text)):
        change = _DEPTH_CHANGE.get(token[0], 0)
        depth, commas, collections = depth + change, commas + (token[0] == ","), collections + (change > 0)
        if depth > MAX_DEPTH:
            return f"it is nested more than {MAX_DEPTH} deep"
        if collections > MAX_COLLECTIONS:
            return f"it holds more than {MAX_COLLECTIONS:,} lists and objects"
        if commas >= MAX_VALUES or count > 4 * MAX_VALUES:
            return f"it holds more than {MAX_VALUES:,} values"
    # Python does not randomize the hash of a number, and a set of n numbers with one hash takes n * n steps to build.
    long_integers = {match[0] for match in _DIGITS.finditer(text) if len(match[0]) in _LONG_INTEGER_DIGITS}
    hashes = Counter(hash(int(digits)) for digits in long_integers)
    return "too many of its numbers have one hash" if max(hashes.values(), default=0) > _MAX_SAME_HASH else None


def read_literal(text: str) -> Any:
    """Read JSON, or else a Python literal. Raise `ValueError` if the text is neither, or is too complex."""
    if problem := too_complex(text):
        raise ValueError(problem)
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return read_python_literal(text)


def read_python_literal(text: str) -> Any:
    """Read a Python literal, or raise `ValueError`. A long collection is read some members at a time."""
    if len(text) > _MAX_PYTHON_CHARACTERS:
        raise ValueError("it is too long for a Python literal")
    try:
        whole, *rest = map(_evaluate, _pieces(text))
        for part in rest:
            whole = whole | part if text[0] == "{" else whole + part
        repr(whole)  # A hexadecimal number may have more digits than Python will print.
    except (TypeError, OverflowError, RecursionError):
        raise ValueError("it is no literal") from None
    return whole


def _pieces(text: str) -> Iterator[str]:
    """Cut a long collection into shorter ones of the same kind."""
    opening, closing = text[:1], text[-1:]
    start, depth, last_comma = 1, 0, 0
    for token in _TOKEN.finditer(text, 1, len(text) - 1) if opening + closing in ("[]", "()", "{}") else ():
        if (depth := depth + _DEPTH_CHANGE.get(token[0], 0)) < 0:  # The brackets are no pair, as in "(1, 2), (3, 4)".
            break
        if token[0] == "," and depth == 0:
            if last_comma - start > _PIECE_CHARACTERS:  # The rest keeps a comma, without which it would be no tuple.
                yield opening + text[start:last_comma] + closing
                start = last_comma
            last_comma = token.end()
    yield opening + text[start:]


def _evaluate(text: str) -> Any:
    code = _STRING_OR_COMMENT.sub("'", text)
    is_plain = len(code) <= _MAX_CODE_CHARACTERS and not _NOT_IN_A_LITERAL.search(code)
    if not is_plain or (expression := parse_expression(text)) is None:
        raise ValueError("it is no literal")
    return ast.literal_eval(expression)


def parse_expression(text: str) -> ast.expr | None:
    """Parse a short Python expression, without the warnings that Python gives for one such as `'\\d'`."""
    # `catch_warnings` is not safe on threads. This filter hides nothing of the user's.
    warnings.filterwarnings("ignore", module=_SOURCE_NAME)
    try:
        return ast.parse(text, _SOURCE_NAME, "eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
