"""This module finds where a quotation stands in a context.

The quotation and the input are both split into tokens, which are words, numbers and single marks, and a match is a run
of the same tokens. So white space does not count, and a match cannot start or end inside a word. The input is read a
slice at a time and searched with `str.find`, which takes linear time whatever the quotation is.
"""

import re
from collections.abc import Iterator
from typing import Any

from rlmenv.places import places_in, texts_in
from rlmenv.search_terms import UNSPACED
from rlmenv.text import one_line
from rlmenv.types import Evidence

MAX_QUOTE_CHARACTERS = 2000
SLICE_CHARACTERS = 64_000
_LONGEST_MATCH = 4 * MAX_QUOTE_CHARACTERS  # The input may have more white space than the quotation.
_MARGIN = 20  # Enough of the text on each side of a match to see whether a word goes on.
_SHORTEST_PASSAGE = 80

_VARIANTS = {"'": "‘’‚‛", '"': "“”„‟", "-": "‐‑‒–—―−", " ": "\u200b\ufeff"}
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
_FORGIVEN_BYTES = "".join([_SPACES, *_VARIANTS, *_VARIANTS.values()]).encode()

# `\w` leaves out combining marks: accents, and the vowels of Hebrew, Arabic and the scripts of India.
_LETTERS = rf"(?:[^\W_{UNSPACED}]++|[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0971-\u0dff]|(?!))++"
_SIGN = r"(?<![\w.-])-*+\.?(?=\d)"
_TOKEN = re.compile(rf"(?:{_SIGN})?{_LETTERS}(?:(?:'|(?<=\d)[.,](?=\d)){_LETTERS}|(?!))*+|-++|\S")

_LABEL = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])+)\]\s+")
_LONGEST_LABEL = 500
_POSITION = re.compile(r"\d+|(?:.*, )?line \d+")

Span = tuple[int, int]


def locate(context: Any, quote: str, source: str | None = None, name: str | None = None) -> Evidence:
    """Find `quote` in `context`, or in its part `source`. A context that is one text is called `name`.

    An exact match wins over one that differs in white space, or in the style of its quotation marks and dashes.

    Raises:
        ValueError: The quotation is empty, too long or not there. The message is for the model.
    """
    quote = quote.strip()
    label = _LABEL.match(quote, 0, _LONGEST_LABEL)
    words = quote[label.end() :] if label else quote
    if len(words) > MAX_QUOTE_CHARACTERS:
        raise ValueError(f"A quotation may have {MAX_QUOTE_CHARACTERS:,} characters. Cite only the sentences you need.")
    if not _plain(words).strip():
        raise ValueError("The quotation is empty. Give a passage of the input, word for word.")

    def texts() -> Iterator[tuple[str, str]]:
        for path, text in texts_in(context):
            key = path or name or ""
            if not source or f"{key}/".startswith(f"{source}/"):
                yield key, text

    def readings() -> Iterator[tuple[str, str, str]]:
        """Pair each text with the quotation, and then with what follows a label that `find_passages` may have put."""
        yield from ((key, text, quote) for key, text in texts())
        if label:
            yield from ((key, text, words) for key, text in texts() if _names(label[1], key))
        if label and _POSITION.fullmatch(label[1]):  # The passage may have come from a piece of the input.
            yield from ((key, text, words) for key, text in texts())

    if source and not any(texts()):
        raise ValueError(f"The input has no text called {one_line(source)!r}. Leave out source to search all of it.")
    for find in (_exact, _loose, _cut_from_unbroken_text):
        for key, text, wanted in readings():
            if span := find(text, wanted):
                line, page, sheet = places_in(text, [span[0]])[span[0]]
                return Evidence(key or None, line, text[span[0] : span[1]], page, sheet)
    if any(wanted in text for _, text, wanted in readings()):
        raise ValueError("That quotation starts or ends inside a word or a number. Quote the whole sentence or line.")
    raise ValueError(
        f"That quotation is not in {repr(one_line(source)) if source else 'the input'}. "
        "Copy one passage word for word, with nothing changed or left out."
    )


def _names(label: str, key: str) -> bool:
    return f"/{key}".endswith(f"/{label}") or label.startswith(f"{key}, ")


def _exact(text: str, quote: str) -> Span | None:
    start = text.find(quote)
    while start >= 0:
        for first, last in _matches(text, quote, start):
            if text[first:last] == quote:
                return first, last
        start = text.find(quote, start + SLICE_CHARACTERS)
    return None


def _loose(text: str, quote: str) -> Span | None:
    outline = _outline(quote)
    for start in range(0, len(text), SLICE_CHARACTERS):
        if outline in _outline(text[start : start + SLICE_CHARACTERS + _LONGEST_MATCH]):  # Far quicker than tokens.
            for span in _matches(text, quote, start):
                return span
    return None


def _cut_from_unbroken_text(text: str, quote: str) -> Span | None:
    """Find a passage of text that has no spaces, such as compact JSON, which `find_passages` cuts inside a word.

    The span takes in some more characters on such a side, so that the evidence shows how the word goes on.
    """
    if len(quote) < _SHORTEST_PASSAGE or (start := text.find(quote)) < 0:
        return None
    end = start + len(quote)
    sides = text[max(0, start - _MARGIN) : start][::-1], text[end : end + _MARGIN]
    before, after = (len(re.split(r"\s", side)[0]) for side in sides)
    return (start - before, end + after) if {before, after} <= {0, _MARGIN} else None


def _matches(text: str, quote: str, start: int) -> Iterator[Span]:
    """Yield each run of the quotation's tokens that begins in the slice at `start`."""
    offset = max(0, start - _MARGIN)
    piece = _plain(text[offset : start + SLICE_CHARACTERS + _LONGEST_MATCH + _MARGIN])
    tokens, wanted = _spaced(piece), _spaced(_plain(quote))
    if (at := tokens.find(wanted)) < 0:
        return
    spans = [token.span() for token in _TOKEN.finditer(piece)]
    index, counted, length = 0, 0, wanted.count(" ") - 1
    while at >= 0:
        index, counted = index + tokens.count(" ", counted, at), at
        first, last = offset + spans[index][0], offset + spans[index + length - 1][1]
        if start <= first < start + SLICE_CHARACTERS and last - first <= _LONGEST_MATCH:
            yield first, last
        # A match that begins in the margin must not hide one that overlaps it.
        at = tokens.find(wanted, at + (1 if first < start else len(wanted) - 1))


def _plain(text: str) -> str:
    """Straighten quotation marks and dashes. Every character keeps its position."""
    for plain, variants in _VARIANTS.items():
        for variant in variants:
            text = text.replace(variant, plain)
    return text


def _spaced(text: str) -> str:
    """Put one space on each side of every token. A dash that is typed as two hyphens becomes one."""
    return re.sub("--+", "-", f" {' '.join(_TOKEN.findall(text))} ")


def _outline(text: str) -> bytes:
    """Drop every byte that a forgiven character has. What is left of a quotation is in what is left of its source."""
    return text.encode(errors="surrogatepass").translate(None, _FORGIVEN_BYTES)
