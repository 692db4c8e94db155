"""This module lists the families by name, and builds sets of their tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field

from rlmenv.context import digest
from rlmenv.errors import ConfigError
from rlmenv.options import check
from rlmenv.tasks.families import labelled, logs, lookup
from rlmenv.tasks.families.building_blocks import SPLITS, Question, TaskParams
from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.load_options import LoadOptions, format_size
from rlmenv.tasks.taskset import TaskSet, TaskSpec

VERSION = 1  # Raise it whenever an id comes to mean another task, so that old results are not mixed with new.

_SMALLEST, _DEFAULT_SIZE, _LARGEST = 10**3, 10**5, 10**8
DEFAULT_COUNT = 100
_SPLIT: Any = Annotated[Literal[SPLITS], Field(description=f"one of {', '.join(SPLITS)}")]


@dataclass(frozen=True)
class _Family:
    description: str
    question: Callable[[TaskParams], Question]
    needs_csv: bool = False
    tasks_per_context: int = 1


_FAMILIES = {
    "needle": _Family("Look up one value among look-alike records", lookup.needle),
    "multihop": _Family("Follow two to four links between records, then look up a value", lookup.multihop),
    "count": _Family("Count the log lines of one service and level", logs.count),
    "aggregate": _Family("A sum, a maximum, a count of distinct users or the top service in a log", logs.aggregate),
    "labels": _Family(
        "Count or rank the hidden labels of texts from a labelled CSV, in the manner of OOLONG",
        labelled.labels,
        needs_csv=True,
        tasks_per_context=len(labelled.LABELS_KINDS),
    ),
    "pairs": _Family(
        "List the pairs of users whose texts from a labelled CSV meet a rule, in the manner of OOLONG-Pairs",
        labelled.pairs,
        needs_csv=True,
    ),
}

FAMILIES: Mapping[str, str] = MappingProxyType({name: family.description for name, family in _FAMILIES.items()})
"""This mapping gives a description of each family, by its name."""


@dataclass(frozen=True, slots=True)
class GeneratedContext:
    """The source of a generated context."""

    params: TaskParams  # Those of the first task to use this context.

    @property
    def key(self) -> str:
        return digest([VERSION, self.params.id, self.params.labelled and self.params.labelled.digest])

    def load(self) -> str:
        return _FAMILIES[self.params.family].question(self.params).write_context()


class FamilyTasks(TaskSet):
    """A set that makes each task on demand, so any count takes the same memory. Families and sizes take turns."""

    def __init__(self, families: Sequence[str], options: LoadOptions) -> None:
        self.name = ",".join(families)
        self._options = options
        sizes = options.sizes or (_DEFAULT_SIZE,)
        self._turns = [(family, size) for size in sizes for family in dict.fromkeys(families)]
        self._check(sizes)
        self._labelled = self._open_csv(families, min(sizes))

    def __len__(self) -> int:
        return self._options.count or DEFAULT_COUNT

    @cached_property
    def fingerprint(self) -> str:
        options = self._options
        texts = self._labelled and self._labelled.digest
        return digest([VERSION, self._turns, options.split, options.seed, len(self), options.metric, texts])

    @property
    def files(self) -> set[str]:
        return {self._labelled.path} if self._labelled else set()

    def _at(self, position: int) -> TaskSpec:
        index, turn = divmod(position, len(self._turns))
        family, size = self._turns[turn]
        texts = self._labelled if _FAMILIES[family].needs_csv else None
        params = TaskParams(family, self._options.split, size, self._options.seed, index, texts)
        return _make_task(params, self._options.metric)

    def _position_of(self, task_id: str) -> int | None:
        params = TaskParams.from_id(task_id)
        if params is None or (params.family, params.size) not in self._turns:
            return None
        position = params.index * len(self._turns) + self._turns.index((params.family, params.size))
        is_ours = (params.split, params.seed) == (self._options.split, self._options.seed)
        return position if is_ours and position < len(self) else None

    def _check(self, sizes: Sequence[int]) -> None:
        check("split", self._options.split, _SPLIT)
        if self._options.where:
            raise ConfigError(f"where picks rows of a task file. Leave it out for the family {self.name}.")
        for size in sizes:
            if not _SMALLEST <= size <= _LARGEST:
                raise ConfigError(f"A family's size must be from 1KB to 100MB, not {format_size(size)}.")

    def _open_csv(self, families: Sequence[str], smallest_size: int) -> LabelledFile | None:
        options = self._options
        in_need = [family for family in families if _FAMILIES[family].needs_csv]
        if not in_need:
            return None
        if options.csv is None:
            raise ConfigError(f"The family {in_need[0]} needs labelled texts. Give a CSV: '{in_need[0]}?csv=FILE'.")
        texts = LabelledFile.open(options.csv, options.columns)
        labelled.require_room(TaskParams(in_need[0], options.split, smallest_size, options.seed, 0, texts))
        return texts


def _make_task(params: TaskParams, metric: str | None) -> TaskSpec:
    family = _FAMILIES[params.family]
    question = family.question(params)
    templates = question.templates
    group, choices = ("unseen", templates.unseen) if params.split == "unseen" else ("seen", templates.seen)
    number = params.rng("wording").below(len(choices))
    first = replace(params, split=params.pool, index=params.index - params.index % family.tasks_per_context)
    return TaskSpec(
        id=params.id,
        task_prompt=f"{templates.opening} {choices[number]} {templates.ending}".lstrip().format_map(question.terms),
        expected_answer=question.answer,
        context_source=GeneratedContext(first),
        metric=metric or question.metric,
        metadata={
            "family": params.family,
            "split": params.split,
            "size": params.size,
            "seed": params.seed,
            "kind": question.kind,
            "wording": f"{group}-{number}",
            "terms": dict(question.terms),
        },
        file=params.labelled.path if params.labelled else None,
    )
