"""The cost of scoring, as ratios to floors that are measured in the same run.

    python benchmarks/rubrics.py

1. A call of a ten-node sync tree, against OpenEnv's call of the same tree.
2. The worst hostile answer of 10 million characters for each metric and answer type, against the floor of reading an
   honest JSON list of that length. It measures the whole time, and the longest that the event loop had to wait.

Exits with 1 if a ratio is over its limit, or if either tree gives the wrong score.
"""

import asyncio
import contextlib
import json
import platform
import statistics
import sys
import time
import timeit
from functools import partial
from importlib.metadata import version

from openenv.core import rubrics as openenv_rubrics
from pydantic import BaseModel

from rlmenv import Observation
from rlmenv import rubrics as our_rubrics
from rlmenv.concurrency import in_thread
from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS
from rlmenv.errors import WrongAnswerTypeError
from rlmenv.tasks import METRICS

LIMIT = 3
ROUNDS = 41
CALLS_A_ROUND = 2000

TIME_LIMIT = 50
STALL_LIMIT = 4
LENGTHS = (190_000, MAX_ANSWER_CHARACTERS)  # The first is just short enough for a metric to read.
# Each answer is a head, a part that is repeated, and a tail.
HOSTILE = {
    "combining marks": ("a", "\u0301\u0316", ""),
    "marks in a name": ("[a", "\u0301\u0316", "]"),
    "lone surrogates": ("", "\ud800", ""),
    "padding": ("5", "\u2003", ""),
    "short words": ("", "ab ", ""),
    "one number again": ("", "5 ", ""),
    "digits": ("[", "9", " x]"),
    "open brackets": ("", "[", ""),
    "empty objects": ("[", "{},", "{}]"),
    "a JSON list": ("[", "1,", "1]"),
    "a list of texts": ("[", '"abcdefgh",', '""]'),
    "a Python list": ("[", "(1,),", "]"),
    "escapes": ('["', '\\"', '"]'),
    "markers": ("", "Answer: \\boxed{", ""),
    "almost a match": ("", "a", "!"),
}


class Row(BaseModel):
    name: str
    size: int


ANSWER_TYPES = {
    "str": str,
    "list[int]": list[int],
    "list[Row]": list[Row],
    "pattern": {"type": "string", "pattern": "^(a|aa)+$"},
    "look-ahead": {"type": "string", "pattern": "^(?=a)(a|aa)+$"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
}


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


def tree_is_quick():
    ours, theirs = ten_nodes(our_rubrics), ten_nodes(openenv_rubrics)
    rounds = [(microseconds(ours), microseconds(theirs)) for _ in range(ROUNDS)]  # In turn, so that load hits both.
    our_cost, their_cost = (statistics.median(costs) for costs in zip(*rounds, strict=True))
    ratio = statistics.median(our / their for our, their in rounds)
    print(f"Python {platform.python_version()}, {platform.machine()}, openenv {version('openenv')}")
    print(f"rlmenv {our_cost:.1f} us, OpenEnv {their_cost:.1f} us, ratio {ratio:.2f} (limit {LIMIT})")
    return ratio <= LIMIT


async def time_and_stall(work):
    """The seconds that `work` takes, and the longest that another task on its loop is kept waiting."""
    task, began, stall = asyncio.ensure_future(work), time.perf_counter(), 0.0
    while not task.done():
        asleep = time.perf_counter()
        await asyncio.sleep(0.001)
        stall = max(stall, time.perf_counter() - asleep)
    task.result()
    return time.perf_counter() - began, stall


async def score(metric, expected, answer):
    rubric = metric()
    rubric.set_expected(expected)
    await rubric.evaluate(None, Observation(done=True, metadata={"final_answer": answer}))


async def check(answer_type, answer):
    with contextlib.suppress(WrongAnswerTypeError):
        await in_thread(answer_type.parse, answer)


async def hostile_answers_are_quick():
    honest = json.dumps([1] * (MAX_ANSWER_CHARACTERS // 3))
    floor = min(timeit.repeat(partial(json.loads, honest), number=1, repeat=5))
    print(f"Floor {floor:.2f} s. The limits are {TIME_LIMIT} floors of time and {STALL_LIMIT} of stall.")
    jobs = {name: partial(score, metric, "5") for name, metric in METRICS.items()}
    jobs |= {name: partial(check, AnswerType(output_type)) for name, output_type in ANSWER_TYPES.items()}
    is_quick = True
    for name, job in jobs.items():
        await job("5")  # Imports and a sandbox's start are paid for once.
        times, stalls = [], []
        for label, (head, part, tail) in HOSTILE.items():
            for length in LENGTHS:
                seconds, stall = await time_and_stall(job(head + part * ((length - 10) // len(part)) + tail))
                times.append((seconds, label))
                stalls.append((stall, label))
        (seconds, slowest), (stall, stalling) = max(times), max(stalls)
        print(f"{name}: time {seconds:.2f} s ({seconds / floor:.1f}, {slowest})", end=", ")
        print(f"stall {stall:.2f} s ({stall / floor:.1f}, {stalling})", flush=True)
        is_quick &= seconds <= TIME_LIMIT * floor and stall <= STALL_LIMIT * floor
    return is_quick


def main():
    return int(not all([tree_is_quick(), asyncio.run(hostile_answers_are_quick())]))


if __name__ == "__main__":
    sys.exit(main())
