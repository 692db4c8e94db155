"""This module picks the few windows of a huge input that are worth scoring, in one pass and with flat memory.

Scoring every window means visiting every match of every term, and a common word has millions. Here a window is judged
only by the rarity of the terms that it lacks. Once enough good windows are known, a better one must hold one of the
rarest terms, so only those are searched for. When no window could be better, the search stops.
"""

import heapq
import math
import re
from collections import Counter
from itertools import accumulate

from rlmenv.search_terms import lower

Span = tuple[int, int, int]  # A text's number, and a start and an end in it.
Window = tuple[int, int]  # A text's number, and a position in it counted in half windows.

LONGEST_WORD = 200


def shortlist(
    texts: list[str], spans: list[Span], rarity: dict[str, float], half: int, wanted: int
) -> tuple[list[Window], Counter[str]]:
    """Give the `wanted` windows that lack least, the first among equals, and in how many places each term was seen."""
    terms = sorted(((re.compile(term), weight) for term, weight in rarity.items()), key=lambda term: -term[1])
    lack_before = list(accumulate((weight for _, weight in terms), initial=0.0))
    fold = _lower_ascii if all(re.match(r"[a-z0-9]+\(", term) for term in rarity) else lower
    best: list[tuple[float, int, int]] = []  # A heap whose top is the window to drop next, so all of it is negated.
    seen: Counter[str] = Counter()
    worst = math.inf
    for number, start, end in spans:
        if not (leads := [pattern for (pattern, _), lack in zip(terms, lack_before, strict=False) if lack < worst]):
            break
        base = max(0, start - 2 * half - 1)
        piece = fold(texts[number][base : end + 2 * half + LONGEST_WORD])
        cells: set[int] = set()
        for lead in leads:
            found = {at // half for match in lead.finditer(piece, start - base) if (at := base + match.start()) < end}
            seen[lead.pattern] += len(found)
            cells |= found

        for cell in sorted(cells):
            middle = cell * half - base
            # One look at both windows rules out most.
            if _lack(terms, piece, middle - half, middle + 2 * half, worst) < worst:
                for position, at in ((cell - 1, middle - half), (cell, middle))[cell - 1 in cells :]:
                    if (lack := _lack(terms, piece, at, at + 2 * half, worst)) < worst:
                        heapq.heappush(best, (-lack, -number, -position))
                    if len(best) > wanted:
                        heapq.heappop(best)
                        worst = -best[0][0]
    return [(-number, -position) for _, number, position in best], seen


def _lack(terms: list[tuple[re.Pattern[str], float]], piece: str, start: int, end: int, worst: float) -> float:
    """Add up the rarity of the terms that start nowhere between two positions, until that reaches `worst`."""
    lack = 0.0
    for pattern, weight in terms:
        match = pattern.search(piece, start, end + 40)
        if not (match and match.start() < end) and (lack := lack + weight) >= worst:
            break
    return lack


def _lower_ascii(text: str) -> str:
    """Do what `lower` does for the letters of ASCII, several times faster. Letters beyond Latin-1 become `?`."""
    return (
        text.lower()
        if text.isascii()
        else text.replace("\u0130", "I").encode("latin-1", "replace").lower().decode("latin-1")
    )
