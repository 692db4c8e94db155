"""Read the answer out of an observation, and numbers, words and lists out of an answer."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Mapping, Set, ValuesView
from decimal import Decimal
from fractions import Fraction
from typing import Any

_LONGEST_NUMBER = 1000
_LONGEST_LITERAL = 1_000_000
_MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CURRENCY = "$€£¥"

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Kana and Han: each character counts as a word.
_PLAIN_FORMS = {ord("−"): "-", **{wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}}
_MARKUP = re.compile(r"</?[a-z]+>|[-=]>|^>(?= )")  # Its brackets are no "more than".
_TEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MINUS_DASH = re.compile(r"(?<![\w%])[–‐‑](?=\.?\d)")
_THIN_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")

_NUMBER = re.compile(
    rf"""(?P<inexact>(?:[<>≤≥≠±√]=?|!=|\b(?i:not|(?:more|less|fewer|greater)[ ]than|sqrt))[ ({{]?[{_CURRENCY}]?)?
    (?<![^\W{_UNSPACED}])(?<!(?<!\.)\.)(?<![A-Za-z]-)
    (?P<minus>(?:-|(?i:minus|negative)[ ])\**\\?[{_CURRENCY}]?)?
    (?P<digits>(?:[1-9]\d{{0,2}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)
    (?P<exponent>[eE][-+]?\d+)?
    (?:[ ]?/[ ]?(?P<divisor>\d+)(?!\.?\d))?
    (?P<magnitudes>(?:[ -]?(?i:{"|".join(_MAGNITUDES)})s?\b)*)
    (?P<unclear>[kKMB]\b|[ ]?(?:bn|mn|dozen)\b|[.,_]\d|[ ]?(?:[-+×]|\*\*?)[ ]?\d
        |[ ]?[\^π²³¹⁰-⁹¼-¾⅐-⅞百千万億亿])?""",
    re.VERBOSE,
)
_TOKEN = re.compile(rf"(?:(?<!\w)-)?(?:\d+|(?<!\w)(?=\.\d))(?:[.,]\d+)*(?!\w)|[{_UNSPACED}]|[^\W{_UNSPACED}]+|\S")
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_COLLECTIONS = (list, tuple, range, Set, ValuesView)
_WRAPPING = re.compile(
    r"```\w*\n(.*)```|(?:frozenset|set|array|dict_keys|dict_values)\((.+)\)|(?i:(?:final )?answer):(.+)|(\[.*\])\.",
    re.DOTALL,
)
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:u?int|float|str_)\d*\(([^()]*)\)")
_NUMPY_ITEM = re.compile(r"'[^'\n]*'|-?\d+\.?\d*")
_NUMPY_ROW = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM.pattern})\s+)++(?:{_NUMPY_ITEM.pattern})?\]")
_NOT_A_LITERAL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def field_of(record: Any, name: str, default: Any = None) -> Any:
    """Read a field of an observation, be it an object or the dict that it was saved as."""
    return record.get(name, default) if type(record) is dict else getattr(record, name, default)


def final_answer(observation: Any) -> Any:
    """Read the answer in an observation's metadata, or give `None`. The empty string is an answer."""
    metadata = field_of(observation, "metadata")
    return metadata.get("final_answer") if isinstance(metadata, Mapping) else None


def plain_numerals(text: str) -> str:
    """Rewrite typeset numbers in ASCII: full-width forms, minus signs, TeX's fractions, thin spaces."""
    text = _MINUS_DASH.sub("-", text.translate(_PLAIN_FORMS))
    return _TEX_FRACTION.sub(r"\1/\2", _THIN_GROUPING.sub(",", text))


def read_number(value: object) -> Fraction | None:
    """Read the one number in `value`, exactly. Give `None` if there is none, or several, as in a list of guesses."""
    if isinstance(value, bool):
        return None
    numbers = set()
    for match in _NUMBER.finditer(plain_numerals(_MARKUP.sub(" ", str(value)))):
        numbers.add(_number(match))
        if len(numbers) > 1:
            return None
    return numbers.pop() if numbers else None


def _number(match: re.Match[str]) -> Fraction | None:
    exponent = match["exponent"] or ""
    if match["inexact"] or match["unclear"] or len(match[0]) > _LONGEST_NUMBER or len(exponent) > len("e-308"):
        return None
    if (divisor := int(match["divisor"] or 1)) == 0:
        return None
    size = Fraction(Decimal(match["digits"].replace(",", "") + exponent)) / divisor
    for name, factor in _MAGNITUDES.items():
        size *= factor ** match["magnitudes"].lower().count(name)
    return -size if match["minus"] else size


def fold(value: object) -> str:
    """Remove the differences that a reader would not see as another answer: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFC", str(value)).casefold().replace("−", "-").split())


def tokens(text: str) -> list[str]:
    """Split text into words, numbers with their sign and decimals, and single marks of punctuation."""
    found: list[str] = []
    end = -1
    for match in _TOKEN.finditer(fold(text)):
        token = match[0]
        # `\w` leaves out combining marks, which would cut Hindi or Thai words into pieces.
        if match.start() == end and (_is_mark(token[0]) or (_is_mark(found[-1][-1]) and token[0].isalpha())):
            found[-1] += token
        else:
            found.append(token)
        end = match.end()
    return found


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
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _LONGEST_LITERAL:
        with contextlib.suppress(*_NOT_A_LITERAL):
            return ast.literal_eval(text)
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
