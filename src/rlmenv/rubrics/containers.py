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
from rlmenv.rubrics.calls import invoke, is_quick, is_skipped, wait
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
        if self._rubric_outline().is_async:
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
        return await invoke(child, action, observation, inline=child.is_awaitable or is_quick(child, observation))

    scores: Any = None
    while True:
        try:
            children = rule.send(scores)
        except StopIteration as end:
            return end.value
        scores = [await score(children[0])] if len(children) == 1 else await gather_or_cancel(map(score, children))


class _Numbered(Combinator):
    """Members named `rubric_0`, `rubric_1` and so on. A child that a subclass adds is not one of them."""

    def __init__(self, rubrics: Iterable[Any]) -> None:
        members = {f"rubric_{index}": self._adopt(rubric) for index, rubric in enumerate(rubrics)}
        for name, member in members.items():
            setattr(self, name, member)
        self._member_names = tuple(members)

    def _members(self) -> list[Rubric]:
        children = self._rubric_children
        return [children[name] for name in self._member_names]


class Sequential(_Numbered):
    """Score the children in order: 0.0 at the first zero, else the last score. 1.0 if there are none."""

    def __init__(self, *rubrics: Any) -> None:
        super().__init__(rubrics)

    def _rule(self, observation: Any) -> Rule:
        score = 1.0
        for child in self._members():
            [score] = yield (child,)
            if score == 0.0:  # A skip is 0.0 too, and is handed on.
                break
        return score

    def __len__(self) -> int:
        return len(self._member_names)

    def __bool__(self) -> bool:
        return True  # An empty one still scores, so `rubric or default` must keep it.

    def __getitem__(self, index: Any) -> Any:
        return self._members()[index]

    def __iter__(self) -> Iterator[Rubric]:
        return iter(self._members())


class Gate(Combinator):
    """The child's score, or 0.0 if that is below `threshold`."""

    _rubric_settings: ClassVar = {"threshold": settings.finite}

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


class WeightedSum(_Numbered):
    """The sum of each child's score times its weight. Async children run together.

    A skipped child counts as 0.0. The sum is skipped only if every child that has a weight is.
    """

    _rubric_settings: ClassVar = {"weights": lambda weights: weights}  # The setter checks them against the children.

    def __init__(self, rubrics: Iterable[Any], weights: Iterable[float]) -> None:
        super().__init__(rubrics)
        self.weights = weights

    @property
    def weights(self) -> list[float]:
        """A copy of the weights. Assign a whole list to change them."""
        return list(self._weights)

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        given: Any = list(weights) if isinstance(weights, Iterator) else weights
        count = len(self._member_names)
        if hasattr(given, "__len__") and len(given) != count:
            raise ConfigError(
                f"{self._rubric_label}: the count of weights ({len(given)}) must match that of rubrics ({count})."
            )
        try:
            self._weights = _weight_list(given)
        except ValueError as problem:
            raise ConfigError(f"{self._rubric_label}: weights {problem}, not {given!r}.") from None

    def _rule(self, observation: Any) -> Rule:
        scores = yield self._members()
        total, is_scored = 0.0, False
        for score, weight in zip(scores, self._weights, strict=True):
            total += score * weight
            if weight and (type(score) is float or not is_skipped(score)):
                is_scored = True
        return total if is_scored else skipped("all of its parts were skipped")
