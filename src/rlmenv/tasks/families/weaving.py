"""Hide the lines that decide an answer among filler that cannot change it."""

from collections.abc import Callable, Iterator, Sequence

from rlmenv.tasks.families.draws import Draws

_BLOCK_BYTES = 1 << 18
_BATCH_LINES = 512


def weave(
    draws: Draws, size: int, planted: Sequence[str], filler: Callable[[int], list[str]], *, margin: int = 0
) -> Iterator[list[str]]:
    """Blocks of ASCII lines that come within one line of `size`, with each planted line at a random place.

    `filler(n)` gives about `n` new lines. `margin` is the width that the caller will add to each line.
    """
    shares: list[list[str]] = [[] for _ in range(-(-size // _BLOCK_BYTES))]
    for line, share in zip(planted, draws.choices(shares, len(planted)), strict=True):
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
        for line, word in zip(share, draws.words(len(share)), strict=True):
            block.insert(word % (len(block) + 1), line)
        yield block
