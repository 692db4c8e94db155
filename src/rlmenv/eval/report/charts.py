"""A figure against context size, as SVG with a line for each method."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from rlmenv.eval import wording

SERIES = 6  # The style sheet has a colour and a dash for each.

_WIDTH, _HEIGHT = 560, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 12, 12, 44
_INSET = 44
_DODGE = 7  # Methods stand side by side, so that equal values do not hide each other.
_LABEL_WIDTH = 52


@dataclass(frozen=True, slots=True)
class Point:
    size: int
    value: float
    low: float
    high: float
    note: str


def line_chart(
    title: str, series: Mapping[str, Sequence[Point]], label: Callable[[float], str], *, least_top: float = 0.0
) -> str:
    """Sizes are on a log scale. A bar runs from each point's `low` to its `high`."""
    points = [point for line in series.values() for point in line]
    if not points:
        return '<p class="note">No episode has this figure.</p>'
    sizes = sorted({point.size for point in points})
    ticks = _ticks(min(0.0, *(point.low for point in points)), max(least_top, *(point.high for point in points)))

    def x(size: int) -> float:
        first, last, this = (math.log(max(1, value)) for value in (sizes[0], sizes[-1], size))
        share = (this - first) / (last - first) if last > first else 0.5
        return _LEFT + _INSET + share * (_WIDTH - _LEFT - _RIGHT - 2 * _INSET)

    def y(value: float) -> float:
        return _TOP + (ticks[-1] - value) / (ticks[-1] - ticks[0]) * (_HEIGHT - _TOP - _BOTTOM)

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">']
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, label(tick), "end"))
    labelled = -math.inf
    for size in sizes:
        if x(size) - labelled >= _LABEL_WIDTH:
            labelled = x(size)
            parts.append(_text(labelled, _HEIGHT - _BOTTOM + 18, wording.size(size), "middle"))
    parts.append(_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 6, "Context size", "middle"))
    for index, (name, line) in enumerate(series.items()):
        places = [(x(point.size) + (index - (len(series) - 1) / 2) * _DODGE, point) for point in line]
        path = " ".join(f"{at:.1f},{y(point.value):.1f}" for at, point in places)
        parts.append(f'<g class="series s{index % SERIES}"><polyline points="{path}"/>')
        for at, point in places:
            parts.append(f'<path class="bar" d="M{at:.1f} {y(point.low):.1f}V{y(point.high):.1f}"/>')
            tip = escape(f"{name} at {wording.size(point.size)}: {point.note}")
            parts.append(f'<circle cx="{at:.1f}" cy="{y(point.value):.1f}" r="4"><title>{tip}</title></circle>')
        parts.append("</g>")
    return "".join(parts) + "</svg>"


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers, about five steps apart, that span the range."""
    high = high if high > low else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= high - low)
    return [step * count for count in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
