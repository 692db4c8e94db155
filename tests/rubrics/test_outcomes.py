import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import (
    CodeBlockResult,
    CodeExecutionRubric,
    CustomMetricRubric,
    ExactMatchRubric,
    FuzzyMatchRubric,
    NumericRubric,
    OolongRubric,
    REPLObservation,
    REPLRubric,
    SetF1Rubric,
    TokenF1Rubric,
)
from tests.rubrics.parts import ending

TEXT_OUTCOMES = [ExactMatchRubric, FuzzyMatchRubric, SetF1Rubric, TokenF1Rubric, OolongRubric]

CASES = {
    ExactMatchRubric: [
        ("Paris", " paris\n", 1),
        (0, "0", 1),
        ("", "", 1),
        ("", "x", 0),
        ("218", "218.0", 0),
        (["a", "é"], '["a", "é"]', 1),
        (["a"], "['a']", 1),
        (["a", "b"], '["a","b"]', 1),
        ("Caf\u00e9", "CAFE\u0301", 1),
        ("cafe\u0301", "caf\u00e9", 1),
        ("caf\u00e9", "cafe", 0),
        ("x²", "x2", 0),
        ({"a", "b"}, "{'a', 'b'}", 1),
        ({"a", "b"}, "{'b', 'a'}", 1),
        ({"a", "b"}, "{'a'}", 0),
        ({(1, 2): 3}, "{(1, 2): 3}", 1),
    ],
    FuzzyMatchRubric: [
        ("42", " 42 ", 1),
        ("caf\u00e9", "cafe\u0301", 1),
        ("42", "It is 42.", 0.5),
        ("New York City", "york", 0.5),
        ("東京", "答えは東京です", 0.5),
        ("42", "", 0),
        ("", "42", 0),
        ("42", "4", 0),
        ("42", "142", 0),
        ("42", "42.5", 0),
        ("42", "-42", 0),
        ("5", ".5", 0),
        ("1,000", "000", 0),
        ("cat", "concatenate", 0),
        ("a.", ".", 0),
        ("किताब", "क", 0),
    ],
    NumericRubric: [
        (218, "218.0", 1),
        ("218", "The answer is 218.", 1),
        (218, "218 (so, 218)", 1),
        (1234567.5, "$1,234,567.50", 1),
        (-5, "−5", 1),
        (-5, "-$5", 1),
        (0.5, "1/2", 1),
        (0.1, ".10", 1),
        (1e-7, "0.0000001", 1),
        (3_000_000, "3 million", 1),
        (7, "Q3 had 7", 1),
        (0, "0", 1),
        *[(-5, answer, 1) for answer in ["\u20135", "\uff0d5", "minus 5", "Negative 5", r"-\$5", "-**5**"]],
        *[(5, answer, 1) for answer in ["答案是5", "...5", "<b>5</b>", "count -> 5", "> 5", "5 km", "np.int64(5)"]],
        *[(1000, answer, 1) for answer in ["1\u202f000", "1{,}000"]],
        (0.5, r"\frac{1}{2}", 1),
        (300_000, "3 hundred thousand", 1),
        *[(5, answer, 0) for answer in ["5bn", "5 millions", "5 dozen", "5万", "5⁴", "5 ½", "5π", "√5", "sqrt(5)"]],
        *[(5, answer, 0) for answer in [">5", "±5", "not 5", "more than 5", "5+5", "5 * 5", "5**5", "5-5"]],
        (123, "0,123", 0),
        (0, "", 0),
        (5, "-5", 0),
        (3, "3 million", 0),
        (5, "5k", 0),
        (218, "217, 218, 219", 0),
        (218, "218-219", 0),
        (1, "1,5", 0),
        (1.2, "1.2.3", 0),
        (10, "10²", 0),
        (1, "1/0", 0),
        (1, "1e999999999", 0),
        (1, "nan", 0),
        (2**63, str(2**63 + 1), 0),
    ],
    SetF1Rubric: [
        (["a", "b"], "B, a, a.", 1),
        ("a; b", '["a", "b"]', 1),
        (["a", "b"], "- a\n- b", 1),
        (["a", "b"], "[a, b]", 1),
        ([1, 2], "1.0,2", 1),
        ([[1, 2], [3, 4]], "(3, 4), (1,2)", 1),
        ([[1, 2]], "(1, 2)", 1),
        (["Paris, France", "Rome"], "Rome\nParis, France", 1),
        ([], "[]", 1),
        *[(["a", "b"], answer, 1) for answer in ["a and b", "a, and b", "“a”, “b”", "a\uff0cb", "['a' 'b']"]],
        *[(["a", "b"], form.format('["a", "b"]'), 1) for form in ["dict_keys({})", "```json\n{}\n```", "Answer: {}."]],
        *[([1, 2], answer, 1) for answer in ["[1 2]", "[np.int64(1), np.int64(2)]", "frozenset({1, 2})"]],
        (["Trinidad and Tobago", "Peru"], "Peru, Trinidad and Tobago", 1),
        ([1000], "1,000", 1),
        ([100, 200], "100,200", 1),
        ([[100, 200], [3, 4]], "(100,200), (3,4)", 1),
        ("1,000; 2,000", "1,000; 3,000", 0.5),
        ("(1, 2, 3)", "[1, 2, 3]", 1),
        ({"a": 1, "b": 2}.keys(), "a, b", 1),
        (["a", "b"], "x (, b", 0.5),
        (["ab"], "['a' 'b']", 0),
        (["a", "b"], "a, c", 0.5),
        (["a"], "a, b, c", 0.5),
        ([[1, 2], [3, 4]], "(1, 4), (3, 2)", 0),
        (["007"], "7", 0),
        (["a"], "", 0),
        ([], "a", 0),
    ],
    TokenF1Rubric: [
        ("The U.S. Navy", "us navy!", 1),
        (["Denver", "Denver Broncos"], "the Broncos", 2 / 3),
        ("1,000 men", "1000 men", 1),
        ("red fox", "red red", 0.5),
        ("A", "a", 1),
        ("\u00e9-a", "e\u0301-a", 1),
        ("A", "", 0),
        ("A", "the", 0),
        ("1.5", "15", 0),
        ("-5", "5", 0),
    ],
    OolongRubric: [
        (10, "12", 0.5625),
        ("10", "Answer: 9", 0.75),
        ("[10]", "**Answer:** [10.0]", 1),
        ("['spam']", "I read 5 lines. Label: Spam", 1),
        (["spam", "ham"], "ham", 1),
        ("[datetime.date(2023, 1, 5)]", "Date: 2023-01-05", 1),
        ("[datetime.date(2023, 1, 5)]", "Date: 2023-01-06", 0),
        (10, "Answer: 10\nI read 20 lines.", 1),
        ("spam", "**Label:**\nspam\n\nIt sells pills.", 1),
        (10, "10.5", 0),
        (10, "9, 10, 11", 0),
        (10, "9" * 400, 0),
        (0, "", 0),
        ("spam", "spam or ham", 0),
        ("room 10", "11", 0),
    ],
}


def score(rubric, expected, answer):
    rubric.set_expected(expected)
    return rubric(None, ending(answer))


@pytest.mark.parametrize(
    ("kind", "expected", "answer", "value"), [(kind, *case) for kind, cases in CASES.items() for case in cases]
)
def test_case(kind, expected, answer, value):
    assert score(kind(), expected, answer) == pytest.approx(value)


def test_options():
    assert score(ExactMatchRubric(normalize=False), "Paris", "paris") == 0
    assert [score(NumericRubric(0.1), 1.0, answer) for answer in ("1.1", "0.9", "1.11")] == [1, 1, 0]
    assert [score(NumericRubric(rel_tolerance=0.01), -200, answer) for answer in ("-202", "-203")] == [1, 0]


def test_a_task_that_is_not_numeric_is_an_error():
    with pytest.raises(ValueError, match="'Paris' is not one number"):
        score(NumericRubric(), "Paris", "Paris")


def test_a_dict_is_no_set():
    with pytest.raises(ValueError, match="is a dict"):
        score(SetF1Rubric(), {"a": 1}, "a")


def test_an_observation_saved_as_a_dict_scores_alike():
    rubric = REPLRubric()
    rubric.set_expected("a")
    steps = [REPLObservation(result=CodeBlockResult(success=False)), ending("a"), ending(None)]
    assert [rubric(None, step.model_dump()) for step in steps] == [-0.05, 1.0, -0.1]


def test_a_part_that_the_expected_answer_cannot_reach_warns():
    outside = ExactMatchRubric()
    rubric = REPLRubric(outcome=lambda action, observation: 2 * outside(action, observation))
    with pytest.warns(UserWarning, match="ExactMatchRubric is called by REPLRubric but is no part of its tree"):
        score(rubric, "a", "a")


awkward_text = st.text() | st.text("0123456789.,-/e[](){}'\" \n*:a")


@given(awkward_text, awkward_text)
def test_any_text_scores_in_range_and_matches_itself(expected, answer):
    for kind in TEXT_OUTCOMES:
        assert 0 <= score(kind(), expected, answer) <= 1
        assert score(kind(), expected, expected) == 1
    assert score(NumericRubric(), 1, answer) in (0, 1)


@given(st.integers() | st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_matches_itself(number):
    assert score(NumericRubric(), number, f"It is {number}.") == 1


@pytest.mark.parametrize("kind", [*TEXT_OUTCOMES, NumericRubric])
async def test_no_expected_answer_is_skipped_and_no_answer_is_zero(kind):
    rubric = kind()
    assert score(rubric, 1, None) == 0
    assert rubric(None, REPLObservation(metadata={"final_answer": "1"})) == 0
    rubric.reset()
    result = await rubric.evaluate(None, ending("1"))
    assert (result.value, result.status, result.reason) == (None, "skipped", "no expected answer")
    assert (rubric(None, ending("1")), rubric.last_score) == (0.0, None)


async def test_a_metric_gets_text_and_may_be_async():
    async def metric(expected, predicted):
        return (expected, predicted) == ("7", "")

    assert await score(CustomMetricRubric(metric), 7, "") == 1.0


async def test_the_repl_rubric_pays_one_thing_a_step():
    rubric = REPLRubric(process=CodeExecutionRubric(success_reward=0.01))
    broken = CodeBlockResult(success=False)
    rubric.set_expected("")
    assert rubric(None, REPLObservation()) == 0.01
    assert rubric(None, REPLObservation(result=broken)) == -0.05
    assert rubric(None, REPLObservation(done=True, result=broken, metadata={"final_answer": ""})) == 1.0
    assert (rubric(None, ending("x")), rubric(None, ending(None))) == (0.0, -0.1)
    rubric.set_expected(None)
    assert (await rubric.evaluate(None, ending("x"))).value is None
    assert (await rubric.evaluate(None, ending(None))).value == -0.1
