"""The cost of scoring a ten-node sync tree, as a ratio to OpenEnv's cost for the same tree in the same run.

    python benchmarks/rubrics.py

Exits with 1 if a call costs more than 3 times OpenEnv's, or if either tree gives the wrong score.
"""

import platform
import statistics
import sys
import time
import timeit
from importlib.metadata import version

from openenv.core import rubrics as openenv_rubrics

from rlmenv import rubrics as our_rubrics

LIMIT = 3
ROUNDS = 41
CALLS_A_ROUND = 2000


def ten_nodes(library):
    """Four containers and six leaves that do no work, so that only the library's own cost is measured."""

    class Constant(library.Rubric):
        def forward(self, action, observation):
            return 0.75

    tree = library.Sequential(
        library.Gate(Constant(), threshold=0.5),
        library.Gate(Constant(), threshold=0.5),
        library.WeightedSum([Constant() for _ in range(4)], [0.25] * 4),
    )
    if tree(None, None) != 0.75 or [part.last_score for part in tree.rubrics()] != [0.75] * 9:
        sys.exit(f"The tree of {library.__name__} gave a wrong score.")
    return tree


def microseconds(tree):
    return timeit.timeit(lambda: tree(None, None), timer=time.process_time, number=CALLS_A_ROUND) / CALLS_A_ROUND * 1e6


def main():
    ours, theirs = ten_nodes(our_rubrics), ten_nodes(openenv_rubrics)
    rounds = [(microseconds(ours), microseconds(theirs)) for _ in range(ROUNDS)]  # In turn, so that load hits both.
    our_cost, their_cost = (statistics.median(costs) for costs in zip(*rounds, strict=True))
    ratio = statistics.median(our / their for our, their in rounds)
    print(f"Python {platform.python_version()}, {platform.machine()}, openenv {version('openenv')}")
    print(f"rlmenv {our_cost:.1f} us, OpenEnv {their_cost:.1f} us, ratio {ratio:.2f} (limit {LIMIT})")
    return int(ratio > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
