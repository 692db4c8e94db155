"""Containers either combine their children's scores, or hold children for a parent that picks among them."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, ClassVar, TypeAlias

from rlmenv.concurrency import gather_or_cancel
from rlmenv.errors import ConfigError
from rlmenv.rubrics.base import NotARubricError, Rubric
from rlmenv.rubrics.score import is_skipped, skipped, to_finite
from rlmenv.rubrics.scoring import is_quick, must_be_awaited
from rlmenv.rubrics.settings import Finite
from rlmenv.rubrics.user_code import invoke, resolve

_WEIGHT_TOLERANCE = 1e-6
_ROUNDING = 1e-9

Rule: TypeAlias = Generator[Sequence[Rubric], list[float], float]


class Combinator(Rubric):
    """A combinator's rule is written once, as a generator, and serves sync and async children alike."""

    @abstractmethod
    def _rule(self, observation: Any) -> Rule:
        """Yield the children to score next, receive their scores, and return the result."""

    def forward(self, action: Any, observation: Any) -> Any:
        follow = _follow_async if must_be_awaited(self) else _follow_sync
        return follow(self._rule(observation), action, observation)


def _follow_sync(rule: Rule, action: Any, observation: Any) -> Any:
    scores: Any = None
    while True:
        try:
            children = rule.send(scores)
        except StopIteration as end:
            return end.value
        scores = [resolve(child(action, observation)) for child in children]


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
    """Its members are named `rubric_0`, `rubric_1` and so on. A child that a subclass adds is not one of them."""

    def __init__(self, rubrics: Iterable[Any]) -> None:
        members = {f"rubric_{index}": self._as_child(rubric) for index, rubric in enumerate(rubrics)}
        for name, member in members.items():
            setattr(self, name, member)
        self._member_names = tuple(members)

    def _members(self) -> list[Rubric]:
        children = self._rubric_children
        return [children[name] for name in self._member_names]


class Sequential(_Numbered):
    """A sequence scores its children in order, and gives 0.0 at the first zero or else the last score.

    With no children it gives 1.0.
    """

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
    """A gate gives its child's score, or 0.0 if that is below `threshold`."""

    _rubric_settings: ClassVar = {"threshold": Finite}

    def __init__(self, rubric: Any, threshold: float = 1.0) -> None:
        self.rubric = self._as_child(rubric)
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


def _as_weights(weights: object) -> list[float] | None:
    """`weights` as floats, or `None` unless they are finite numbers, in an order, that sum to 1."""
    if isinstance(weights, Iterable) and not isinstance(weights, str | bytes | dict | set):
        given = [to_finite(weight) for weight in weights]
        numbers = [number for number in given if number is not None]
        if numbers == given and abs(sum(numbers) - 1.0) <= _WEIGHT_TOLERANCE:
            return numbers
    return None


class WeightedSum(_Numbered):
    """A weighted sum adds up each child's score times its weight. Async children run together.

    A skipped child counts as 0.0. The sum is skipped only if every child that has a weight is.
    """

    _rubric_settings: ClassVar = {"weights": Any}  # The setter checks them against the children.

    def __init__(self, rubrics: Iterable[Any], weights: Iterable[float]) -> None:
        super().__init__(rubrics)
        self.weights = weights

    @property
    def weights(self) -> list[float]:
        """This is a copy of the weights. Assign a whole list to change them."""
        return list(self._weights)

    @weights.setter
    def weights(self, weights: Iterable[float]) -> None:
        given: Any = list(weights) if isinstance(weights, Iterator) else weights
        count = len(self._member_names)
        if hasattr(given, "__len__") and len(given) != count:
            raise ConfigError(
                f"{self._rubric_label}: the count of weights ({len(given)}) must match that of rubrics ({count})."
            )
        if (numbers := _as_weights(given)) is None:
            raise ConfigError(
                f"{self._rubric_label}: weights must sum to 1.0, as a list of finite numbers, not {given!r}."
            )
        self._weights = numbers

    def _rule(self, observation: Any) -> Rule:
        scores = yield self._members()
        total, is_scored = 0.0, False
        for score, weight in zip(scores, self._weights, strict=True):
            total += score * weight
            if weight and not is_skipped(score):
                is_scored = True
        return total if is_scored else skipped("all of its parts were skipped")


class _Holder(Rubric):
    """It has children, but no score of its own."""

    def forward(self, action: Any, observation: Any) -> Any:
        raise NotImplementedError(
            f"{self._rubric_label}.forward() is not implemented: it only holds rubrics. "
            "Call one of its members from a parent rubric, or combine them with WeightedSum or Sequential."
        )

    def __call__(self, action: Any, observation: Any) -> Any:
        if type(self).forward is _Holder.forward:  # Raise now, even if a member is async.
            self.forward(action, observation)
        return super().__call__(action, observation)

    def __len__(self) -> int:
        return len(self._rubric_children)

    def __getattr__(self, name: str) -> Rubric:
        # Members are not stored as attributes, so that a key such as "items" or "reset" hides no method.
        try:
            return vars(self)["_rubric_children"][name]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}") from None

    def _replace_members(self, members: dict[str, Rubric]) -> None:
        for name, old in self._rubric_children.items():
            if vars(self).get(name) is old:
                del vars(self)[name]
        self._set_children(members)


class RubricList(_Holder, MutableSequence[Any]):
    """This list holds rubrics for a parent, and names them `rubric_0`, `rubric_1` and so on."""

    def __init__(self, rubrics: Iterable[Any] | None = None) -> None:
        self._store([] if rubrics is None else rubrics)

    def _store(self, rubrics: Iterable[Any]) -> None:
        self._replace_members({f"rubric_{index}": self._as_child(rubric) for index, rubric in enumerate(rubrics)})

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __setitem__(self, index: Any, rubric: Any) -> None:
        members = list(self)
        members[index] = rubric
        self._store(members)

    def __delitem__(self, index: Any) -> None:
        members = list(self)
        del members[index]
        self._store(members)

    def insert(self, index: int, value: Any) -> None:
        """Add a rubric before `index`. Those after it are renamed."""
        self[index:index] = [value]

    def sort(self, *, key: Callable[[Any], Any], reverse: bool = False) -> None:
        """Order the rubrics by `key`, and rename them to match."""
        self._store(sorted(self, key=key, reverse=reverse))

    def copy(self) -> "RubricList":
        """Make another list of the same rubrics. `clone` copies the rubrics too."""
        return RubricList(self)

    def __iter__(self) -> Iterator[Rubric]:
        return self.children()


class RubricDict(_Holder, MutableMapping[str, Any]):
    """This dict holds rubrics for a parent, and names each by its key."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, rubrics: Mapping[str, Any] | None = None) -> None:
        self.update(rubrics or {})

    def __getitem__(self, key: str) -> Any:
        return self._rubric_children[key]

    def __setitem__(self, key: str, rubric: Any) -> None:
        if not isinstance(key, str) or not key:
            raise NotARubricError(f"A key of {self._rubric_label} names a component, so it must be text, not {key!r}.")
        self._replace_members({**self._rubric_children, key: self._as_child(rubric)})

    def __delitem__(self, key: str) -> None:
        members = dict(self._rubric_children)
        del members[key]
        self._replace_members(members)

    def copy(self) -> "RubricDict":
        """Make another dict of the same rubrics. `clone` copies the rubrics too."""
        return RubricDict(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rubric_children)
