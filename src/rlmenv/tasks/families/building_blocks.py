"""This module holds what all families share: a task's parameters, its random numbers and the placing of its facts.

An id must always give the same task. Any change to the order or the count of random numbers changes the tasks.
"""

import hashlib
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlmenv.tasks.files import LabelledFile
from rlmenv.tasks.load_options import format_size, parse_size

T = TypeVar("T")

SPLITS = ("train", "test", "unseen")
"""These are the splits of a family. `unseen` has the questions of `test` in other wordings."""

ONLY_THE_NUMBER = "Answer with the number only."

_ID = re.compile(rf"([a-z]+)-({'|'.join(SPLITS)})-([1-9][0-9]{{0,11}}[KM]?B)-([0-9]{{1,40}})-([0-9]{{1,18}})")
_BLOCK_BYTES = 1 << 18
_BATCH_LINES = 512


class StableRandom:
    """A seeded random generator that gives the same numbers on every platform and Python version.

    The `random` module makes no such promise. Bounds are far below 2**32, so taking remainders is even enough.
    """

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._calls = 0

    def words(self, count: int) -> tuple[int, ...]:
        """Return numbers of 32 bits. One call for many is much quicker than many calls."""
        self._calls += 1
        data = hashlib.shake_128(f"{self._seed}#{self._calls}".encode()).digest(4 * count)
        return struct.unpack(f"<{count}I", data)

    def below(self, bound: int) -> int:
        return self.words(1)[0] % bound

    def between(self, low: int, high: int) -> int:
        """Return a number from `low` to `high`, both included."""
        return low + self.below(high - low + 1)

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def choices(self, options: Sequence[T], count: int) -> list[T]:
        size = len(options)
        return [options[word % size] for word in self.words(count)]

    def sample(self, options: Sequence[T], count: int) -> list[T]:
        """Return `count` different members, in random order, without a pass over all the options."""
        moved: dict[int, int] = {}
        picked = []
        for position, word in enumerate(self.words(count)):
            other = position + word % (len(options) - position)
            picked.append(options[moved.get(other, other)])
            moved[other] = moved.get(position, position)
        return picked

    def shuffle(self, items: list[T]) -> None:
        words = iter(self.words(len(items)))
        items.sort(key=lambda _: next(words))


@dataclass(frozen=True, slots=True)
class TaskParams:
    """The parameters that decide one generated task. Its id spells out all but the labelled file."""

    family: str
    split: str
    size: int
    seed: int
    index: int
    labelled: LabelledFile | None = None

    @classmethod
    def from_id(cls, task_id: str) -> "TaskParams | None":
        """Return the parameters that an id spells out, or `None` if it is not the id of a generated task."""
        if not (match := _ID.fullmatch(task_id)):
            return None
        params = cls(match[1], match[2], parse_size(match[3]), int(match[4]), int(match[5]))
        return params if params.id == task_id else None

    @property
    def id(self) -> str:
        return f"{self.family}-{self.split}-{format_size(self.size)}-{self.seed}-{self.index}"

    @property
    def pool(self) -> str:
        """The pool of seeds, keys and texts is "train" or "test". The unseen split uses the test pool."""
        return "train" if self.split == "train" else "test"

    def rng(self, purpose: str) -> StableRandom:
        """Return a new generator for one purpose, so that the plan, the wording and the context are independent."""
        return StableRandom(f"{self.family}/{self.pool}/{self.size}/{self.seed}/{self.index}/{purpose}")


@dataclass(frozen=True, slots=True)
class Templates:
    """The ways to word one question. The `unseen` ones are kept out of the train and test splits."""

    seen: Sequence[str]
    unseen: Sequence[str]
    ending: str
    opening: str = ""


@dataclass(frozen=True, slots=True)
class Question:
    """A question with its answer, and a function that writes a context in which that answer is right."""

    kind: str
    templates: Templates
    terms: Mapping[str, Any]  # What fills the templates.
    answer: Any
    metric: str
    write_context: Callable[[], str]


def mix_with_filler(
    rng: StableRandom, size: int, planted: Sequence[str], filler: Callable[[int], list[str]], *, margin: int = 0
) -> Iterator[list[str]]:
    """Yield blocks of lines that come within one line of `size`, with each planted line at a random place.

    The planted lines decide the answer. `filler(n)` gives about `n` new lines that cannot change it. All lines are
    ASCII, and `margin` is the width that the caller will add to each.
    """
    shares: list[list[str]] = [[] for _ in range(-(-size // _BLOCK_BYTES))]
    for line, share in zip(planted, rng.choices(shares, len(planted)), strict=True):
        share.append(line)
    for_filler = size - sum(map(len, planted)) - margin * len(planted)
    spare: list[str] = []
    used = 0
    for number, share in enumerate(shares, start=1):
        limit = for_filler * number // len(shares)
        block = []
        while True:
            while not spare:
                spare = filler(min(_BATCH_LINES, size // 32))
            if used + len(spare[-1]) + margin > limit:
                break
            used += len(spare[-1]) + margin
            block.append(spare.pop())
        for line, word in zip(share, rng.words(len(share)), strict=True):
            block.insert(word % (len(block) + 1), line)
        yield block
