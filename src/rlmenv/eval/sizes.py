"""Group context sizes that are close, so that each point of a chart stands for several tasks."""

import itertools
import math
from collections.abc import Collection

MOST_GROUPS = 12
_CLOSE = 1.5  # Sizes are close if the largest is less than this many times the smallest.
_LOWEST_LIMIT = 4


def group_sizes(sizes: Collection[int], *, nominal: bool = False) -> list[tuple[int, int]]:
    """Return the smallest and the largest size of each group, in order. `sizes` has the size of each task.

    The two closest neighbours are joined, again and again, while they are close or there are too many groups.
    `nominal` sizes are those that a user asked a family for, so they stay apart if they are few enough.
    """
    distinct = sorted(set(sizes))
    if nominal and len(distinct) <= MOST_GROUPS:
        return [(size, size) for size in distinct]
    # As in a histogram, few tasks get few groups. Otherwise each point would be one task's luck.
    limit = min(max(_LOWEST_LIMIT, math.ceil(math.sqrt(len(sizes)))), MOST_GROUPS)
    # Sizes that are equal to two digits start together, which keeps the loop short however many there are.
    alike = (list(run) for _, run in itertools.groupby(distinct, key="{:.1e}".format))
    groups = [(run[0], run[-1]) for run in alike]
    while len(groups) > 1:
        joined = [(left[0], right[1]) for left, right in itertools.pairwise(groups)]
        closest = min(joined, key=_ratio)
        if _ratio(closest) >= _CLOSE and len(groups) <= limit:
            break
        at = joined.index(closest)
        groups[at : at + 2] = [closest]
    return groups


def _ratio(group: tuple[int, int]) -> float:
    smallest, largest = group
    return largest / smallest if smallest else math.inf
