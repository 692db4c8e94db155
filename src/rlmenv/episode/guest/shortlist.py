"""This module picks the few windows of a huge input that are worth scoring, in one pass and with flat memory.

Scoring every window means visiting every match of every term, and a common word has millions. Here a window is judged
only by the rarity of the terms that it lacks, and then by whether it has them all as a phrase. Once enough good windows
are known, a better one must hold one of the rarest terms, or else the phrase, so only those are searched for.
"""

import heapq
import math
import re
from collections import Counter
from itertools import accumulate

from rlmenv.search_terms import lower

Span = tuple[int, int, int]  # A text's number, and a start and an end in it.
Window = tuple[int, int]  # A text's number, and a position in it counted in half windows.
_Terms = list[tuple[re.Pattern[str], float]]

LONGEST_WORD = 200
LONGEST_GAP = 12  # Words stand together if no more characters than this lie between them.
_PHRASE_WEIGHT = 1e-9


def shortlist(
    texts: list[str], spans: list[Span], rarity: dict[str, float], half: int, wanted: int
) -> tuple[list[Window], Counter[str]]:
    """Give the `wanted` windows that lack least, the first among equals, and in how many places each term was seen."""
    words = sorted(((re.compile(term), weight) for term, weight in rarity.items()), key=lambda term: -term[1])
    phrase = re.compile(rf"[\s\S]{{0,{LONGEST_GAP}}}".join(rarity))
    terms = [*words, (phrase, _PHRASE_WEIGHT)]
    # A window with none of the words before one lacks at least this much.
    least_lack = [lack + _PHRASE_WEIGHT for lack in accumulate((weight for _, weight in words), initial=0.0)]
    fold = _lower_roughly if all(re.match(r"[a-z0-9]+\(", term) for term in rarity) else lower
    best: list[tuple[float, int, int]] = []  # A heap whose top is the window to drop next, so all of it is negated.
    seen: Counter[str] = Counter()
    worst = math.inf
    for number, start, end in spans:
        if not (worst and words):
            break
        text, base = texts[number], max(0, start - 2 * half - 1)
        piece = fold(text[base : end + 2 * half + LONGEST_WORD])
        cells: set[int] = set()
        for lead in [word for (word, _), lack in zip(words, least_lack, strict=False) if lack < worst] or [phrase]:
            found = {at // half for match in lead.finditer(piece, start - base) if (at := base + match.start()) < end}
            seen[lead.pattern] += len(found)
            cells |= found

        for cell in sorted(cells):
            # One rough look at both windows that hold the cell rules out most.
            if _lack(terms, piece, (cell - 1) * half - base, 3 * half, worst) >= worst:
                continue
            for position in (cell,) if cell - 1 in cells else (cell - 1, cell):
                before = max(0, position * half - 1)
                window = lower(text[before : (position + 2) * half + LONGEST_WORD])
                if (lack := _lack(terms, window, position * half - before, 2 * half, worst)) < worst:
                    heapq.heappush(best, (-lack, -number, -position))
                if len(best) > wanted:
                    heapq.heappop(best)
                    worst = -best[0][0]
    return [(-number, -position) for _, number, position in best], seen


def _lack(terms: _Terms, piece: str, start: int, length: int, worst: float) -> float:
    """Add up the weights of the terms that start nowhere in a stretch of `piece`, until that reaches `worst`."""
    lack, end = 0.0, start + length
    for pattern, weight in terms:
        match = pattern.search(piece, start, end + LONGEST_WORD)
        if not (match and match.start() < end) and (lack := lack + weight) >= worst:
            break
    return lack


def _lower_roughly(text: str) -> str:
    """Lower only ASCII's letters, which is several times faster. A term in ASCII loses no match by it, but may gain."""
    if text.isascii():
        return text.lower()
    return text.replace("\u0130", "I").encode("latin-1", "replace").lower().decode("latin-1")
