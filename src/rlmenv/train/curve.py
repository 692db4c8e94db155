"""The training curve, as a small SVG."""

from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT = 380, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 16, 32, 40

Points = Sequence[tuple[int, float]]


def draw_curve(panels: Mapping[str, Points]) -> str:
    """One panel of values by step for each title, side by side."""
    shown = {title: points for title, points in panels.items() if points}
    width = _WIDTH * max(1, len(shown))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {_HEIGHT}" width="{width}" role="img" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        f"<title>{'; '.join(shown)}</title>",
        f'<rect width="{width}" height="{_HEIGHT}" fill="#fff"/>',
    ]
    for number, (title, points) in enumerate(shown.items()):
        parts += [f'<g transform="translate({number * _WIDTH})">', *_panel(title, points), "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _panel(title: str, points: Points) -> list[str]:
    last, values = points[-1][0], [value for _, value in points]
    low, high = min(0.0, *values), max(1.0, *values)

    def x(step: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * step / last, 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * (value - low) / (high - low), 1)

    parts = [f'<text x="{_LEFT}" y="18" font-weight="bold">{title}</text>']
    for value in (low, (low + high) / 2, high):
        parts.append(f'<path d="M{x(0)} {y(value)}H{x(last)}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:g}" text-anchor="end">{value:.1f}</text>')
    for step in sorted({0, last // 2, last}):
        parts.append(f'<text x="{x(step)}" y="{y(low) + 16:g}" text-anchor="middle">{step}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{_HEIGHT - 8}" text-anchor="middle">step</text>')
    line = " ".join(f"{x(step)},{y(value)}" for step, value in points)
    return [*parts, f'<polyline points="{line}" fill="none" stroke="#1f6fb2" stroke-width="2"/>']
