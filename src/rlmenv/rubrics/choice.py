"""Score an answer to a multiple-choice question."""

import re
from typing import Any

from rlmenv.rubrics.answers import fold
from rlmenv.rubrics.outcomes import DECORATION, OutcomeRubric

_USUAL_LETTERS = "ABCDEFGH"
_CHOICE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)", re.MULTILINE)
_MARKUP = re.compile(r"[*`$\"'“”‘’{}\[\]]|\\(?:text|mathrm)(?:bf)?|</?answer>")
_STATEMENT = re.compile(r"\b(?:answer|choice|option)(?: is\b:?|:)|\\boxed|答案[是为]?[:：]?", re.IGNORECASE)
_LEADING_LETTER = re.compile(r"\s*(?:(?:option|choice) )?\(?([a-z])(?![^\W_])(\)?[.:,。]?(?: [-–—])?)", re.IGNORECASE)
# "A" before a word is the article. A small letter is a choice only where it is listed like one.
_OTHER_LETTER = re.compile(r"\b(?:(A)(?! (?!or\b|and\b|is\b)[a-z])|([B-Z])|([a-z])(?= ?(?:$|[\n).,;/]|or\b|and\b)))\b")


class ChoiceRubric(OutcomeRubric):
    """This rubric gives 1.0 if the answer picks the expected letter, and no other.

    It reads `B`, `(b)`, `B. Lisbon`, "The answer is (B)" after reasoning, and a choice's text from the task's prompt.
    """

    def compare(self, expected: Any, answer: str) -> float:
        wanted = str(expected).strip().strip("().").upper()
        choices = read_choices(self.task_info.task_prompt or "") or dict.fromkeys(_USUAL_LETTERS + wanted[:1], "")
        texts = {letter: _plain(text) for letter, text in choices.items()}
        answer = _MARKUP.sub("", answer).strip()
        statement = _STATEMENT.search(answer)
        picked = _picked(answer, texts) or (statement and _picked(answer[statement.end() :], texts))
        return float(picked == wanted)


def read_choices(prompt: str) -> dict[str, str]:
    """Return the text of each choice that a prompt lists on a line of its own, as `(A) Lisbon` or `A. Lisbon`."""
    choices = dict(_CHOICE.findall(prompt))
    return choices if {"A", "B"} <= choices.keys() else {}


def _picked(answer: str, texts: dict[str, str]) -> str | None:
    """The one choice that `answer` begins with, if what follows names no other."""
    whole = _plain(answer)
    if whole.strip("()").upper() in texts:
        return whole.strip("()").upper()
    if named := [letter for letter, text in texts.items() if text and text == whole]:
        return named[0]
    if not (start := _LEADING_LETTER.match(answer)):
        return None
    letter, rest = start[1].upper(), answer[start.end() :]
    plain_rest = _plain(rest).strip("()")
    if plain_rest in ("", texts.get(letter, "").strip("()")):
        return letter
    if not start[2] and not rest.startswith(("\n", "\r", " because")):  # As in "A storm" or "B or C".
        return None
    others = {other: text for other, text in texts.items() if other != letter}
    if any(match[0].upper() in others for match in _OTHER_LETTER.finditer(rest)):
        return None
    own = texts.get(letter, "")
    rivals = (text for text in others.values() if text and text not in own)
    return None if any(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", plain_rest) for text in rivals) else letter


def _plain(text: str) -> str:
    return fold(_MARKUP.sub("", text)).strip(DECORATION + ".。")
