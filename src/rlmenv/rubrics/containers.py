"""Rubrics that combine their children's scores."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from inspect import isawaitable
from typing import Any, ClassVar, TypeAlias

from rlmenv.concurrency import gather_or_cancel
from rlmenv.errors import ConfigError
from rlmenv.rubrics import settings
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.calls import invoke, is_skipped, wait
from rlmenv.rubrics.score import skipped, to_finite

_WEIGHT_TOLERANCE = 1e-6
_ROUNDING = 1e-9

Rule: TypeAlias = Generator[Sequence[Rubric], list[float], float]


class Combinator(Rubric):
    """A rubric whose rule is written once, for sync and async children alike."""

    @abstractmethod
    def _rule(self, observation: Any) -> Rule:
        """Yield the children to score next, receive their scores, and return the result."""

    def forward(self, action: Any, observation: Any) -> Any:
        rule = self._rule(observation)
        if self._outline().is_async:
            return _follow_async(rule, action, observation)
        scores: Any = None
        while True:
            try:
                children = rule.send(scores)
            except StopIteration as end:
                return end.value
            scores = []
            for child in children:
                score = child(action, observation)
                scores.append(score if type(score) is float or not isawaitable(score) else wait(score))


async def _follow_async(rule: Rule, action: Any, observation: Any) -> Any:
    async def score(child: Rubric) -> Any:
        return await invoke(child, action, observation, inline=child.is_async or child._runs_no_user_code())

    scores: Any = None
    while True:
        try:
            children = rule.send(scores)
        except StopIteration as end:
            return end.value
        scores = [await score(children[0])] if len(children) == 1 else await gather_or_cancel(map(score, children))


class Sequential(Combinator):
    """Score the children in order: 0.0 at the first zero, else the last score. 1.0 if there are none."""

    def __init__(self, *rubrics: Any) -> None:
        for index, rubric in enumerate(rubrics):
            setattr(self, f"rubric_{index}", self._adopt(rubric))

    def _rule(self, observation: Any) -> Rule:
        score = 1.0
        for child in self._rubric_children.values():
            [score] = yield (child,)
            if score == 0.0 or is_skipped(score):
                break
        return score

    def __len__(self) -> int:
        return len(self._rubric_children)

    def __bool__(self) -> bool:
        return True  # An empty one still scores, so `rubric or default` must keep it.

    def __getitem__(self, index: Any) -> Any:
        return list(self.children())[index]

    def __iter__(self) -> Iterator[Rubric]:
        return self.children()


class Gate(Combinator):
    """The child's score, or 0.0 if that is below `threshold`."""

    _settings: ClassVar = {"threshold": settings.finite}

    def __init__(self, rubric: Any, threshold: float = 1.0) -> None:
        self.rubric = self._adopt(rubric)
        self.threshold = threshold

    def _rule(self, observation: Any) -> Rule:
        [score] = yield (self.rubric,)
        if score >= self.threshold:
            return score
        if is_skipped(score):
            return skipped("its rubric was skipped")
        if score > 0 and math.isclose(score, self.threshold, rel_tol=_ROUNDING):
            warnings.warn(
                f"A Gate closed on {score!r}, which misses its threshold of {self.threshold!r} only by rounding. "
                "Lower the threshold a little.",
                stacklevel=1,
            )
        return 0.0


def _weight_list(weights: object) -> list[float]:
    if isinstance(weights, Iterable) and not isinstance(weights, str | bytes | dict | set):
        given = [to_finite(weight) for weight in weights]
        numbers = [number for number in given if number is not None]
        if numbers == given and abs(sum(numbers) - 1.0) <= _WEIGHT_TOLERANCE:
            return numbers
    raise ValueError("must sum to 1.0, as a list of finite numbers")


class WeightedSum(Combinator):
    """The sum of each child's score times its weight. Async children run together."""

    _settings: ClassVar = {"weights": lambda weights: weights}  # The setter checks them against the children.

    def __init__(self, rubrics: Iterable[Any], weights: Iterable[float]) -> None:
        for index, rubric in enumerate(rubrics):
            setattr(self, f"rubric_{index}", self._adopt(rubric))
        self.weights = weights

    @property
    def weights(self) -> list[float]:
        """A copy of the weights. Assign a whole list to change them."""
        return list(self._weights)

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        given: Any = list(weights) if isinstance(weights, Iterator) else weights
        count = len(self._rubric_children)
        if hasattr(given, "__len__") and len(given) != count:
            raise ConfigError(
                f"{self._label}: the number of weights ({len(given)}) must match the number of rubrics ({count})."
            )
        try:
            self._weights = _weight_list(given)
        except ValueError as problem:
            raise ConfigError(f"{self._label}: weights {problem}, not {given!r}.") from None

    def _rule(self, observation: Any) -> Rule:
        scores = yield tuple(self._rubric_children.values())
        total, is_complete = 0.0, True
        for score, weight in zip(scores, self._weights, strict=True):
            total += score * weight
            if type(score) is not float and weight and is_skipped(score):
                is_complete = False
        return total if is_complete else skipped("one of its parts was skipped", total)
