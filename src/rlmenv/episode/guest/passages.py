"""This module finds the passages that best match some words, by BM25 over sliding windows and with no index."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rlmenv.episode.guest.shortlist import LONGEST_GAP, LONGEST_WORD, Span, Window, shortlist
from rlmenv.places import describe_place, places_in, texts_in
from rlmenv.search_terms import lower, search_terms

SLICE_CHARS = 2**17  # Lower-casing a slice at a time keeps memory flat, and the slice in the processor's cache.
MOST_SCORED_WHOLE = 4_000_000
_SAMPLED_CHARS = 2**18
_SHORTLIST = 40
_SATURATION = 0.6


class Passage(str):
    """A passage is text that knows where it starts. `text` is the passage without the `[origin]` before it."""

    text: str
    source: str | None
    line: int
    page: int | None
    sheet: str | None

    @property
    def place(self) -> str:
        """This is where the passage starts, such as `report.pdf, page 3, line 41`."""
        return describe_place(self.source, self.line, self.page, self.sheet)


class Passages(list[str]):
    """A list that prints as paragraphs, which a model reads better than escaped strings."""

    located = False

    def __repr__(self) -> str:
        shown = (f"[{each.place}] {each.text}" if self.located and isinstance(each, Passage) else each for each in self)
        return "\n\n".join(map(str, shown)) or "(No passage has any of those words.)"


def find_passages(
    source: Any,
    query: str,
    top_k: int,
    size: int,
    *,
    name: str | None = None,
    located: bool = False,
    whole: bool = False,
) -> list[str]:
    """Return the `top_k` best passages of about `size` characters. In a collection, each names its origin.

    `name` is the source of a lone text. With `located`, the list prints each passage after its place. A trace from
    before there were places must print as it did then, since a replay compares output. For the same reason,
    `whole` scores every window of an input of any size.
    """
    if not isinstance(query, str):
        raise TypeError(f"The query is a str of words to look for, not a {type(query).__name__}.")
    if top_k < 1 or size < 20:
        raise ValueError("top_k must be at least 1 and size at least 20.")
    texts = list(texts_in(source))
    terms = search_terms(query)
    half = size // 2
    wanted = top_k * 3 + _SHORTLIST
    whole = whole or sum(len(text) for _, text in texts) <= MOST_SCORED_WHOLE
    hits, rarity = _candidates([text for _, text in texts], terms, half, None if whole else 2 * wanted)
    scores = _scores(hits, rarity)
    ranked = []
    for number, position in heapq.nlargest(wanted if whole else len(scores), sorted(scores), key=scores.__getitem__):
        text = texts[number][1]
        start, end = max(0, position * half), (position + 2) * half
        score = scores[number, position] + _closeness(lower(text[start:end]), terms, rarity)
        ranked.append((-score, number, start, end))

    chosen: list[tuple[int, int, int]] = []
    for _, number, start, end in sorted(ranked):
        if len(chosen) < top_k and not any(n == number and start < e and s < end for n, s, e in chosen):
            chosen.append((number, start, end))
    found = Passages(_passages(texts, [(n, *_widen(texts[n][1], start, end, half)) for n, start, end in chosen], name))
    found.located = located
    return found


def _candidates(
    texts: list[str], terms: list[str], half: int, wanted: int | None
) -> tuple[dict[str, Counter[Window]], dict[str, float]]:
    """Give each term's matches by half window, and its rarity. With `wanted`, only so many windows count."""
    spans = [
        (number, start, min(start + SLICE_CHARS, len(text)))
        for number, text in enumerate(texts)
        for start in range(0, len(text), SLICE_CHARS)
    ]
    total = sum(len(text) // half + 1 for text in texts)
    if wanted is None:
        hits = _hits(texts, spans, terms, half)
        return hits, {term: _rarity(len(hits[term]), total) for term in terms}

    heads = [(number, start, min(end, start + 4096)) for number, start, end in spans]
    sample = heads[:: sum(end - start for _, start, end in heads) // _SAMPLED_CHARS + 1]
    scale = total / sum((end - start) // half + 1 for _, start, end in sample)
    guess = {term: scale * len(cells) for term, cells in _hits(texts, sample, terms, half).items()}
    windows, seen = shortlist(texts, spans, {term: _rarity(guess[term], total) for term in terms}, half, wanted)
    cells = {(number, cell) for number, position in windows for cell in (position, position + 1) if cell >= 0}
    hits = _hits(texts, [(number, cell * half, (cell + 1) * half) for number, cell in cells], terms, half)
    return hits, {term: _rarity(max(guess[term], seen[term]), total) for term in terms}


def _hits(texts: list[str], spans: list[Span], terms: list[str], half: int) -> dict[str, Counter[Window]]:
    hits: dict[str, Counter[Window]] = {term: Counter() for term in terms}
    patterns = {term: re.compile(term) for term in terms}
    for number, start, end in spans:
        base = max(0, start - 1)
        piece = lower(texts[number][base : end + LONGEST_WORD])
        for term, pattern in patterns.items():
            starts = (base + match.start() for match in pattern.finditer(piece, start - base))
            hits[term].update((number, at // half) for at in starts if at < end)
    return hits


def _rarity(count: float, total: int) -> float:
    return math.log(1 + (max(0, total - count) + 0.5) / (count + 0.5))


def _scores(hits: dict[str, Counter[Window]], rarity: dict[str, float]) -> dict[Window, float]:
    scores: dict[Window, float] = defaultdict(float)
    for term, counts in hits.items():
        windows = counts + Counter({(number, position - 1): count for (number, position), count in counts.items()})
        for window, count in windows.items():
            scores[window] += rarity[term] * count * (1 + _SATURATION) / (count + _SATURATION)
    return scores


def _closeness(passage: str, terms: list[str], rarity: dict[str, float]) -> float:
    """Return a bonus for neighbours in the query that stand together in the passage too."""
    spans = {term: [match.span() for match in re.finditer(term, passage)] for term in terms}
    return sum(
        min(rarity[first], rarity[second]) / 2
        for first, second in pairwise(terms)
        if any(-1 <= start - end <= LONGEST_GAP for _, end in spans[first] for start, _ in spans[second])
    )


def _widen(text: str, start: int, end: int, reach: int) -> tuple[int, str]:
    """Widen the window by at most `reach` on each side to whole sentences, or else lines, or else words.

    The result is the position at which the passage starts, and its text.
    """
    before, after = text[max(0, start - reach) : start], text[end : end + reach]
    breaks = (r"[.!?\u3002][\"'\u201d\u2019]?\s|\n\s*\n", r"\n", r"\s")
    if start > reach:
        last = next((found for pattern in breaks if (found := list(re.finditer(pattern, before)))), None)
        before = before[last[-1].end() :] if last else ""
    if end + reach < len(text):
        first = next(filter(None, (re.search(pattern, after) for pattern in breaks)), None)
        after = after[: first.end()] if first else after[:20]
    passage = (before + text[start:end] + after).rstrip()
    return start - len(before) + len(passage) - len(passage.lstrip()), passage.lstrip()


def _passages(texts: list[tuple[str, str]], found: list[tuple[int, int, str]], name: str | None) -> Iterator[Passage]:
    """Make a `Passage` of each text's number, position and words."""
    starts = defaultdict(list)
    for number, start, _ in found:
        starts[number].append(start)
    places = {number: places_in(texts[number][1], starts[number]) for number in starts}
    for number, start, words in found:
        origin = texts[number][0]
        passage = Passage(f"[{origin}] {words}" if origin else words)
        passage.text, passage.source = words, origin or name
        passage.line, passage.page, passage.sheet = places[number][start]
        yield passage
