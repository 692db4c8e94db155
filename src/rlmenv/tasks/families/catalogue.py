"""The families by name, and sets of their tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

from rlmenv.errors import ConfigError
from rlmenv.tasks.digests import digest
from rlmenv.tasks.families import labels, logs, lookup, pairs
from rlmenv.tasks.families.recipe import SPLITS, Draft, Recipe
from rlmenv.tasks.families.survey import require_room
from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.settings import Settings
from rlmenv.tasks.sizes import format_size
from rlmenv.tasks.spec import TaskSpec
from rlmenv.tasks.taskset import TaskSet

VERSION = 1  # Raise it whenever an id comes to mean another task, so that old results are not mixed with new.

_SMALLEST, _DEFAULT_SIZE, _LARGEST = 10**3, 10**5, 10**8
_DEFAULT_COUNT = 100


@dataclass(frozen=True)
class _Family:
    description: str
    draft: Callable[[Recipe], Draft]
    needs_csv: bool = False
    tasks_per_context: int = 1


_CATALOGUE = {
    "needle": _Family("Look up one value among look-alike records", lookup.needle),
    "multihop": _Family("Follow two to four links between records, then look up a value", lookup.multihop),
    "count": _Family("Count the log lines of one service and level", logs.count),
    "aggregate": _Family("A sum, a maximum, a count of distinct users or the top service in a log", logs.aggregate),
    "labels": _Family(
        "Count or rank the hidden labels of texts from a labelled CSV, in the manner of OOLONG",
        labels.labels,
        needs_csv=True,
        tasks_per_context=len(labels.KINDS),
    ),
    "pairs": _Family(
        "List the pairs of users whose texts from a labelled CSV meet a rule, in the manner of OOLONG-Pairs",
        pairs.pairs,
        needs_csv=True,
    ),
}

FAMILIES: Mapping[str, str] = MappingProxyType({name: family.description for name, family in _CATALOGUE.items()})
"""A description of each family, by its name."""


@dataclass(frozen=True, slots=True)
class GeneratedContext:
    recipe: Recipe  # That of the first task to use this context.

    @property
    def key(self) -> str:
        return digest([VERSION, self.recipe.id, self.recipe.labelled and self.recipe.labelled.digest])

    def load(self) -> str:
        return _CATALOGUE[self.recipe.family].draft(self.recipe).write_context()


class FamilyTasks(TaskSet):
    """Makes each task when it is asked for, so any count takes the same memory. Families and sizes take turns."""

    def __init__(self, families: Sequence[str], settings: Settings) -> None:
        self.name = ",".join(families)
        self._settings = settings
        sizes = settings.sizes or (_DEFAULT_SIZE,)
        self._turns = [(family, size) for size in sizes for family in dict.fromkeys(families)]
        self._check(sizes)
        self._labelled = self._open_csv(families, min(sizes))

    def __len__(self) -> int:
        return self._settings.count or _DEFAULT_COUNT

    @cached_property
    def fingerprint(self) -> str:
        settings = self._settings
        texts = self._labelled and self._labelled.digest
        return digest([VERSION, self._turns, settings.split, settings.seed, len(self), settings.metric, texts])

    def _at(self, position: int) -> TaskSpec:
        index, turn = divmod(position, len(self._turns))
        family, size = self._turns[turn]
        labelled = self._labelled if _CATALOGUE[family].needs_csv else None
        recipe = Recipe(family, self._settings.split, size, self._settings.seed, index, labelled)
        return _build(recipe, self._settings.metric)

    def _position_of(self, task_id: str) -> int | None:
        recipe = Recipe.from_id(task_id)
        if recipe is None or (recipe.family, recipe.size) not in self._turns:
            return None
        position = recipe.index * len(self._turns) + self._turns.index((recipe.family, recipe.size))
        is_ours = (recipe.split, recipe.seed) == (self._settings.split, self._settings.seed)
        return position if is_ours and position < len(self) else None

    def _check(self, sizes: Sequence[int]) -> None:
        if self._settings.split not in SPLITS:
            raise ConfigError(f"split must be one of {', '.join(SPLITS)}, not {self._settings.split!r}.")
        if self._settings.where:
            raise ConfigError(f"where picks rows of a task file. Leave it out for the family {self.name}.")
        for size in sizes:
            if not _SMALLEST <= size <= _LARGEST:
                raise ConfigError(f"A family's size must be from 1KB to 100MB, not {format_size(size)}.")

    def _open_csv(self, families: Sequence[str], smallest_size: int) -> LabelledFile | None:
        settings = self._settings
        in_need = [family for family in families if _CATALOGUE[family].needs_csv]
        if not in_need:
            return None
        if settings.csv is None:
            raise ConfigError(f"The family {in_need[0]} needs labelled texts. Give a CSV: '{in_need[0]}?csv=FILE'.")
        labelled = LabelledFile.open(settings.csv, settings.columns)
        require_room(Recipe(in_need[0], settings.split, smallest_size, settings.seed, 0, labelled))
        return labelled


def _build(recipe: Recipe, metric: str | None) -> TaskSpec:
    family = _CATALOGUE[recipe.family]
    draft = family.draft(recipe)
    wordings = draft.wordings
    group, templates = ("unseen", wordings.unseen) if recipe.split == "unseen" else ("seen", wordings.seen)
    number = recipe.draws("wording").below(len(templates))
    first = replace(recipe, split=recipe.side, index=recipe.index - recipe.index % family.tasks_per_context)
    return TaskSpec(
        id=recipe.id,
        task_prompt=f"{wordings.opening} {templates[number]} {wordings.ending}".lstrip().format_map(draft.terms),
        expected_answer=draft.answer,
        context_source=GeneratedContext(first),
        metric=metric or draft.metric,
        metadata={
            "family": recipe.family,
            "split": recipe.split,
            "size": recipe.size,
            "seed": recipe.seed,
            "kind": draft.kind,
            "wording": f"{group}-{number}",
            "terms": dict(draft.terms),
        },
    )
