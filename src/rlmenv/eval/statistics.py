"""The few statistics that a summary needs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_Z = 1.959964


@dataclass(frozen=True, slots=True)
class Spread:
    """How a quantity is spread over episodes."""

    mean: float
    median: float
    p95: float


def spread_of(values: Iterable[float]) -> Spread | None:
    """`None` if there are no values, or if any is unknown (NaN)."""
    ordered = sorted(values)
    if not ordered or math.isnan(total := math.fsum(ordered)):
        return None
    return Spread(total / len(ordered), _quantile(ordered, 0.5), _quantile(ordered, 0.95))


def _quantile(ordered: Sequence[float], share: float) -> float:
    place = share * (len(ordered) - 1)
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)


def confidence_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean of independent rewards: Agresti and Coull's, applied to any bounded values.

    About two imagined values at each end of the range keep it honest where the usual one has no width, as when
    every one of ten tasks fails. The range is 0 to 1, widened to hold every value.
    """
    low, high = min(0.0, min(values)), max(1.0, max(values))
    imagined = _Z**2 / 2
    count = len(values) + 2 * imagined
    centre = (math.fsum(values) + imagined * (low + high)) / count
    squares = math.fsum((value - centre) ** 2 for value in values)
    squares += imagined * ((low - centre) ** 2 + (high - centre) ** 2)
    reach = _Z * math.sqrt(squares) / count
    return max(low, centre - reach), min(high, centre + reach)
