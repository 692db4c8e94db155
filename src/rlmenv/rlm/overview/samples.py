"""Choose the few lines or passages of an input that bear on a question.

Only the input's start is searched, so that a gigabyte takes no longer than a few megabytes.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from rlmenv.episode.guest.passages import find_passages
from rlmenv.search_terms import keywords
from rlmenv.text import one_line

SEARCHED_CHARACTERS = 2_000_000
LINE_CHARACTERS = 200
PASSAGE_CHARACTERS = 600

_MOST_KEYWORDS = 12
_HITS_PER_KEYWORD = 40
_ASKING = re.compile(r"\bhow (?:many(?: times| lines| files)?|much|often)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Match:
    """A line from the text with the number `source`. `has_rare_word` means that all lines with that word were seen."""

    source: int
    line: str
    score: float
    has_rare_word: bool


def words_of(question: str) -> list[str]:
    """Give the words to look for. A long task tends to end with its question, and each word costs a pass."""
    return keywords(_ASKING.sub("", question[-500:]))[-_MOST_KEYWORDS:]


def best_passages(text: str, question: str, count: int) -> list[str]:
    """Give the passages of running text that best match `question`, each on one line."""
    found = find_passages(text[:SEARCHED_CHARACTERS], " ".join(words_of(question)), count, 300)
    return [one_line(passage, PASSAGE_CHARACTERS) for passage in found]


def best_lines(texts: Iterable[str], question: str, count: int) -> list[Match]:
    """Give the lines that have most of the question's words, and of those the rarest.

    `find_passages` scores every hit, which is too slow to do for each episode where a word is on every line.
    """
    searched, room = [], SEARCHED_CHARACTERS
    for text in texts:
        searched.append(text[:room])
        if (room := room - len(text)) <= 0:
            break
    lowered = [text.replace("\u0130", "I").lower() for text in searched]  # Dotted I alone grows when lowered.
    hit_counts: dict[re.Pattern[str], int] = {}
    lines: dict[tuple[int, str], None] = {}
    for word in map(re.escape, words_of(question)):
        pattern = re.compile(rf"{word}(?<![^\W_]{word})(?![^\W_])")
        everywhere = ((number, hit) for number, text in enumerate(lowered) for hit in pattern.finditer(text))
        hits = list(islice(everywhere, _HITS_PER_KEYWORD))
        hit_counts[pattern] = len(hits)
        lines |= dict.fromkeys((number, _line_at(searched[number], hit)) for number, hit in hits)
    matches = []
    for number, line in lines:
        counts = [count for pattern, count in hit_counts.items() if count and pattern.search(line.lower())]
        is_rare = any(count < _HITS_PER_KEYWORD for count in counts)
        matches.append(Match(number, line, sum(1 + 1 / count for count in counts), is_rare))
    return sorted(matches, key=lambda match: -match.score)[:count]


def stands_out(matches: list[Match]) -> bool:
    """Say whether one line fits the question better than any other, as in a look-up and not in a count."""
    return bool(matches) and matches[0].has_rare_word and all(other.score < matches[0].score for other in matches[1:])


def _line_at(text: str, hit: re.Match[str]) -> str:
    """The line of a hit, or the part of a long one that is round it."""
    start = text.rfind("\n", 0, hit.start()) + 1
    if hit.end() - start > LINE_CHARACTERS:
        start = max(start, hit.start() - LINE_CHARACTERS // 2)
    return text[start : start + 2 * LINE_CHARACTERS].partition("\n")[0]
