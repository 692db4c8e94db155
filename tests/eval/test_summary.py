import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.eval.summary import Spread, confidence_interval, spread_of


@pytest.mark.parametrize(("right", "count", "expected"), [(0, 10, (0, 0.3209)), (50, 100, (0.4038, 0.5962))])
def test_right_or_wrong_rewards_get_the_agresti_coull_interval(right, count, expected):
    assert confidence_interval([1] * right + [0] * (count - right)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("count", [5, 12, 50])
@pytest.mark.parametrize("truth", [0.02, 0.2, 0.5, 0.9])
def test_the_interval_covers_the_truth(count, truth):
    covered = 0.0
    for right in range(count + 1):
        low, high = confidence_interval([1] * right + [0] * (count - right))
        covered += (low <= truth <= high) * math.comb(count, right) * truth**right * (1 - truth) ** (count - right)
    assert covered > 0.9


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=40))
def test_the_interval_has_width_and_holds_the_mean(values):
    low, high = confidence_interval(values)
    assert low < high and low - 1e-9 <= statistics.fmean(values) <= high + 1e-9


@pytest.mark.parametrize(
    ("values", "expected"), [([7.0], (7, 7, 7)), ([10.0, 0.0], (5, 5, 9.5)), ([*range(20), 230], (20, 10, 19))]
)
def test_a_spread_has_the_mean_and_interpolated_quantiles(values, expected):
    assert spread_of(values) == Spread(*expected)


def test_one_unknown_value_makes_the_spread_unknown():
    assert spread_of([1.0, math.nan]) is None and spread_of([]) is None
