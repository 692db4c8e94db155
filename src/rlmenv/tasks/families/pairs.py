"""Pairs of users whose lines meet a rule about labels that must be inferred."""

import itertools
import math
from typing import Any

from rlmenv.tasks.families.draws import Draws
from rlmenv.tasks.families.recipe import Draft, Recipe, Wordings
from rlmenv.tasks.families.survey import INTRODUCTION, Survey, surveys

_WORDINGS = Wordings(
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
    opening=INTRODUCTION,
)
_RULES = {
    "both_at_least": 'each user has {least} or more lines with the label "{label}"',
    "both_prefer": 'each user has more lines with the label "{label}" than with the label "{other}"',
    "one_of_each": (
        'one user, whichever of the two, has {least} or more lines with the label "{label}" '
        'and the other has {other_least} or more lines with the label "{other}"'
    ),
}


def pairs(recipe: Recipe) -> Draft:
    kind = list(_RULES)[recipe.index % len(_RULES)]
    draws = recipe.draws("question")
    candidates = surveys(recipe)
    while True:
        survey = next(candidates)
        terms = _draw_terms(survey, draws)
        found = _matching_pairs(survey, kind, terms)
        present = sum(any(row.values()) for row in survey.counts.values())
        if 0 < 3 * len(found) <= math.comb(present, 2):  # So that listing every pair scores at most 0.5.
            used = {name: value for name, value in terms.items() if f"{{{name}}}" in _RULES[kind]}
            used |= {"labels": survey.label_list, "rule": _RULES[kind].format_map(terms)}
            return Draft(kind, _WORDINGS, used, found, "set_f1", survey.write)


def _draw_terms(survey: Survey, draws: Draws) -> dict[str, Any]:
    def threshold(label: str) -> int:
        return max(1, draws.choice([row[label] for row in survey.counts.values()]))

    label, other = draws.sample(survey.labels, 2)
    return {"label": label, "other": other, "least": threshold(label), "other_least": threshold(other)}


def _matching_pairs(survey: Survey, kind: str, terms: dict[str, Any]) -> list[list[int]]:
    label, other, rows = terms["label"], terms["other"], survey.counts.items()
    if kind == "both_prefer":
        first = {user for user, row in rows if row[label] > row[other]}
    else:
        first = {user for user, row in rows if row[label] >= terms["least"]}
    second = {user for user, row in rows if row[other] >= terms["other_least"]} if kind == "one_of_each" else first
    return [
        [low, high]
        for low, high in itertools.combinations(survey.counts, 2)
        if (low in first and high in second) or (high in first and low in second)
    ]
