"""The `labels` and `pairs` families ask about labels that must be inferred from each line's text.

Their contexts are made of a user's labelled texts, without the labels: `Date: 2024-03-05 || User: 48213 || Text: ...`
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlmenv.context import digest
from rlmenv.errors import ConfigError, InputError
from rlmenv.tasks.families.building_blocks import ONLY_THE_NUMBER, Question, StableRandom, TaskParams, Templates
from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.load_options import format_size

_INTRODUCTION = (
    "Each line of the context has a date, a user and a text. Each text belongs to exactly one of these labels, "
    "which the line does not show: {labels}. Every line counts, even if its text is repeated."
)
_YEAR = 2024

_USERS = {"train": range(10_000, 55_000), "test": range(55_000, 100_000)}
_MOST_LABELS = 6
_MOST_USERS = 24
_FEWEST_LINES = 6
_FRAME_BYTES = len("Date: 2024-03-05 || User: 48213 || Text: \n")
_DATES = [[f"{_YEAR}-{month:02}-{day:02}" for day in range(1, 29)] for month in range(1, 13)]

_LABEL = "Answer with the label only."

_templates = functools.partial(Templates, opening=_INTRODUCTION)
_LABELS_TEMPLATES = {
    "count": _templates(
        ['How many lines have the label "{label}"?', 'Count the lines whose text belongs to "{label}".'],
        ['If every line were filed under its label, how many would land in "{label}"?'],
        ONLY_THE_NUMBER,
    ),
    "most_common": _templates(
        ["Which label is the most common?", "Find the label that has the most lines."],
        ["Rank the labels by their number of lines, greatest first. Which one leads?"],
        _LABEL,
    ),
    "least_common": _templates(
        ["Which label is the least common?", "Find the label that has the fewest lines."],
        ["Rank the labels by their number of lines, greatest first. Which one comes last?"],
        _LABEL,
    ),
    "user_count": _templates(
        [
            'How many lines of user {user} have the label "{label}"?',
            'Count the lines with the label "{label}" whose user is {user}.',
        ],
        ['Set aside everyone but user {user}. How often does a text of theirs belong to "{label}"?'],
        ONLY_THE_NUMBER,
    ),
    "month_count": _templates(
        [
            'How many lines dated in the month {month} have the label "{label}"?',
            'Count the lines with the label "{label}" whose date starts with {month}.',
        ],
        ['Set aside every month but {month}. How often does a text from it belong to "{label}"?'],
        ONLY_THE_NUMBER,
    ),
    "top_user": _templates(
        [
            'Which user has the most lines with the label "{label}"?',
            'Among the lines with the label "{label}", find the most frequent user.',
        ],
        ['One user has more "{label}" lines than anyone else. Who is it?'],
        "Answer with the user's number only.",
    ),
}
LABELS_KINDS = tuple(_LABELS_TEMPLATES)

_PAIRS_TEMPLATES = Templates(
    seen=(
        "List all pairs of two different users in which {rule}.",
        "Find every pair of two different users such that {rule}.",
        "For which pairs of two different users is it true that {rule}?",
    ),
    unseen=(
        "Two different users are a match when {rule}. Report all matches.",
        "I want to introduce two different users whenever {rule}. Which pairs should meet?",
    ),
    ending="Give each pair once, as (lower user number, higher user number), one pair to a line.",
    opening=_INTRODUCTION,
)
_PAIR_RULES = {
    "both_at_least": 'each user has {least} or more lines with the label "{label}"',
    "both_prefer": 'each user has more lines with the label "{label}" than with the label "{other}"',
    "one_of_each": (
        'one user, whichever of the two, has {least} or more lines with the label "{label}" '
        'and the other has {other_least} or more lines with the label "{other}"'
    ),
}


@dataclass(frozen=True)
class _LabelTexts:
    texts: list[str]
    line_bytes: int  # The mean, with the date and the user.


@dataclass(frozen=True)
class _LabelCounts:
    """A table of how many lines each user has of each label. Every answer follows from it, without the texts."""

    params: TaskParams
    labels: list[str]
    counts: dict[int, dict[str, int]]
    month: int  # From 0.
    in_month: dict[str, int]

    @classmethod
    def draw(cls, params: TaskParams, rng: StableRandom) -> "_LabelCounts":
        by_label = _texts_of(params)
        room = params.size // max(group.line_bytes for group in by_label.values())
        labels = sorted(rng.sample(list(by_label), min(len(by_label), _MOST_LABELS, max(2, room // 4))))
        users = sorted(rng.sample(_USERS[params.pool], min(_MOST_USERS, max(4, room // 6))))
        label_weights = dict(zip(labels, rng.choices(range(2, 10), len(labels)), strict=True))
        cells = list(itertools.product(users, labels))
        user_weights = rng.choices(range(1, 12), len(cells))
        weights = {
            cell: label_weights[cell[1]] * user_weight**2 for cell, user_weight in zip(cells, user_weights, strict=True)
        }
        weighted_bytes = sum(weight * by_label[label].line_bytes for (_, label), weight in weights.items())

        counts: dict[int, dict[str, int]] = {user: {} for user in users}
        remainder = 0  # Carried on, so that rounding loses no lines.
        for (user, label), weight in weights.items():
            counts[user][label], remainder = divmod(weight * params.size + remainder, weighted_bytes)
        totals = {label: sum(row[label] for row in counts.values()) for label in labels}
        in_month = {label: rng.between(total // 24, min(total, total // 6 + 2)) for label, total in totals.items()}
        return cls(params, labels, counts, rng.below(len(_DATES)), in_month)

    @property
    def label_list(self) -> str:
        return ", ".join(f'"{label}"' for label in self.labels)

    def total(self, label: str) -> int:
        return sum(row[label] for row in self.counts.values())

    def write(self) -> str:
        rng, by_label = self.params.rng("context"), _texts_of(self.params)
        other_dates = [date for month, dates in enumerate(_DATES) if month != self.month for date in dates]
        lines: list[str] = []
        for label in self.labels:
            users = [user for user, row in self.counts.items() for _ in range(row[label])]
            rng.shuffle(users)
            dates = rng.choices(_DATES[self.month], self.in_month[label])
            dates += rng.choices(other_dates, len(users) - len(dates))
            texts = _pick_texts(rng, by_label[label].texts, len(users))
            lines += [f"Date: {d} || User: {u} || Text: {t}\n" for d, u, t in zip(dates, users, texts, strict=True)]
        rng.shuffle(lines)
        return "".join(lines)


def _candidate_counts(params: TaskParams) -> Iterator[_LabelCounts]:
    """Yield tables without end, for a family to take the first that gives its questions one clear answer."""
    rng = params.rng("plan")
    while True:
        yield _LabelCounts.draw(params, rng)


def require_room(params: TaskParams) -> None:
    """Raise `ConfigError` if a context of this size holds too few of the texts to ask about."""
    needed = _FEWEST_LINES * max(group.line_bytes for group in _texts_of(params).values())
    if params.size < needed:
        raise ConfigError(
            f"A context of {format_size(params.size)} holds too few of these texts. "
            f"Use a size of at least {format_size(-(-needed // 1000) * 1000)}."
        )


def _pick_texts(rng: StableRandom, texts: list[str], count: int) -> list[str]:
    """Return `count` texts, among which none comes twice until all have come once."""
    rounds, rest = divmod(count, len(texts))
    return texts * rounds + rng.sample(texts, rest)


def _texts_of(params: TaskParams) -> dict[str, _LabelTexts]:
    assert params.labelled is not None
    return _texts_in_pool(params.labelled, params.pool)


@functools.lru_cache(maxsize=4)
def _texts_in_pool(labelled: LabelledFile, pool: str) -> dict[str, _LabelTexts]:
    """Return one pool's half of each label's texts. The order of the file's rows plays no part."""
    by_label = {}
    for label, texts in labelled.read().items():
        if len(texts) >= 2:
            half = sorted(texts, key=digest)[pool == "test" :: 2]
            by_label[label] = _LabelTexts(half, _FRAME_BYTES + sum(len(text.encode()) for text in half) // len(half))
    if len(by_label) < 2:
        raise InputError(
            f"{labelled.name} needs at least two labels that have two or more different texts each. "
            "Add rows, or check which column holds the labels."
        )
    return by_label


def labels(params: TaskParams) -> Question:
    """Ask for a count or a ranking of labels. One context serves a question of each kind."""
    turn = params.index % len(LABELS_KINDS)
    first = replace(params, index=params.index - turn)
    table = next(filter(_has_clear_answers, _candidate_counts(first)))
    kind, rng = LABELS_KINDS[turn], params.rng("question")
    terms: dict[str, object] = {"labels": table.label_list}
    answer: int | str
    match kind:
        case "most_common" | "least_common":
            answer = (max if kind == "most_common" else min)(table.labels, key=table.total)
        case "count":
            terms["label"] = label = rng.choice(table.labels)
            answer = table.total(label)
        case "user_count":
            user, label = rng.choice([(u, label) for u, row in table.counts.items() for label in row if row[label]])
            terms |= {"label": label, "user": user}
            answer = table.counts[user][label]
        case "month_count":
            label = rng.choice([label for label in table.labels if table.in_month[label]])
            terms |= {"label": label, "month": f"{_YEAR}-{table.month + 1:02}"}
            answer = table.in_month[label]
        case _:
            terms["label"] = label = rng.choice(_labels_with_a_top_user(table))
            answer = str(max(table.counts, key=lambda user: table.counts[user][label]))
    return Question(
        kind, _LABELS_TEMPLATES[kind], terms, answer, "oolong" if isinstance(answer, int) else "exact", table.write
    )


def _has_clear_answers(table: _LabelCounts) -> bool:
    """Rule out ties at either end, and an absent label, which might or might not count as the least common."""
    totals = sorted(map(table.total, table.labels))
    has_ends = 0 < totals[0] < totals[1] and totals[-2] < totals[-1]
    return has_ends and any(table.in_month.values()) and bool(_labels_with_a_top_user(table))


def _labels_with_a_top_user(table: _LabelCounts) -> list[str]:
    ranked = {label: sorted(row[label] for row in table.counts.values()) for label in table.labels}
    return [label for label, counts in ranked.items() if counts[-1] > counts[-2]]


def pairs(params: TaskParams) -> Question:
    """Ask for all pairs of users whose lines meet a rule about labels."""
    kind = list(_PAIR_RULES)[params.index % len(_PAIR_RULES)]
    rng = params.rng("question")
    candidates = _candidate_counts(params)
    while True:
        table = next(candidates)
        terms = _draw_terms(table, rng)
        found = _matching_pairs(table, kind, terms)
        present = sum(any(row.values()) for row in table.counts.values())
        if 0 < 3 * len(found) <= math.comb(present, 2):  # So that listing every pair scores at most 0.5.
            used = {name: value for name, value in terms.items() if f"{{{name}}}" in _PAIR_RULES[kind]}
            used |= {"labels": table.label_list, "rule": _PAIR_RULES[kind].format_map(terms)}
            return Question(kind, _PAIRS_TEMPLATES, used, found, "set_f1", table.write)


def _draw_terms(table: _LabelCounts, rng: StableRandom) -> dict[str, Any]:
    def threshold(label: str) -> int:
        return max(1, rng.choice([row[label] for row in table.counts.values()]))

    label, other = rng.sample(table.labels, 2)
    return {"label": label, "other": other, "least": threshold(label), "other_least": threshold(other)}


def _matching_pairs(table: _LabelCounts, kind: str, terms: dict[str, Any]) -> list[list[int]]:
    label, other, rows = terms["label"], terms["other"], table.counts.items()
    if kind == "both_prefer":
        first = {user for user, row in rows if row[label] > row[other]}
    else:
        first = {user for user, row in rows if row[label] >= terms["least"]}
    second = {user for user, row in rows if row[other] >= terms["other_least"]} if kind == "one_of_each" else first
    return [
        [low, high]
        for low, high in itertools.combinations(table.counts, 2)
        if (low in first and high in second) or (high in first and low in second)
    ]
