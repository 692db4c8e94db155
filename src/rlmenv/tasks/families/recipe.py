"""What a family is given, and what it gives back."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.tasks.families.draws import Draws
from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.sizes import format_size, parse_size

SPLITS = ("train", "test", "unseen")
"""A family's splits. `unseen` has the questions of `test` in other wordings."""

_ID = re.compile(rf"([a-z]+)-({'|'.join(SPLITS)})-([1-9][0-9]{{0,11}}[KM]?B)-([0-9]{{1,40}})-([0-9]{{1,18}})")


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that decides one task."""

    family: str
    split: str
    size: int
    seed: int
    index: int
    labelled: LabelledFile | None = None

    @classmethod
    def from_id(cls, task_id: str) -> "Recipe | None":
        if not (match := _ID.fullmatch(task_id)):
            return None
        recipe = cls(match[1], match[2], parse_size(match[3]), int(match[4]), int(match[5]))
        return recipe if recipe.id == task_id else None

    @property
    def id(self) -> str:
        return f"{self.family}-{self.split}-{format_size(self.size)}-{self.seed}-{self.index}"

    @property
    def side(self) -> str:
        """Whose seeds and keys to use. The unseen split differs from the test split in its wordings alone."""
        return "train" if self.split == "train" else "test"

    def draws(self, purpose: str) -> Draws:
        return Draws(f"{self.family}/{self.side}/{self.size}/{self.seed}/{self.index}/{purpose}")


@dataclass(frozen=True, slots=True)
class Wordings:
    """Templates of one question. The `unseen` ones are kept out of the train and test splits."""

    seen: Sequence[str]
    unseen: Sequence[str]
    ending: str
    opening: str = ""


@dataclass(frozen=True, slots=True)
class Draft:
    """A question whose answer is settled, and the means to write a context that bears it out."""

    kind: str
    wordings: Wordings
    terms: Mapping[str, Any]  # What fills the templates.
    answer: Any
    metric: str
    write_context: Callable[[], str]
