"""This module holds `classify`, which has a model label many texts and keeps each label with its text."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from rlmenv.errors import SubcallError

_CALLS_BEFORE_PACKING = 200
_MOST_TEXTS_PER_CALL = 50
_MOST_PACKED_CHARACTERS = 8000


class LabelPrompts(list[str]):
    """These prompts ask for one of `labels` for each of `counts` texts, so the host can tell a useless reply."""

    def __init__(self, prompts: list[str], labels: list[str], counts: list[int]) -> None:
        super().__init__(prompts)
        self.wanted = {"labels": labels, "counts": counts}


class Labeller:
    """A labeller asks through `ask`, which is `llm_query_batched`. It keeps the labels of a call that could not end."""

    def __init__(self, ask: Callable[..., list[Any]]) -> None:
        self._ask = ask
        self._unfinished: dict[tuple[str, ...], dict[str, str]] = {}

    def classify(
        self, texts: Iterable[str], labels: Iterable[str], instruction: str = "", *, per_call: int | None = None
    ) -> list[str]:
        """Have a language model choose one of `labels` for each text, and return the choices in order."""
        texts, labels = _checked(texts, labels, per_call)
        found = self._unfinished.setdefault((instruction, *labels), {})
        wanted = [text for text in dict.fromkeys(texts) if text not in found]
        groups = _groups(wanted, per_call)
        prompts = LabelPrompts([_prompt(each, labels, instruction) for each in groups], labels, list(map(len, groups)))
        failures: dict[str, str] = {}
        for group, reply in zip(groups, self._ask(prompts), strict=True):
            if isinstance(reply, SubcallError):
                failures |= dict.fromkeys(group, reply)
            else:
                found |= {group[index]: label for index, label in labels_in(labels, len(group), reply).items()}
        if unclear := [text for text in wanted if text not in found and text not in failures]:
            again = self._ask([_prompt([text], labels, instruction) for text in unclear], output_type={"enum": labels})
            for text, reply in zip(unclear, again, strict=True):
                (failures if isinstance(reply, SubcallError) else found)[text] = reply
        if failures:  # A count of the other labels would look right, and be wrong.
            text, reason = next(iter(failures.items()))
            raise RuntimeError(
                f"{len(failures):,} texts got no label, such as {text[:80]!r}: {reason[:200]} "
                "The other labels are kept, so calling classify again pays only for these."
            )
        del self._unfinished[instruction, *labels]
        return [found[text] for text in texts]


def _checked(texts: Iterable[str], labels: Iterable[str], per_call: int | None) -> tuple[list[str], list[str]]:
    if isinstance(texts, str) or isinstance(labels, str):
        raise TypeError('classify takes two lists, as in classify(context.splitlines(), ["spam", "not spam"]).')
    texts, labels = list(texts), list(dict.fromkeys(labels))
    if odd := [item for item in (*texts, *labels) if not isinstance(item, str)]:
        raise TypeError(f"Each text and each label is a str, not a {type(odd[0]).__name__}. Pass the field to be read.")
    if len(labels) < 2:
        raise ValueError('classify needs at least two labels. Add one for the rest, such as "something else".')
    if per_call is not None and per_call < 1:
        raise ValueError("per_call must be at least 1.")
    return texts, labels


def _groups(texts: list[str], per_call: int | None) -> list[list[str]]:
    """One text in a call is the most accurate, so they share calls only as far as their number demands.

    The size is a power of two, so that appending texts seldom changes it, and a cache still has the earlier groups.
    """
    most = per_call or min(_MOST_TEXTS_PER_CALL, 2 ** ((len(texts) - 1) // _CALLS_BEFORE_PACKING).bit_length())
    groups: list[list[str]] = []
    for text in texts:
        if groups and len(groups[-1]) < most and sum(map(len, groups[-1])) + len(text) <= _MOST_PACKED_CHARACTERS:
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


def labels_in(labels: list[str], count: int, reply: str) -> dict[int, str]:
    """Give a reply's labels for `count` texts, by index. A line has nothing else: "not spam" is never "spam"."""
    if count == 1:
        lines = {1: reply.strip().partition("\n")[0]}  # Small models go on to give their reasons.
    else:
        numbered = re.findall(r"^\W*(\d{1,9})[.):]?\**\s(.*)", reply, re.MULTILINE)
        lines = {int(number): line for number, line in numbered}
        if len(lines) < len(numbered) or not all(1 <= number <= count for number in lines):
            return {}
    found = {}
    for number, line in lines.items():
        named = [label for label in labels if _plain(label) == _plain(line)]
        if len(named) == 1:
            found[number - 1] = named[0]
    return found


def _plain(label: str) -> str:
    return label.strip(" \t\r\"'`*.-:").casefold().replace("_", " ")
