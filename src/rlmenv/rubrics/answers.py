"""Read the answer out of an observation, and numbers, words and lists out of an answer."""

import contextlib
import re
import unicodedata
from collections.abc import Mapping, Set, ValuesView
from typing import Any

from rlmenv.rubrics.literals import read_literal
from rlmenv.rubrics.numerals import UNSPACED
from rlmenv.types import Evidence

SEPARATORS = ",;，、"  # Between the items of a list in prose.

# Some characters, and the marks and Hangul letters that may attach to the last of them.
_PIECE = re.compile(r".{1,32}(?:[^\w\s]|[\u1160-\u11ff]){0,32}", re.DOTALL)
_TOKEN = re.compile(rf"(?:(?<!\w)-)?(?:\d+|(?<!\w)(?=\.\d))(?:[.,]\d+)*(?!\w)|[{UNSPACED}]|[^\W{UNSPACED}]+|\S")
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_COLLECTIONS = (list, tuple, range, Set, ValuesView)
_WRAPPING = re.compile(
    r"```\w*\n(.*)```|(?:frozenset|set|array|dict_keys|dict_values)\((.+)\)|(?i:(?:final )?answer):(.+)|(\[.*\])\.",
    re.DOTALL,
)
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:u?int|float|str_)\d*\(([^()]*)\)")
_NUMPY_ITEM = re.compile(r"'[^'\n]*'|-?\d++\.?\d*+")
_NUMPY_ROW = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})\s+|(?!))++(?:{_NUMPY_ITEM.pattern})?\]")


def field_of(record: Any, name: str, default: Any = None) -> Any:
    """Read a field of an observation, be it an object or the dict that it was saved as."""
    return record.get(name, default) if type(record) is dict else getattr(record, name, default)


def final_answer(observation: Any) -> Any:
    """Read the answer in an observation's metadata, or give `None`. The empty string is an answer."""
    metadata = field_of(observation, "metadata")
    return metadata.get("final_answer") if isinstance(metadata, Mapping) else None


def evidence_of(observation: Any) -> list[Evidence]:
    """Read the passages that the episode and its children have cited so far."""
    metadata = field_of(observation, "metadata")
    return [Evidence(**each) for each in metadata.get("evidence", ())] if isinstance(metadata, Mapping) else []


def compose(text: str) -> str:
    """Put text in Unicode's form NFC, a piece at a time: Python takes quadratic time to sort a run of marks."""
    return text if text.isascii() else _PIECE.sub(lambda piece: unicodedata.normalize("NFC", piece[0]), text)


def fold(value: object) -> str:
    """Remove the differences that a reader would not see as another answer: case, spacing and Unicode form."""
    return " ".join(compose(str(value)).casefold().replace("−", "-").split())


def tokens(text: str) -> list[str]:
    """Split text into words, numbers with their sign and decimals, and single marks of punctuation."""
    text = fold(text)
    spans: list[tuple[int, int]] = []
    for match in _TOKEN.finditer(text):
        start, end = match.span()
        # `\w` leaves out combining marks, which would cut Hindi or Thai words into pieces.
        is_attached = spans and spans[-1][1] == start
        if is_attached and (_is_mark(text[start]) or (_is_mark(text[start - 1]) and text[start].isalpha())):
            start = spans.pop()[0]
        spans.append((start, end))
    return [text[start:end] for start, end in spans]


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def is_word(token: str) -> bool:
    """Tell a word or a number from punctuation."""
    return any(character.isalnum() for character in token)


def read_collection(value: object) -> list[Any] | None:
    """List the members of a collection, or of the text of one in JSON or Python. Anything else gives `None`."""
    if isinstance(value, str):
        value = _literal(value.strip())
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, _COLLECTIONS) else None


def members_of(value: object) -> list[Any]:
    """List the members of a collection, or else the value alone."""
    return read_collection(value) or [value]


def unwrap_list(text: str) -> str:
    """Remove what a model or `str` puts around a list: a fence, a label, `dict_keys(...)`, NumPy's forms."""
    text = _NUMPY_SCALAR.sub(r"\1", text).strip()
    for _ in range(_WRAPPING.groups):
        if wrapped := _WRAPPING.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0].strip()
    return f"[{', '.join(_NUMPY_ITEM.findall(text))}]" if _NUMPY_ROW.fullmatch(text) else text


def _literal(text: str) -> object:
    if text == "set()":
        return set()
    if text[:1] not in ("[", "(", "{"):
        return None
    with contextlib.suppress(ValueError):
        return read_literal(text)
    return None


def split_items(text: str, separators: str) -> list[str]:
    """Split a list in prose into its items, without bullets. A separator inside brackets does not split."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "{}") and text.count(text[0]) == 1:
        text = text[1:-1]
    items, start, depth = [], 0, 0
    last_closing = max(text.rfind(")"), text.rfind("]"))
    for match in re.finditer(rf"[\[\](){re.escape(separators)}\n]", text):
        if match[0] in "[(":
            depth += match.start() < last_closing
        elif match[0] in "])":
            depth = max(0, depth - 1)
        elif depth == 0 or match[0] == "\n":
            items.append(text[start : match.start()])
            start, depth = match.end(), 0
    items.append(text[start:])
    return [item for raw in items if (item := _BULLET.sub("", raw.strip()))]
