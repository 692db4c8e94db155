"""This module finds a multiple-choice row's choices, and writes them into its question."""

import re
from string import ascii_uppercase
from typing import Any

from rlmenv.rubrics.choice import read_choices
from rlmenv.tasks.files.rows import Row, as_list, is_blank, plain_name

_ONE_CHOICE = re.compile(r"(?:(?:choice|option)_?)?([a-z])")


def choices_of(row: Row) -> dict[str, str]:
    """Return the choices by letter, from columns such as `choice_A` or from one called `choices` or `options`."""
    found: dict[str, Any] = {}
    for column, value in row.values.items():
        if plain_name(column) in ("choices", "options") and isinstance(listed := as_list(value), list | dict):
            found = listed if isinstance(listed, dict) else dict(zip(ascii_uppercase, listed, strict=False))
            break
        if one := _ONE_CHOICE.fullmatch(plain_name(column)):
            found[one[1].upper()] = value
    choices = {}
    for letter in ascii_uppercase:
        if is_blank(found.get(letter)):
            break
        choices[letter] = re.sub(rf"^\(?{letter}[.)] ", "", " ".join(str(found[letter]).split()))
    return choices if len(choices) > 1 else {}


def with_choices(prompt: str, choices: dict[str, str]) -> str:
    """Return the question followed by its choices, unless it lists them already."""
    if all(text in prompt for text in choices.values()) and read_choices(prompt).keys() >= choices.keys():
        return prompt
    lines = [f"({letter}) {text}" for letter, text in choices.items()]
    return "\n".join([prompt, "", *lines, "", "Answer with the letter of the right choice only."])
