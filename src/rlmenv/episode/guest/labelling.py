"""This module holds `classify`, which has a model label many texts and keeps each label with its text."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from rlmenv.errors import SubcallError

_CALLS_BEFORE_PACKING = 200
_MOST_TEXTS_PER_CALL = 50
_MOST_PACKED_CHARACTERS = 8000


def classify(
    ask: Callable[..., list[Any]], texts: Iterable[str], labels: Iterable[str], instruction: str, per_call: int | None
) -> list[str]:
    """Give a label or a `SubcallError` for each text. `ask` is `llm_query_batched`. Equal texts are sent once."""
    if isinstance(texts, str) or isinstance(labels, str):
        raise TypeError('classify takes two lists, as in classify(context.splitlines(), ["spam", "not spam"]).')
    texts, labels = list(texts), list(dict.fromkeys(labels))
    if odd := [item for item in (*texts, *labels) if not isinstance(item, str)]:
        raise TypeError(f"Each text and each label is a str, not a {type(odd[0]).__name__}. Pass the field to be read.")
    if len(labels) < 2:
        raise ValueError('classify needs at least two labels. Add one for the rest, such as "something else".')
    if per_call is not None and per_call < 1:
        raise ValueError("per_call must be at least 1.")
    unique = list(dict.fromkeys(texts))
    # One text in a call is the most accurate, so they share calls only as far as their number demands.
    per_call = per_call or min(_MOST_TEXTS_PER_CALL, -(-len(unique) // _CALLS_BEFORE_PACKING))

    found: dict[str, str] = {}
    groups = _groups(unique, per_call)
    for group, reply in zip(groups, ask([_prompt(group, labels, instruction) for group in groups]), strict=True):
        if isinstance(reply, SubcallError):
            found |= dict.fromkeys(group, reply)
            continue
        numbered = dict(re.findall(r"^\W*(\d+)\W(.*)", reply, re.MULTILINE)) if group[1:] else {"1": reply}
        named = {text: _label_in(numbered.get(str(number), ""), labels) for number, text in enumerate(group, 1)}
        found |= {text: label for text, label in named.items() if label is not None}
    if unclear := [text for text in unique if text not in found]:
        again = ask([_prompt([text], labels, instruction) for text in unclear], output_type={"enum": labels})
        found |= zip(unclear, again, strict=True)
    return [found[text] for text in texts]


def _groups(texts: list[str], per_call: int) -> list[list[str]]:
    groups: list[list[str]] = []
    for text in texts:
        if groups and len(groups[-1]) < per_call and sum(map(len, groups[-1])) + len(text) <= _MOST_PACKED_CHARACTERS:
            groups[-1].append(text)
        else:
            groups.append([text])
    return groups


def _prompt(group: list[str], labels: list[str], instruction: str) -> str:
    """The labels come after the text. A small model that reads them first chooses the first for every text."""
    choices = ", ".join(f'"{label}"' for label in labels)
    if len(group) == 1:
        body = f'Read this text.\n\n"{group[0]}"\n\nWhich label describes it: {choices}?'
        return f"{instruction}\n{body} Reply with the label alone, in quotes.".lstrip()
    numbered = "\n".join(f"{number}. {' '.join(text.split())}" for number, text in enumerate(group, 1))
    body = f"Read these texts.\n\n{numbered}\n\nWhich label describes each: {choices}?"
    return f"{instruction}\n{body} Reply with one line for each text, which has its number and its label.".lstrip()


def _label_in(reply: str, labels: list[str]) -> str | None:
    """Give the one label that a reply names. "Not spam" names that label, and not "spam" too."""
    if reply.strip() in labels:
        return reply.strip()
    by_words = {_words(label): label for label in labels}
    pattern = "|".join(map(re.escape, sorted(by_words, key=len, reverse=True)))
    named = set(re.findall(rf"(?<!\S)(?:{pattern})(?!\S)", _words(reply)))
    return by_words[named.pop()] if len(named) == 1 and len(by_words) == len(labels) else None


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
