"""Outcome rubrics compare an episode's final answer with the expected one."""

import contextlib
import functools
import itertools
import json
import re
import reprlib
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from enum import Enum
from fractions import Fraction
from typing import Any, ClassVar

from rlmenv.concurrency import is_async
from rlmenv.errors import ConfigError
from rlmenv.rubrics.answers import (
    SEPARATORS,
    compose,
    field_of,
    final_answer,
    fold,
    is_word,
    read_collection,
    split_items,
    tokens,
    unwrap_list,
)
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.literals import too_complex
from rlmenv.rubrics.numerals import LONGEST_TEXT, is_expression, read_number
from rlmenv.rubrics.score import skipped
from rlmenv.rubrics.scoring import current_record
from rlmenv.rubrics.settings import Flag, NonNegative
from rlmenv.rubrics.tree import contains

NO_EXPECTED_ANSWER = "no expected answer"

_ARTICLES = frozenset({"a", "an", "the"})
DECORATION = " \t\"'`*“”‘’"
PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?")
_GROUPED_NUMBER = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!,?\d)")
_AND = re.compile(r"(?:^|\s)and\s")
_INNER_PUNCTUATION = re.compile(r"(?<=[^\W\d])[-.'’](?=[^\W\d])")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_DEEPEST_ITEM = 20
_KEPT_PADDING = 100


def _bounded(compare: Callable[[Any, Any, str], float]) -> Callable[[Any, Any, str], float]:
    """Make a `compare` give 0.0, without reading it, to an answer that is far longer than any right one."""

    @functools.wraps(compare)
    def compare_if_short(self: Any, expected: Any, answer: str) -> float:
        if isinstance(answer, str) and len(answer) > LONGEST_TEXT:
            start, end = len(answer) - len(answer.lstrip()), len(answer.rstrip())
            if end - start > LONGEST_TEXT + 10 * len(str(expected)):
                return 0.0
            if answer != expected:
                answer = answer[max(0, start - _KEPT_PADDING) : end + _KEPT_PADDING]
        return compare(self, expected, answer)

    return compare_if_short


def without_expected(rubric: Rubric) -> float:
    """Skip a rubric that needs an expected answer, and warn if none could have reached it."""
    record = current_record.get()
    if record is not None and "_expected" not in vars(rubric):
        root = record.root.rubric
        if not contains(root, rubric):
            warnings.warn(
                f"{rubric._rubric_label} is called by {root._rubric_label} but is no part of its tree, so it never "
                "gets the expected answer and counts as 0.0. Put it in a container, or in an attribute of a Rubric.",
                stacklevel=1,
            )
    return skipped(NO_EXPECTED_ANSWER)


class OutcomeRubric(Rubric):
    """An outcome rubric compares the final answer with the expected one. Write `compare(expected, answer)`.

    The score is 0.0 until there is an answer. The last step is skipped if there is no expected answer.
    """

    _expected: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Bound the work of each built-in metric. A user's `compare` and a judge get the whole answer."""
        super().__init_subclass__(**kwargs)
        is_ours = cls.__module__.startswith("rlmenv.") and not cls._wraps_user_code
        if is_ours and "compare" in vars(cls) and not is_async(cls.compare):
            cls.compare = _bounded(cls.compare)  # type: ignore[assignment, method-assign]

    @abstractmethod
    def compare(self, expected: Any, answer: str) -> Any:
        """Return the score of `answer`. `expected` is as it was given: text, a number or a list."""

    def forward(self, action: Any, observation: Any) -> Any:
        if not field_of(observation, "done"):
            return 0.0
        if self._expected is None:
            return without_expected(self)
        answer = final_answer(observation)
        return 0.0 if answer is None else self.compare(self._expected, str(answer))

    def set_expected(self, expected: Any) -> None:
        if isinstance(expected, Enum):
            expected = expected.value
        elif getattr(expected, "ndim", 0) and hasattr(expected, "tolist"):  # An array prints without its commas.
            expected = expected.tolist()
        vars(self)["_expected"] = expected

    def reset(self) -> None:
        vars(self)["_expected"] = None

    def _has_async_forward(self) -> bool:
        return super()._has_async_forward() or is_async(self.compare)


def _spellings(expected: Any) -> list[str]:
    """How `expected` may be written: a list or a dict as Python prints it, or as JSON."""
    spellings = [str(expected)]
    if isinstance(expected, list | tuple | dict):
        with contextlib.suppress(TypeError):  # JSON has no form for a tuple as a key.
            for only_ascii, separators in itertools.product((False, True), (None, (",", ":"))):
                spellings.append(json.dumps(expected, ensure_ascii=only_ascii, separators=separators, default=str))
    return spellings


def _normal(text: str) -> str:
    """An accent is the same accent whether it is stored with its letter or after it."""
    return compose(text.strip().lower())


def _matches(expected: Any, answer: str, normalize: Callable[[str], str] = _normal) -> bool:
    if isinstance(expected, set | frozenset) and (members := read_collection(answer)) is not None:
        # The order in which a set prints differs from one process to the next.
        return {normalize(str(member)) for member in expected} == {normalize(str(member)) for member in members}
    return normalize(answer) in map(normalize, _spellings(expected)) or _is_same_json(expected, answer)


def _is_same_json(expected: Any, answer: str) -> bool:
    """Whether `answer` is the JSON of `expected` with its keys in another order."""
    if not isinstance(expected, list | dict) or too_complex(answer):
        return False
    try:
        return _sorted_json(json.loads(answer)) == _sorted_json(expected)
    except (ValueError, TypeError, RecursionError):
        return False


def _sorted_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


class ExactMatchRubric(OutcomeRubric):
    """This rubric gives 1.0 if the answer is the expected text.

    With `normalize`, it ignores case, outer whitespace and Unicode form.
    """

    _rubric_settings: ClassVar = {"normalize": Flag}

    def __init__(self, normalize: bool = True) -> None:
        self.normalize = normalize

    def compare(self, expected: Any, answer: str) -> float:
        return float(_matches(expected, answer, _normal if self.normalize else str))


class FuzzyMatchRubric(OutcomeRubric):
    """This rubric gives 1.0 for a match, and 0.5 if either text holds the other as whole words."""

    def compare(self, expected: Any, answer: str) -> float:
        if _matches(expected, answer):
            return 1.0
        shorter, longer = sorted((tokens(str(expected)), tokens(answer)), key=len)
        return 0.5 if any(map(is_word, shorter)) and f" {' '.join(shorter)} " in f" {' '.join(longer)} " else 0.0


class CustomMetricRubric(OutcomeRubric):
    """This rubric scores with `metric_fn(expected, predicted)`, sync or async, which gets both as text."""

    _wraps_user_code = True

    def __init__(self, metric_fn: Callable[[str, str], Any]) -> None:
        if not callable(metric_fn):
            raise ConfigError(f"{self._rubric_label}: metric_fn must be a function, not {reprlib.repr(metric_fn)}.")
        self._metric_fn = metric_fn

    def compare(self, expected: Any, answer: str) -> Any:
        return self._metric_fn(str(expected), answer)

    def _has_async_forward(self) -> bool:
        return super()._has_async_forward() or is_async(self._metric_fn)


class NumericRubric(OutcomeRubric):
    """This rubric gives 1.0 if the answer holds just one number, and that is near the expected one.

    The two may differ by `tolerance`, or by `rel_tolerance` times the expected number. A number in an expression or a
    hedge, such as `3x` or `at least 5`, earns nothing. `MathRubric` compares expressions.
    """

    _rubric_settings: ClassVar = {"tolerance": NonNegative, "rel_tolerance": NonNegative}

    def __init__(self, tolerance: float = 0.0, *, rel_tolerance: float = 0.0) -> None:
        self.tolerance = tolerance
        self.rel_tolerance = rel_tolerance

    def compare(self, expected: Any, answer: str) -> float:
        if (target := read_number(expected)) is None:
            if is_expression(expected):  # Such as a speed-up of "3x", which has no value to be near.
                return ExactMatchRubric().compare(expected, answer)
            raise ConfigError(
                f"{self._rubric_label}: the expected answer {reprlib.repr(expected)} is not one number. "
                "Fix the task, or score it with ExactMatchRubric or MathRubric."
            )
        number = read_number(answer)
        # In decimal, as written: 1.1 is within 0.1 of 1.0, which binary floats deny.
        allowed = max(Fraction(repr(self.tolerance)), Fraction(repr(self.rel_tolerance)) * abs(target))
        return float(number is not None and abs(number - target) <= allowed)


def _f1(shared: int, expected: int, given: int) -> float:
    return 2 * shared / (expected + given) if expected + given else 1.0


class SetF1Rubric(OutcomeRubric):
    """This rubric gives the F1 score between two sets.

    Each is a JSON or Python list, or items between commas, semicolons or line breaks.
    """

    def compare(self, expected: Any, answer: str) -> float:
        if isinstance(expected, Mapping):
            raise ConfigError(
                f"{self._rubric_label}: the expected answer {reprlib.repr(expected)} is a dict. "
                "Give a list of its keys, values or pairs."
            )
        if isinstance(expected, str) and _matches(expected, answer):
            return 1.0
        wanted = self._items(expected, SEPARATORS)
        if isinstance(expected, str) and len(wanted) == 1 and type(lone := next(iter(wanted))) is tuple:
            return max(self._overlap(wanted, answer), self._overlap(set(lone), answer))  # One pair, or two items.
        return self._overlap(wanted, answer)

    def _overlap(self, wanted: set[object], answer: str) -> float:
        """The expected items settle what is ambiguous: a comma or an "and" that one of them holds does not split."""
        texts = [item for item in wanted if isinstance(item, str)]
        separators = "".join(mark for mark in SEPARATORS if not any(mark in text for text in texts))
        if read_collection(answer) is None:
            answer = _GROUPED_NUMBER.sub(
                lambda number: number[0].replace(",", "") if self._key(number[0]) in wanted else number[0], answer
            )
            if not any(map(_AND.search, texts)):
                head, line_break, last = answer.rstrip().rpartition("\n")
                answer = head + line_break + (last if line_break or "]" in last else _AND.sub("\n", last))
        given = self._items(answer, separators, has_tuples=any(type(item) is tuple for item in wanted))
        return _f1(len(wanted & given), len(wanted), len(given))

    def _items(self, value: Any, separators: str, *, has_tuples: bool = True) -> set[object]:
        """With `has_tuples`, the text "(1, 2)" is one item and not two."""
        if isinstance(value, str):
            value = unwrap_list(value)
            if re.search(r"[;\n]|, ", value) and not re.search(r"[(\[{]", value):  # As in "1,000; 2,000".
                value = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), value)
        members = read_collection(value)
        is_flat = members and not any(isinstance(member, list | tuple) for member in members)
        if is_flat and has_tuples and isinstance(value, str) and value.startswith("("):
            members = [members]
        return {self._key(item) for item in (split_items(str(value), separators) if members is None else members)}

    def _key(self, item: Any, depth: int = 0) -> object:
        if depth < _DEEPEST_ITEM and (members := read_collection(item)) is not None:
            return tuple(self._key(member, depth + 1) for member in members)
        folded = fold(item)
        text = folded.strip(DECORATION).removesuffix(".").strip(DECORATION) or folded
        if not PLAIN_NUMBER.fullmatch(text):
            return text
        text = text.replace(",", "")  # A number stays text, since a policy could choose numbers that have one hash.
        text = text.rstrip("0").removesuffix(".") if "." in text else text
        return "0" if text == "-0" else text


class TokenF1Rubric(OutcomeRubric):
    """This rubric gives the F1 score between two bags of words, ignoring case, punctuation and articles.

    Of a list of expected answers, the best counts.
    """

    def compare(self, expected: Any, answer: str) -> float:
        given = self._words(answer)
        choices = None if isinstance(expected, str) else read_collection(expected)
        bags = [self._words(str(choice)) for choice in ([expected] if choices is None else choices or [""])]
        return max(_f1((wanted & given).total(), wanted.total(), given.total()) for wanted in bags)

    def _words(self, text: str) -> Counter[str]:
        everything = tokens(_THOUSANDS_COMMA.sub("", _INNER_PUNCTUATION.sub("", fold(text))))
        words = list(filter(is_word, everything))
        # An answer such as "A" or "+" must not shrink to nothing, and so equal the empty answer.
        return Counter([word for word in words if word not in _ARTICLES] or words or everything)
