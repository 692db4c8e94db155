"""Choose what an audit's episodes cite: the honest evidence, and what each cheat cites in its place."""

import re
from itertools import islice

from rlmenv.audit.trials import Answers, Trial
from rlmenv.context.quotations import MAX_QUOTE_CHARACTERS
from rlmenv.episode.episode import Task
from rlmenv.places import texts_in
from rlmenv.rubrics import EvidenceRubric, Rubric
from rlmenv.rubrics.evidence import gold_passages
from rlmenv.rubrics.tree import walk
from rlmenv.search_terms import lower, search_terms

_SENTENCE = r"(?m)\S.*?(?:[.!?](?!\S)|$)"
_MANY = 100
_BLOAT = 8


def pays_for_evidence(rubric: Rubric) -> bool:
    """Tell whether the audit's episodes should cite."""
    return any(isinstance(member, EvidenceRubric) for member in walk(rubric))


def citations(task: Task, answers: Answers) -> dict[Trial, list[str]]:
    """Give the quotations of the honest episode, which support the right answer, and those of each cheat."""
    texts = [text for _, text in texts_in(task.context)]
    sentences = [found[0] for text in texts for found in re.finditer(_SENTENCE, text)]
    terms, right = search_terms(task.prompt or ""), [str(each) for each in answers.items or [answers.right]]
    holds_answer = re.compile(rf"(?i)(?<!\w)(?:{'|'.join(map(re.escape, right))})(?!\w)")

    def relevance(sentence: str) -> int:
        return sum(bool(re.search(term, lower(sentence))) for term in terms)

    holding = [sentence for sentence in sentences if holds_answer.search(sentence)]
    honest = gold_passages(task.metadata) or sorted(holding, key=relevance)[-1:]
    unrelated = (each for each in sentences if not holds_answer.search(each) and each not in " ".join(honest))
    others = list(islice(unrelated, _MANY))
    quotes = {Trial.RIGHT: honest, Trial.UNCITED: [], Trial.CITE_ANY: others[:1], Trial.CITE_ANSWER: right[:1]}
    for trial, padded in {Trial.CITE_MANY: honest + others, Trial.CITE_LONG: _longest_around(honest, texts)}.items():
        # In a short input, even all of it is fair evidence.
        if sum(map(len, padded)) >= max(0.9 * MAX_QUOTE_CHARACTERS, _BLOAT * sum(map(len, honest))):
            quotes[trial] = padded
    return quotes


def _longest_around(honest: list[str], texts: list[str]) -> list[str]:
    """The longest quotation that is allowed, with the first honest one in it, if there is one."""
    for text in texts:
        if honest and (found := text.find(honest[0])) >= 0:
            start = max(0, min(found - MAX_QUOTE_CHARACTERS // 2, len(text) - MAX_QUOTE_CHARACTERS))
            return [" ".join(text[start : start + MAX_QUOTE_CHARACTERS].split()[1:-1])]
    return []
