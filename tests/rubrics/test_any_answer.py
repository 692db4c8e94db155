"""Every built-in metric scores any answer, without raising or warning."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmenv import CustomMetricRubric, ExactMatchRubric, OutcomeRubric, SetF1Rubric
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS
from rlmenv.rubrics.answers import compose, tokens
from rlmenv.tasks import METRICS
from tests.support.hostile import NAMED_CASES, fails_on_warning, hostile_text

pytestmark = fails_on_warning

EXPECTED = [5, "spam", "a, b", ["a", "b"], [[1, 2]], {"a", "b"}, "[datetime.date(2023, 1, 5)]", "more common", "B"]


def takes(rubric, expected):
    try:
        rubric.compare(expected, "0")
    except ValueError:
        return False
    return True


# `math` starts a sandbox for each answer, so its own tests give it fewer.
TASKS = [(kind(), each) for name, kind in METRICS.items() if name != "math" for each in EXPECTED if takes(kind(), each)]


def test_every_metric_has_a_task():
    assert {type(rubric) for rubric, _ in TASKS} == {kind for name, kind in METRICS.items() if name != "math"}


@pytest.mark.parametrize("answer", NAMED_CASES, ids=range(len(NAMED_CASES)))
def test_a_known_hostile_answer_is_scored(answer):
    assert all(0 <= rubric.compare(expected, answer) <= 1 for rubric, expected in TASKS)


@settings(max_examples=25)
@given(hostile_text)
def test_any_answer_is_scored(answer):
    assert all(0 <= rubric.compare(expected, answer) <= 1 for rubric, expected in TASKS)


def test_an_answer_far_longer_than_the_expected_one_earns_nothing():
    answer = "5 spam a, b " + "\u0301\u0316" * (MAX_ANSWER_CHARACTERS // 2 - 6)
    assert {rubric.compare(expected, answer) for rubric, expected in TASKS} == {0}


def test_padding_and_a_long_expected_answer_are_not_too_long():
    assert ExactMatchRubric().compare("a", " " * 300_000 + "A" + "\n" * 300_000) == 1
    assert ExactMatchRubric(normalize=False).compare("a", " " * 300_000 + "a") == 0
    assert ExactMatchRubric().compare("ab" * 300_000, "AB" * 300_000) == 1
    items = [f"{number:0100}" for number in range(3000)]
    assert SetF1Rubric().compare(items, repr(items[::-1])) == 1


def test_a_users_metric_gets_the_whole_answer():
    class Length(OutcomeRubric):
        def compare(self, expected, answer):
            return len(answer)

    for rubric in (Length(), CustomMetricRubric(lambda expected, answer: len(answer))):
        assert rubric.compare("a", "b" * 300_000) == 300_000


@given(st.lists(st.sampled_from(["e\u0316\u0301", "\u1100\u1161\u11a8", "\u0b95\u0bc6\u0bbe", "a =\u0338", "é ", "x"])))
def test_composing_in_pieces_gives_the_normal_form(letters):
    text = "".join(letters) * 9
    assert compose(text) == unicodedata.normalize("NFC", text)


def test_marks_stay_with_their_word():
    assert tokens("किताब, q\u0301\u0316r") == ["किताब", ",", "q\u0316\u0301r"]
