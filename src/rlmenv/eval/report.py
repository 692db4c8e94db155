"""An evaluation's report: one HTML page, which has no script and loads nothing."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import jinja2
from markupsafe import Markup

from rlmenv.errors import InputError
from rlmenv.eval import formatting
from rlmenv.eval.results import EpisodeResult, ResultsFolder, Status
from rlmenv.eval.summary import EvalSummary, Figures
from rlmenv.plots import Chart, Point, draw_svg
from rlmenv.text import one_line, printable
from rlmenv.viewer import write_view

_MOST_LISTED = 120  # Each listed episode gets a page of its own, which takes time and space.
_WORST_FIRST = {Status.ERROR: 0, Status.UNSCORED: 1, Status.SCORED: 2}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rlmenv.eval", "static"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"one_line": one_line, "size": formatting.size}


def render_report(folder: Path, summary: EvalSummary) -> str:
    """Return the report on `folder` as HTML. This also writes a view beside each trace that the report links to."""
    stored = ResultsFolder(folder)
    listed = _episodes_to_list(stored.latest(), summary)
    cost_chart = _cost_chart(summary)
    page = _TEMPLATES.get_template("report.html").render(
        summary=summary,
        totals=formatting.totals(summary),
        warnings=formatting.warnings(summary),
        reward_svg=_svg(_reward_chart(summary)),
        cost_title=cost_chart.title,
        cost_svg=_svg(cost_chart),
        by_method=formatting.table_by_method(summary),
        by_size=formatting.table_by_size(summary),
        episodes=[(result, _write_trace_view(folder, result)) for result in listed],
        settings={
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in stored.settings().items()
        },
    )
    return printable(page)


def _episodes_to_list(results: Iterable[EpisodeResult], summary: EvalSummary) -> list[EpisodeResult]:
    """All of them if they are few, and otherwise each method's worst and best."""
    if summary.episodes <= _MOST_LISTED:
        return sorted(results, key=lambda result: result.key)
    half = max(1, _MOST_LISTED // len(summary.by_method) // 2)
    kept: dict[str, list[EpisodeResult]] = defaultdict(list)

    def drop_the_middle(group: list[EpisodeResult]) -> None:
        group.sort(key=lambda result: (_WORST_FIRST[result.status], result.reward or 0.0, result.key))
        del group[half:-half]

    for result in results:
        kept[result.method].append(result)
        if len(kept[result.method]) > 4 * half:  # Memory stays small however many results there are.
            drop_the_middle(kept[result.method])
    for group in kept.values():
        drop_the_middle(group)
    return sorted((result for group in kept.values() for result in group), key=lambda result: result.key)


def _write_trace_view(folder: Path, result: EpisodeResult) -> str | None:
    """The view's path relative to `folder`, or `None` if the trace is gone or damaged."""
    if result.trace is not None and result.trace.startswith("traces/") and ".." not in result.trace:
        with contextlib.suppress(InputError):
            return write_view(folder / result.trace).relative_to(folder).as_posix()
    return None


def _reward_chart(summary: EvalSummary) -> Chart:
    def point(x: float, place: str, figures: Figures) -> Point | None:
        if figures.mean_reward is None:
            return None
        reward = f"{formatting.reward(figures)} ({formatting.interval(figures)})"
        note = f"{place}: {reward}, {formatting.counted(figures.tasks, 'task')}"
        return Point(x, figures.mean_reward, figures.interval, note)

    return _chart_by_size("Mean reward", summary, point, "{:.3g}".format, y_includes=(0, 1))


def _cost_chart(summary: EvalSummary) -> Chart:
    """Tokens stand in for dollars when the model is free or its price is unknown."""
    is_priced = summary.cost_usd is not None and summary.cost_usd.mean > 0
    title = "Mean cost of an episode" if is_priced else "Mean cost of an episode, in tokens"
    y_format: Callable[[float], str] = formatting.dollars if is_priced else "{:,.0f}".format

    def point(x: float, place: str, figures: Figures) -> Point | None:
        spread = figures.cost_usd if is_priced else figures.tokens
        return None if spread is None else Point(x, spread.mean, note=f"{place}: {y_format(spread.mean)}")

    return _chart_by_size(title, summary, point, y_format, y_includes=(0,) if is_priced else (0, 1))


def _chart_by_size(
    title: str,
    summary: EvalSummary,
    point: Callable[[float, str, Figures], Point | None],
    y_format: Callable[[float], str],
    y_includes: tuple[float, ...],
) -> Chart:
    """A line for each method, against the context's size on a log scale."""
    series: dict[str, list[Point]] = {method: [] for method in summary.by_size}
    ticks = {}
    for method, sizes in summary.by_size.items():
        for size, figures in sizes.items():
            x, label = math.log10(max(1, size)), formatting.size(size)
            if found := point(x, f"{method} at {label}", figures):
                series[method].append(found)
                ticks[x] = label
    return Chart(
        title=title, series=series, x_label="Context size", x_ticks=ticks, y_format=y_format, y_includes=y_includes
    )


def _svg(chart: Chart) -> Markup | None:
    return Markup(draw_svg(chart, embedded=True)) if any(chart.series.values()) else None
