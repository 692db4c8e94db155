"""Aggregation over labels that must be inferred from each line's text."""

from dataclasses import replace
from functools import partial

from rlmenv.tasks.families.recipe import Draft, Recipe, Wordings
from rlmenv.tasks.families.survey import INTRODUCTION, YEAR, Survey, surveys

_NUMBER = "Answer with the number only."
_LABEL = "Answer with the label only."

_wordings = partial(Wordings, opening=INTRODUCTION)
_WORDINGS = {
    "count": _wordings(
        ['How many lines have the label "{label}"?', 'Count the lines whose text belongs to "{label}".'],
        ['If every line were filed under its label, how many would land in "{label}"?'],
        _NUMBER,
    ),
    "most_common": _wordings(
        ["Which label is the most common?", "Find the label that has the most lines."],
        ["Rank the labels by their number of lines, greatest first. Which one leads?"],
        _LABEL,
    ),
    "least_common": _wordings(
        ["Which label is the least common?", "Find the label that has the fewest lines."],
        ["Rank the labels by their number of lines, greatest first. Which one comes last?"],
        _LABEL,
    ),
    "user_count": _wordings(
        [
            'How many lines of user {user} have the label "{label}"?',
            'Count the lines with the label "{label}" whose user is {user}.',
        ],
        ['Set aside everyone but user {user}. How often does a text of theirs belong to "{label}"?'],
        _NUMBER,
    ),
    "month_count": _wordings(
        [
            'How many lines dated in the month {month} have the label "{label}"?',
            'Count the lines with the label "{label}" whose date starts with {month}.',
        ],
        ['Set aside every month but {month}. How often does a text from it belong to "{label}"?'],
        _NUMBER,
    ),
    "top_user": _wordings(
        [
            'Which user has the most lines with the label "{label}"?',
            'Among the lines with the label "{label}", find the most frequent user.',
        ],
        ['One user has more "{label}" lines than anyone else. Who is it?'],
        "Answer with the user's number only.",
    ),
}
KINDS = tuple(_WORDINGS)


def labels(recipe: Recipe) -> Draft:
    """One context serves a question of each kind."""
    turn = recipe.index % len(KINDS)
    first = replace(recipe, index=recipe.index - turn)
    survey = next(filter(_has_clear_answers, surveys(first)))
    kind, draws = KINDS[turn], recipe.draws("question")
    terms: dict[str, object] = {"labels": survey.label_list}
    answer: int | str
    match kind:
        case "most_common" | "least_common":
            answer = (max if kind == "most_common" else min)(survey.labels, key=survey.total)
        case "count":
            terms["label"] = label = draws.choice(survey.labels)
            answer = survey.total(label)
        case "user_count":
            user, label = draws.choice([(u, label) for u, row in survey.counts.items() for label in row if row[label]])
            terms |= {"label": label, "user": user}
            answer = survey.counts[user][label]
        case "month_count":
            label = draws.choice([label for label in survey.labels if survey.in_month[label]])
            terms |= {"label": label, "month": f"{YEAR}-{survey.month + 1:02}"}
            answer = survey.in_month[label]
        case _:
            terms["label"] = label = draws.choice(_labels_with_a_top_user(survey))
            answer = str(max(survey.counts, key=lambda user: survey.counts[user][label]))
    return Draft(kind, _WORDINGS[kind], terms, answer, "oolong" if isinstance(answer, int) else "exact", survey.write)


def _has_clear_answers(survey: Survey) -> bool:
    """No ties at either end, and no absent label, which might or might not count as the least common."""
    totals = sorted(map(survey.total, survey.labels))
    has_ends = 0 < totals[0] < totals[1] and totals[-2] < totals[-1]
    return has_ends and any(survey.in_month.values()) and bool(_labels_with_a_top_user(survey))


def _labels_with_a_top_user(survey: Survey) -> list[str]:
    ranked = {label: sorted(row[label] for row in survey.counts.values()) for label in survey.labels}
    return [label for label, counts in ranked.items() if counts[-1] > counts[-2]]
