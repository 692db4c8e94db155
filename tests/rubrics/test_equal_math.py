import asyncio
import sys

import pytest

from rlmenv import ConfigError, LocalREPLEnv, REPLRubric
from rlmenv.rubrics.equal_math import MathRubric
from tests.rubrics.parts import ending
from tests.support.hostile import NAMED_CASES, fails_on_warning

EQUAL = [
    (r"\frac{\sqrt2}{2}", r"So it is $\frac{1}{\sqrt{2}}$."),
    (r"2\pi", "2*pi"),
    ("x^2+2x+1", "(x+1)**2"),
    (r"\frac{\pi}{2}", r"The answer is \pi/2."),
    ("1/3", "It is 0.333333"),
    (1e-07, "0.0000001"),
    (1250.5, "$1,250.50"),
    (5, r"From $x=4$ we get \boxed{5\text{ cm}}"),
    (r"\int_0^1 x dx", "1/2"),
]
UNEQUAL = [(2, r"2\pi"), (3, "3x"), ("2t", "2"), (5, "at least 5"), (5, r"\boxed{4} \boxed{5}"), (1e-9, "0.0"), (5, "")]


def test_equal_mathematics_is_paid():
    assert [pair for pair in EQUAL if MathRubric().compare(*pair) != 1] == []


def test_anything_else_is_not():
    assert [pair for pair in UNEQUAL if MathRubric().compare(*pair) != 0] == []


def test_it_scores_an_episode():
    with LocalREPLEnv(rubric=REPLRubric(outcome=MathRubric())) as env:
        env.reset(context="x", expected_answer=r"\frac{1}{2}")
        assert env.execute("FINAL(2 / 4)").reward == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ConfigError, match=r"\[math\]"):
        MathRubric()


@pytest.mark.slow
@fails_on_warning
def test_a_hostile_answer_is_scored():
    assert {MathRubric().compare(5, answer) for answer in NAMED_CASES} == {0}


@pytest.mark.slow
async def test_an_endless_answer_is_wrong_and_holds_up_no_other():
    async def score(answer):
        rubric = MathRubric()
        rubric.set_expected(5)
        return (await rubric.evaluate(None, ending(answer))).value

    assert [await done for done in asyncio.as_completed([score("9^{9^{9^9}}"), score("2+3")])] == [1, 0]
