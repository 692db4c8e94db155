"""Random draws that are the same on every platform and Python version, which `random` does not promise."""

import hashlib
import struct
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


class Draws:
    """A stream of draws, fixed by `seed`. Bounds are far below 2**32, so taking remainders is even enough."""

    def __init__(self, seed: str) -> None:
        self._seed = seed
        self._calls = 0

    def words(self, count: int) -> tuple[int, ...]:
        """Numbers of 32 bits. One call for many is much quicker than many calls."""
        self._calls += 1
        data = hashlib.shake_128(f"{self._seed}#{self._calls}".encode()).digest(4 * count)
        return struct.unpack(f"<{count}I", data)

    def below(self, bound: int) -> int:
        return self.words(1)[0] % bound

    def between(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return low + self.below(high - low + 1)

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def choices(self, options: Sequence[T], count: int) -> list[T]:
        size = len(options)
        return [options[word % size] for word in self.words(count)]

    def sample(self, options: Sequence[T], count: int) -> list[T]:
        """`count` different members, in random order, without a pass over all the options."""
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
