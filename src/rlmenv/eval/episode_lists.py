"""Sort an evaluation's episodes into the report's lists, with those that went wrong first."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from rlmenv.eval.results import EpisodeResult, Status

MOST_ROWS = 500  # In each list. The methods share them equally.


class Outcome(StrEnum):
    """How an episode went. The report has a list for each outcome, in this order."""

    WRONG = "wrong"
    PARTIAL = "partial"
    UNANSWERED = "unanswered"
    ERROR = "error"
    UNSCORED = "unscored"
    RIGHT = "right"

    @classmethod
    def of(cls, result: EpisodeResult) -> "Outcome":
        """Return an episode's outcome. Each built-in metric gives 0 to a wrong answer and 1 to a right one."""
        if result.reward is None:
            return cls.ERROR if result.status is Status.ERROR else cls.UNSCORED
        if result.final_answer is None:
            return cls.UNANSWERED
        return cls.WRONG if result.reward <= 0 else cls.PARTIAL if result.reward < 1 else cls.RIGHT


@dataclass(frozen=True)
class EpisodeList:
    """The episodes that have one outcome.

    Attributes:
        counts: How many there are, by method.
        shown: Those that the report lists, by method, from the lowest reward up.
    """

    outcome: Outcome
    counts: Counter[str]
    shown: dict[str, list[EpisodeResult]]

    @property
    def rows(self) -> list[EpisodeResult]:
        """The listed episodes of all the methods, from the lowest reward up."""
        return sorted((result for results in self.shown.values() for result in results), key=_lowest_first)


def list_episodes(results: Iterable[EpisodeResult], methods: int) -> list[EpisodeList]:
    """Return a list for each outcome that occurs. `methods` is the number of methods in the evaluation."""
    share = max(1, MOST_ROWS // methods)
    lists = {outcome: EpisodeList(outcome, Counter(), defaultdict(list)) for outcome in Outcome}

    def trim(kept: list[EpisodeResult]) -> None:
        kept.sort(key=_lowest_first)
        del kept[share:]

    for result in results:
        found = lists[Outcome.of(result)]
        found.counts[result.method] += 1
        found.shown[result.method].append(result)
        if found.counts[result.method] % share == 0:  # Memory stays small however many results there are.
            trim(found.shown[result.method])
    for found in lists.values():
        for kept in found.shown.values():
            trim(kept)
    return [found for found in lists.values() if found.counts]


def _lowest_first(result: EpisodeResult) -> tuple[float, tuple[int, str, int]]:
    return result.reward or 0.0, result.key
