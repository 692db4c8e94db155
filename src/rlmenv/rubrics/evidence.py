"""An evidence rubric pays for the passages that an episode cited with `cite`."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar

from rlmenv.errors import ConfigError
from rlmenv.rubrics.answers import evidence_of, field_of, final_answer, is_word, members_of, read_collection, tokens
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.outcomes import without_expected
from rlmenv.rubrics.score import Marked, ScoreStatus
from rlmenv.rubrics.settings import NonNegative, Positive
from rlmenv.search_terms import lower, search_terms

_PHRASE_WORDS = 3
_HOPELESS_LENGTH = 50  # Citations this many times as long as the gold ones have an F1 near 0, and are slow to read.


class EvidenceRubric(Rubric):
    """This rubric scores the passages that an episode cited. It does not check the answer, so put a `Gate` before it.

    If the task's metadata has gold passages under `evidence`, the score is the F1 of the phrases that the citations
    share with them. Otherwise it is the share of citations that hold the expected answer and a word of the question.

    Args:
        min_words: Without gold passages, the words that a citation must have besides the answer.
        max_characters: Without gold passages, the length of all the citations together that still earns full marks.
            The score falls from there to 0 at three times that length.
    """

    _rubric_settings: ClassVar = {"min_words": NonNegative, "max_characters": Positive}
    _expected: Any = None

    def __init__(self, *, min_words: int = 3, max_characters: int = 600) -> None:
        self.min_words = min_words
        self.max_characters = max_characters

    def set_expected(self, expected: Any) -> None:
        self._expected = expected

    def reset(self) -> None:
        self._expected = None

    def forward(self, action: Any, observation: Any) -> float:
        if not field_of(observation, "done"):
            return 0.0
        gold = gold_passages(self.task_info.metadata)
        if not gold and self._expected is None:
            return without_expected(self)
        quotes = [each.quote for each in evidence_of(observation)]
        if not quotes or final_answer(observation) is None:
            return 0.0
        question = self.task_info.task_prompt or ""
        return _overlap(quotes, gold, question) if gold else self._share_supporting(quotes, question)

    def _share_supporting(self, quotes: list[str], question: str) -> float:
        length = sum(map(len, quotes))
        brevity = min(1.0, (3 - length / self.max_characters) / 2)
        if brevity <= 0:
            return Marked(0.0, ScoreStatus.SCORED, f"{length:,} characters are too many to cite")
        answers = [str(each) for each in members_of(self._expected)]
        terms = search_terms(question)
        count = sum(any(self._supports(quote, answer, terms) for answer in answers) for quote in quotes)
        reason = f"{count} of {len(quotes)} citations support the answer, in {length:,} characters"
        return Marked(brevity * count / len(quotes), ScoreStatus.SCORED, reason)

    def _supports(self, quote: str, answer: str, terms: list[str]) -> bool:
        words, wanted = _words(quote), tuple(_words(answer))
        if not wanted or wanted not in _phrases(words, len(wanted)) or len(words) < len(wanted) + self.min_words:
            return False
        others = [term for term in terms if not re.search(term, lower(answer))]
        return not others or any(re.search(term, lower(quote)) for term in others)


def gold_passages(metadata: Mapping[str, Any]) -> list[str]:
    """Read the passages that a task's metadata gives as its `evidence`: one text, or a list of them."""
    given = metadata.get("evidence")
    passages = read_collection(given)
    if passages is None or (isinstance(given, str) and not all(isinstance(each, str) for each in passages)):
        passages = [] if given is None else [given]
    if not all(isinstance(each, str) for each in passages):
        raise ConfigError(f"A task's evidence is a passage of its input or a list of them, not {reprlib.repr(given)}.")
    return [each for each in passages if _words(each)]


def _overlap(quotes: list[str], gold: list[str], question: str) -> float:
    """The F1 of phrases, since single words would pay for "the". A phrase of the question is free, and so left out."""
    if sum(map(len, quotes)) > _HOPELESS_LENGTH * sum(map(len, gold)):
        return 0.0
    gold_words = [_words(each) for each in gold]
    size = min(_PHRASE_WORDS, *map(len, gold_words))
    wanted = set().union(*(_phrases(words, size) for words in gold_words))
    asked = _phrases(_words(question), size)
    free = set() if wanted <= asked else asked
    wanted -= free
    given: set[tuple[str, ...]] = set()
    missed = 0
    for words in map(_words, quotes):
        phrases = _phrases(words, size) - free
        if phrases & wanted and any(_runs_into(words, each) or _runs_into(each, words) for each in gold_words):
            given |= phrases
        else:  # Even a record that is worded like the gold one is another record.
            missed += len(phrases) or 1
    return 2 * len(wanted & given) / (len(wanted) + len(given) + missed)


def _runs_into(first: list[str], second: list[str]) -> bool:
    """Tell whether `second` could start inside `first`, if both are passages of one text."""
    starts = (start for start, word in enumerate(first) if word == second[0])
    return any(first[start : start + len(second)] == second[: len(first) - start] for start in starts)


def _words(text: str) -> list[str]:
    return list(filter(is_word, tokens(text.replace(",", " "))))  # A row of CSV is not one long number.


def _phrases(words: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(words[start : start + size]) for start in range(len(words) - size + 1)}
