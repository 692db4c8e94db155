"""An evaluation's report: one HTML page, which has no script and loads nothing."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from rlmenv.errors import InputError
from rlmenv.eval import formatting
from rlmenv.eval.episode_lists import EpisodeList, Outcome, list_episodes
from rlmenv.eval.results import REPORT, EpisodeResult, ResultsFolder
from rlmenv.eval.summary import EvalSummary, Figures, known_size
from rlmenv.plots import Chart, Point, draw_svg
from rlmenv.text import counted, dollars, one_line, printable
from rlmenv.viewer import write_view

_MOST_VIEWS = 120  # A trace's view is a page of its own, which takes time and space.

_PACKAGE = Path(__file__).parents[1]
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([_PACKAGE / "eval/static", _PACKAGE / "viewer/static/shared"]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "one_line": one_line,
    "size": formatting.size,
    "known_size": known_size,
    "seconds": formatting.seconds,
    "reward": formatting.reward,
    "commas": "{:,}".format,
}


def render_report(folder: Path, summary: EvalSummary) -> str:
    """Return the report on `folder` as HTML. This also writes a view beside each trace that the report links to."""
    stored = ResultsFolder(folder)
    settings = stored.settings()
    lists = list_episodes(stored.latest(), len(summary.by_method))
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
        lists=lists,
        views={result.key: _write_trace_view(folder, result) for result in _episodes_to_link(lists)},
        row_id=_row_id,
        has_own_rubric=settings.get("rubric") is not None,
        has_samples=settings["samples"] > 1,
        settings={
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in settings.items()
        },
    )
    return printable(page)


def _episodes_to_link(lists: Iterable[EpisodeList]) -> list[EpisodeResult]:
    """Those that went wrong come before the right ones, and the lists and the methods take turns."""
    ranked = [
        (found.outcome is Outcome.RIGHT, rank, result)
        for found in lists
        for results in found.shown.values()
        for rank, result in enumerate(results)
    ]
    return [result for *_, result in sorted(ranked, key=lambda entry: entry[:2])[:_MOST_VIEWS]]


def _row_id(result: EpisodeResult) -> str:
    return f"episode-{result.position}-{result.method}-{result.sample}"


def _write_trace_view(folder: Path, result: EpisodeResult) -> str | None:
    """The view's path relative to `folder`, or `None` if the trace is gone or damaged."""
    if result.trace is not None and result.trace.startswith("traces/") and ".." not in result.trace:
        way_back = f"{'../' * result.trace.count('/')}{REPORT}#{quote(_row_id(result))}"
        with contextlib.suppress(InputError):
            return write_view(folder / result.trace, report=way_back).relative_to(folder).as_posix()
    return None


def _reward_chart(summary: EvalSummary) -> Chart:
    def point(x: float, place: str, figures: Figures) -> Point | None:
        if figures.mean_reward is None:
            return None
        reward = f"{formatting.reward(figures)} ({formatting.interval(figures)})"
        note = f"{place}: {reward}, {counted(figures.tasks, 'task')}"
        if left_out := figures.episodes - figures.scored:
            note += f", leaving out {counted(left_out, 'episode')} with no score"
        return Point(x, figures.mean_reward, figures.interval, note)

    return _chart_by_size("Mean reward", summary, point, "{:.3g}".format, y_includes=(0, 1))


def _cost_chart(summary: EvalSummary) -> Chart:
    """Tokens stand in for dollars when the model is free or its price is unknown."""
    is_priced = summary.cost_usd is not None and summary.cost_usd.mean > 0
    title = "Mean cost of an episode" if is_priced else "Mean tokens in an episode"
    y_format: Callable[[float], str] = dollars if is_priced else "{:,.0f}".format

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
    """A line for each method, across the groups of sizes. It has a gap where a method has no figure."""
    series: dict[str, list[Point]] = {method: [] for method in summary.by_method}
    ticks: dict[float, str] = {}
    for x, group in enumerate(summary.size_groups):
        label = formatting.size_range(group.size_range)
        ticks[x] = f"{label}\n{counted(group.tasks, 'task')}"
        for method, points in series.items():
            figures = group.by_method.get(method)
            points.append((figures and point(x, f"{method} at {label}", figures)) or Point(x, math.nan))
    return Chart(
        title=title, series=series, x_label="Context size", x_ticks=ticks, y_format=y_format, y_includes=y_includes
    )


def _svg(chart: Chart) -> Markup | None:
    has_points = any(math.isfinite(point.y) for points in chart.series.values() for point in points)
    return Markup(draw_svg(chart, embedded=True)) if has_points else None
