import math

import pytest

from rlmenv import ExponentialDiscountingTrajectoryRubric, Observation
from tests.rubrics.parts import Length


@pytest.mark.parametrize(("gamma", "credit"), [(0.5, [0.75, 1.5, 3.0]), (1, [3.0] * 3), (0, [0.0, 0.0, 3.0])])
def test_credit_is_discounted(gamma, credit):
    rubric = Length(gamma=gamma, intermediate_reward=0.25)
    assert rubric.compute_step_rewards() == []
    assert [rubric(step, Observation(done=step == 2)) for step in range(3)] == [0.25, 0.25, 3.0]
    rubric.trajectory.clear()
    assert rubric.compute_step_rewards() == credit
    rubric.reset()
    assert rubric.compute_step_rewards() == []


@pytest.mark.parametrize("gamma", [-0.1, 1.5, math.nan, "0.9", None])
def test_a_bad_gamma_raises(gamma):
    with pytest.raises(ValueError, match=r"Length: gamma must be in \[0, 1\]"):
        Length(gamma=gamma)


async def test_an_async_scorer_is_asked_once():
    verdicts = [0.5, 1.0]

    class Judged(ExponentialDiscountingTrajectoryRubric):
        async def score_trajectory(self, trajectory):
            return verdicts.pop()

    rubric = Judged(gamma=0.5)
    assert [await rubric(None, Observation(done=done)) for done in (False, True)] == [0.0, 1.0]
    assert rubric.compute_step_rewards() == [0.5, 1.0]


def test_nan_never_becomes_credit():
    rubric = Length()
    rubric(None, Observation())
    rubric.score_trajectory = lambda trajectory: math.nan
    with pytest.raises(ValueError, match="NaN"):
        rubric.compute_step_rewards()
