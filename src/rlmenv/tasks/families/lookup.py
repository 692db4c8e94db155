"""The `needle` and `multihop` families look up values in a register.

Its lines are such as `The access code of amber-falcon-4821 is 482913.`
"""

import itertools
import math
from collections.abc import Collection
from functools import partial

from rlmenv.tasks.families.building_blocks import (
    ONLY_THE_NUMBER,
    Question,
    StableRandom,
    TaskParams,
    Templates,
    mix_with_filler,
)

# No word ends with another and numbers have one width, so no key is a part of another.
_ADJECTIVES = {
    "train": "amber bold brave calm clear cool dark deep eager fair fresh gentle grand green happy iron keen light",
    "test": "azure bright brisk clever coral dusty early faint golden hollow ivory jolly lucky misty noble pale royal",
}
_NOUNS = (
    "anchor badger beacon birch canyon cedar comet crane delta eagle ember falcon fern forest garden glacier harbor "
    "heron island lantern maple meadow meteor orchid otter pebble pine planet raven reef river robin summit tiger "
    "tower valley walnut willow wolf zebra"
)
_STEMS = {
    pool: [f"{adjective}-{noun}-" for adjective in adjectives.split() for noun in _NOUNS.split()]
    for pool, adjectives in _ADJECTIVES.items()
}
_NUMBERS = range(1000, 10_000)
_VALUES = range(100_000, 1_000_000)
_ATTRIBUTES = ("access code", "serial number", "ticket number", "locker number")
_LINK = "successor"

_NEEDLE = Templates(
    seen=(
        "What is the {attribute} of {key}?",
        "Find the {attribute} of {key}.",
        "Look up {key} in the context and give its {attribute}.",
        "Which {attribute} does {key} have?",
        "The context lists records. Report the {attribute} recorded for {key}.",
        "For {key}, what is the {attribute}?",
    ),
    unseen=(
        "I have lost the {attribute} that belongs to {key}. Can you recover it?",
        "Somewhere {key} was assigned its {attribute}. Tell me what it was.",
        "Entry: {key}. Field wanted: {attribute}.",
    ),
    ending=ONLY_THE_NUMBER,
)
_MULTIHOP = Templates(
    seen=(
        "Start at {key} and move to the successor {hops} times. What is the {attribute} of the key that you reach?",
        "Follow exactly {hops} successor links from {key}, then give the {attribute} of the key where you stop.",
        "What is the {attribute} of the key that is {hops} successor steps after {key}?",
        "Take {key} and replace it with its successor, {hops} times in all. Find the {attribute} of the result.",
    ),
    unseen=(
        "If the successor of {key} is one step away from it, which {attribute} does the key {hops} steps away have?",
        "A courier leaves {key} and makes {hops} trips, each to the current key's successor. "
        "Tell me the {attribute} of the final stop.",
    ),
    ending=ONLY_THE_NUMBER,
)

Fact = tuple[str, str, object]  # A key, an attribute and its value.


def needle(params: TaskParams) -> Question:
    """Ask for one attribute of one key.

    The distractors are the key's other attributes, and the same attribute of keys that are nearly the same.
    """
    rng = params.rng("plan")
    stem, other_stem = rng.sample(_STEMS[params.pool], 2)
    number = rng.choice(_NUMBERS)
    key, attribute = f"{stem}{number}", rng.choice(_ATTRIBUTES)
    last_digits = rng.sample([digit for digit in range(10) if digit != number % 10], 3)
    near_keys = [*(f"{stem}{number // 10}{digit}" for digit in last_digits), f"{other_stem}{number}"]
    subjects = [(key, attribute), *((key, other) for other in _ATTRIBUTES if other != attribute)]
    subjects += [(near_key, attribute) for near_key in near_keys]
    values = rng.sample(_VALUES, len(subjects))
    facts: list[Fact] = [(*subject, value) for subject, value in zip(subjects, values, strict=True)]
    write = partial(_write, params, facts, with_links=False)
    return Question("needle", _NEEDLE, {"key": key, "attribute": attribute}, str(values[0]), "exact", write)


def multihop(params: TaskParams) -> Question:
    """Ask for an attribute of the key that is a few links from a given one.

    The chain runs past the answer and each key on it has a value, so a miscounted hop gives a wrong one.
    """
    rng = params.rng("plan")
    hops, attribute = rng.between(2, 4), rng.choice(_ATTRIBUTES)
    chain = [f"{stem}{rng.choice(_NUMBERS)}" for stem in rng.sample(_STEMS[params.pool], hops + 2)]
    values = rng.sample(_VALUES, len(chain))
    facts: list[Fact] = [(key, _LINK, successor) for key, successor in itertools.pairwise(chain)]
    facts += [(key, attribute, value) for key, value in zip(chain, values, strict=True)]
    terms = {"key": chain[0], "attribute": attribute, "hops": hops}
    write = partial(_write, params, facts, with_links=True)
    return Question("multihop", _MULTIHOP, terms, str(values[hops]), "exact", write)


def _write(params: TaskParams, facts: list[Fact], *, with_links: bool) -> str:
    rng = params.rng("context")
    filler = _Filler(rng, _STEMS[params.pool], {key for key, _, _ in facts}, with_links)
    planted = [f"The {attribute} of {key} is {value}.\n" for key, attribute, value in facts]
    return "".join(map("".join, mix_with_filler(rng, params.size, planted, filler.lines)))


class _Filler:
    """Facts about keys that the question does not touch. No key comes twice, so no two facts disagree."""

    def __init__(self, rng: StableRandom, stems: list[str], reserved: Collection[str], with_links: bool) -> None:
        self._rng = rng
        self._stems = stems
        self._reserved = reserved
        self._with_links = with_links
        self._total = len(stems) * len(_NUMBERS)
        stride = rng.between(self._total // 4, self._total // 2)
        while math.gcd(stride, self._total) != 1:  # Such a stride visits every key before it repeats one.
            stride += 1
        self._walk = itertools.count(rng.below(self._total), stride)

    def lines(self, count: int) -> list[str]:
        subjects = [key for key in self._keys(list(itertools.islice(self._walk, count))) if key not in self._reserved]
        links = len(subjects) // 2 if self._with_links else 0
        values = [*self._keys(self._rng.words(links)), *self._rng.choices(_VALUES, len(subjects) - links)]
        attributes = [_LINK] * links + self._rng.choices(_ATTRIBUTES, len(subjects) - links)
        lines = [f"The {a} of {key} is {value}.\n" for key, a, value in zip(subjects, attributes, values, strict=True)]
        if links:
            self._rng.shuffle(lines)
        return lines

    def _keys(self, codes: Collection[int]) -> list[str]:
        stems, width, total, first = self._stems, len(self._stems), self._total, _NUMBERS.start
        return [f"{stems[code % width]}{first + code % total // width}" for code in codes]
