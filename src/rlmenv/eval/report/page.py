"""Put the report together."""

import json
import string
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rlmenv.eval import wording
from rlmenv.eval.report.charts import SERIES, Point, line_chart
from rlmenv.eval.report.episodes import choose, episode_table, text
from rlmenv.eval.results import ResultsFolder, read_results
from rlmenv.eval.summary import EvalSummary, Figures, Spread

_MEANINGS = {
    "rlm": "the runner as it was set up",
    "plain": "one call on a truncated context",
    "repl": "the REPL without sub-calls",
    "depth1": "sub-calls, no children",
}


def render_report(folder: Path, summary: EvalSummary) -> str:
    """The page for `folder`. This writes a view beside each trace that it links to."""
    settings = ResultsFolder(folder).settings()
    listed = choose(read_results(folder), len(summary.by_method), summary.episodes)
    cost_title, cost_chart = _cost_chart(summary)
    template = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        style=Path(__file__).with_name("report.css").read_text(encoding="utf-8"),
        title=text(f"{settings['model']} on {settings['tasks']}"),
        totals=text(wording.totals(summary)),
        warnings="".join(f"<li>{text(line)}</li>" for line in wording.warnings(summary)),
        legend="".join(_legend_entry(index, method) for index, method in enumerate(summary.by_method)),
        reward_chart=_reward_chart(summary),
        cost_title=cost_title,
        cost_chart=cost_chart,
        figures=_table("figures", wording.table(summary)),
        sizes=_table("sizes", _size_rows(summary)),
        listed="" if len(listed) == summary.episodes else _about_the_rest(len(listed), summary.episodes),
        episodes=episode_table(folder, listed),
        settings=_table(
            "settings", [["Setting", "Value"], *([name, _value(value)] for name, value in settings.items())]
        ),
    )


def _legend_entry(index: int, method: str) -> str:
    meaning = _MEANINGS.get(method, "sub-calls and child runs")
    sample = f'<svg viewBox="0 0 36 10" class="series s{index % SERIES}"><polyline points="0,5 36,5"/></svg>'
    return f'<li>{sample}<b>{text(method)}</b> <span class="note">{meaning}</span></li>'


def _series(summary: EvalSummary, point: Callable[[int, Figures], Point | None]) -> dict[str, list[Point]]:
    return {
        method: [found for size, figures in sizes.items() if (found := point(size, figures))]
        for method, sizes in summary.by_size.items()
    }


def _reward_chart(summary: EvalSummary) -> str:
    def point(size: int, figures: Figures) -> Point | None:
        if figures.mean_reward is None or figures.interval is None:
            return None
        note = f"{wording.reward(figures)} ({wording.interval(figures)}), {wording.counted(figures.tasks, 'task')}"
        return Point(size, figures.mean_reward, *figures.interval, note)

    return line_chart("Mean reward by context size", _series(summary, point), "{:.3g}".format, least_top=1.0)


def _cost_chart(summary: EvalSummary) -> tuple[str, str]:
    """Tokens stand in for dollars when the model is free or its price is unknown."""
    priced = summary.cost_usd is not None and summary.cost_usd.mean > 0
    title = "Mean cost of an episode" if priced else "Mean cost of an episode, in tokens"
    label: Callable[[float], str] = wording.dollars if priced else "{:,.0f}".format

    def point(size: int, figures: Figures) -> Point | None:
        spread: Spread | None = figures.cost_usd if priced else figures.tokens
        return None if spread is None else Point(size, spread.mean, spread.mean, spread.mean, label(spread.mean))

    return title, line_chart(f"{title}, by context size", _series(summary, point), label)


def _size_rows(summary: EvalSummary) -> list[list[str]]:
    shown = list(wording.rows(summary))[:9]
    rows = [
        (size, [wording.size(size), method, *map(wording.rows(figures).__getitem__, shown)])
        for method, sizes in summary.by_size.items()
        for size, figures in sizes.items()
    ]
    return [["Size", "Method", *shown], *(row for _, row in sorted(rows, key=lambda entry: entry[0]))]


def _about_the_rest(listed: int, total: int) -> str:
    return (
        f'<p class="note">These are each method\'s worst and best: {listed:,} of {total:,}. All are in '
        "<code>results.jsonl</code>, and <code>rlmenv view TRACE</code> opens any trace.</p>"
    )


def _table(name: str, rows: Sequence[Iterable[str]]) -> str:
    head = "".join(f"<th>{text(cell)}</th>" for cell in rows[0])
    body = "\n".join(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows[1:])
    return f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>'


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
