"""This module reads a file of texts and their labels, from which two families build their contexts."""

import logging
import os
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rlmenv.context import digest
from rlmenv.errors import InputError
from rlmenv.inputs.notices import show_name
from rlmenv.rubrics.answers import fold
from rlmenv.tasks.files.formats import open_table
from rlmenv.tasks.files.rows import ColumnFinder, Row, changed_on_disk, is_blank, quoted

_USUAL_COLUMNS = {
    "text": ("text", "sentence", "utterance", "query", "question", "message", "review", "content"),
    "label": ("label_text", "label_name", "label", "category", "intent", "class", "sentiment", "topic"),
}


@dataclass(frozen=True, slots=True)
class LabelledFile:
    """A labelled file's path and digest. It holds none of the texts."""

    path: str
    columns: tuple[tuple[str, str], ...]
    digest: str

    @classmethod
    def open(cls, path: str, columns: Mapping[str, str]) -> "LabelledFile":
        """Read the file once, to check it and to take its digest."""
        path = os.path.expanduser(path)
        texts, disputed = _read(path, columns)
        if texts and not any(character.isalpha() for label in texts for character in label):
            raise InputError(
                f"{show_name(path)} has labels such as {quoted(next(iter(texts)))}, whose meaning a model cannot know. "
                "Replace them with names, or pick a column of names with columns.label=NAME."
            )
        if disputed:
            logging.getLogger("rlmenv").warning(
                "%s: texts left out for having two labels: %d", show_name(path), disputed
            )
        for labels in _look_alikes(texts):
            logging.getLogger("rlmenv").warning(
                "%s: the labels %s differ only by punctuation but count as different. Spell one label one way.",
                show_name(path),
                " and ".join(map(quoted, labels)),
            )
        return cls(os.path.abspath(path), tuple(columns.items()), digest(texts))

    @property
    def name(self) -> str:
        return show_name(self.path)

    def read(self) -> dict[str, list[str]]:
        """Return each label's different texts, each on one line, all sorted."""
        texts, _ = _read(self.path, dict(self.columns))
        if digest(texts) != self.digest:
            raise changed_on_disk(self.path)
        return texts


def _read(path: str, named: Mapping[str, str]) -> tuple[dict[str, list[str]], int]:
    """Return the texts by label, and how many were left out because rows disagree on their label."""
    finder = ColumnFinder(_USUAL_COLUMNS, named, ("text", "label"))
    spellings: dict[str, str] = {}  # Of texts and labels that differ in case alone, one spelling stands for all.
    label_names: dict[str, str] = {}
    labels_of: defaultdict[str, set[str]] = defaultdict(set)
    for row in open_table(path, finder).rows():
        columns = finder.find_in(row)
        text, label = _one_line(row, columns["text"]), _one_line(row, columns["label"])
        labels_of[_remember(spellings, text)].add(_remember(label_names, label))
    texts: defaultdict[str, list[str]] = defaultdict(list)
    for text, labels in labels_of.items():
        if len(labels) == 1:
            texts[label_names[min(labels)]].append(spellings[text])
    disputed = sum(len(labels) > 1 for labels in labels_of.values())
    return {label: sorted(texts[label]) for label in sorted(texts)}, disputed


def _look_alikes(labels: Iterable[str]) -> list[list[str]]:
    """Return the groups of labels that are equal without their punctuation and spaces."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for label in labels:
        kept = (c for c in fold(label) if c not in string.punctuation and unicodedata.category(c)[0] not in "PZ")
        groups["".join(kept)].append(label)
    return [group for group in groups.values() if len(group) > 1]


def _remember(spellings: dict[str, str], text: str) -> str:
    key = fold(text)
    spellings[key] = min(text, spellings.get(key, text))
    return key


def _one_line(row: Row, column: str) -> str:
    value = row.values[column]
    if is_blank(value) or isinstance(value, list | dict):
        raise row.error(f"{quoted(column)} must hold one text or label. Fill it in, or remove the row.")
    return " ".join(unicodedata.normalize("NFC", str(value)).encode(errors="replace").decode().split())
