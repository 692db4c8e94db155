import random

import pytest

from rlmenv import ConfigError, ExactMatchRubric, Gate, LocalREPLEnv, REPLObservation, REPLRubric, Usage, WeightedSum
from rlmenv.rubrics.cost import CostPenalty
from tests.rubrics.parts import AsyncFixed, Fixed, call


def spent(usage, answer="a", done=True):
    return REPLObservation(done=done, metadata={"final_answer": answer, "usage": usage.to_dict()})


@pytest.mark.parametrize("child", [Fixed, AsyncFixed])
@pytest.mark.parametrize(
    ("limits", "usage", "score"),
    [
        ({"tokens": 1000}, Usage(), 1.0),
        ({"tokens": 1000}, Usage(1, 400, 100, None), 0.95),
        ({"tokens": 1000}, Usage(1, 10**12, 0), 0.9),
        ({"calls": 4, "max_penalty": 0.4}, Usage(1), 0.9),
        ({"cost_usd": 2, "tokens": 1000}, Usage(1, 100, 0, 1.0), 0.95),
    ],
)
async def test_the_limit_that_is_most_used_sets_the_penalty(child, limits, usage, score):
    assert await call(CostPenalty(child(), **limits), spent(usage)) == pytest.approx(score)


def test_an_unknown_price_is_not_free():
    with pytest.warns(UserWarning, match="no known price"):
        assert CostPenalty(Fixed(), cost_usd=1)(None, spent(Usage(1, 1, 1, None))) == 0.9


def test_an_observation_with_no_usage_is_not_charged():
    with pytest.warns(UserWarning, match="charges nothing"):
        assert CostPenalty(Fixed(), calls=1)(None, {"done": True}) == 1


def test_no_spend_changes_the_order_of_right_wrong_and_no_answer():
    rubric, draw = REPLRubric(outcome=CostPenalty(ExactMatchRubric(), tokens=1000, calls=5)), random.Random(0)
    rubric.set_expected("a")
    usages = [Usage(draw.randrange(9), draw.randrange(2000), draw.randrange(200)) for _ in range(100)]
    right, wrong, nothing = ({rubric(None, spent(usage, answer)) for usage in usages} for answer in ("a", "b", None))
    assert (min(right), wrong, nothing) == (0.9, {0.0}, {-0.1})


def test_an_episode_is_charged_once():
    rubric = CostPenalty(WeightedSum([Gate(ExactMatchRubric()), Fixed()], [0.5, 0.5]), calls=4)
    with LocalREPLEnv(rubric=rubric, llm_query_fn=str.upper) as env:
        env.reset(context="x", expected_answer="X")
        rewards = [env.execute(cell).reward for cell in ("llm_query('a')", "FINAL(llm_query(context))")]
    assert rewards == [0.5, 0.95]


async def test_a_skipped_child_stays_skipped():
    assert (await CostPenalty(ExactMatchRubric(), calls=1).evaluate(None, spent(Usage(1)))).value is None


def test_its_limits_are_saved():
    rubric = CostPenalty(Fixed(), calls=1)
    rubric.load_state_dict(CostPenalty(Fixed(), tokens=10).state_dict())
    assert (rubric.tokens, rubric.calls) == (10, None)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({}, "tokens=, calls= or cost_usd="),
        ({"tokens": 0}, "tokens must be a finite number above 0"),
        ({"calls": "many"}, "calls must be a finite number above 0"),
        ({"calls": 1, "max_penalty": 2}, r"max_penalty must be in \[0, 1\]"),
    ],
)
def test_a_bad_limit_is_refused(limits, message):
    with pytest.raises(ConfigError, match=message):
        CostPenalty(Fixed(), **limits)
