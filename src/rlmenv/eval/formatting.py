"""An evaluation's figures as text and tables, which the terminal and the report share."""

from collections.abc import Callable
from decimal import Decimal

from rlmenv.eval.summary import EvalSummary, Figures, Spread
from rlmenv.text import counted, dollars
from rlmenv.types import Usage


def seconds(duration_s: float) -> str:
    """Format a time in seconds, with two significant digits if it is under a second, so that it never reads as 0."""
    return f"{duration_s:,.1f}" if duration_s >= 1 else f"{Decimal(f'{duration_s:.2g}'):f}"


def size(characters: int) -> str:
    """Format a context's size, as in "1.5 MB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if characters >= scale * 0.9995:
            return f"{characters / scale:.3g} {unit}"
    return f"{characters} B"


def size_range(sizes: tuple[int, int]) -> str:
    """Format the smallest and the largest of some sizes, as in "9.7 to 10.3 KB", or "10 KB" if they are alike."""
    smallest, largest = map(size, sizes)
    unit = largest[largest.index(" ") :]
    return smallest if smallest == largest else f"{smallest.removesuffix(unit)} to {largest}"


def reward(figures: Figures) -> str:
    """Format the mean reward."""
    return _mean(figures.mean_reward)


def interval(figures: Figures) -> str:
    """Format the mean reward's 95% interval."""
    return "none" if figures.interval is None else "{:.2f} to {:.2f}".format(*figures.interval)


def table_by_method(summary: EvalSummary) -> list[list[str]]:
    """Return a row of headings, and then a row for each figure with a column for each method."""
    columns = [_main_figures(figures) | _breakdown(figures) for figures in summary.by_method.values()]
    details = {heading for figures in summary.by_method.values() for heading in _breakdown(figures)}
    rows = [
        [name, *(column.get(name, "-") for column in columns)] for name in [*_main_figures(summary), *sorted(details)]
    ]
    return [["", *summary.by_method], *rows]


def table_by_size(summary: EvalSummary) -> list[list[str]]:
    """Return a row of headings, and then a row for each group of sizes and each method, from the smallest up."""
    rows = [
        [size_range(group.size_range), method, *_main_figures(figures).values()]
        for group in summary.size_groups
        for method, figures in group.by_method.items()
    ]
    return [["Size", "Method", *_main_figures(summary)], *rows]


def rewards_by_size(summary: EvalSummary) -> list[list[str]]:
    """Return a row of headings, and then a row for each group of sizes with each method's mean reward."""

    def cell(figures: Figures | None) -> str:
        return "-" if figures is None else f"{reward(figures)} (n={figures.tasks:,})"

    rows = [
        [size_range(group.size_range), *(cell(group.by_method.get(method)) for method in summary.by_method)]
        for group in summary.size_groups
    ]
    return [["Mean reward by size", *summary.by_method], *rows]


def totals(summary: EvalSummary) -> str:
    """Say what the whole evaluation ran and consumed."""
    judges = f" Judges, besides: {_spend(summary.judge_usage, 'call')}." if summary.judge_usage.calls else ""
    return (
        f"In all: {counted(summary.episodes, 'episode')}, {_spend(summary.usage, 'model call')}, "
        f"{counted(summary.failed_attempts, 'failed attempt')}.{judges}"
    )


def warnings(summary: EvalSummary) -> list[str]:
    """Say which episodes the mean leaves out or counts as failures, and why."""
    lines = []
    if summary.missing:
        lines.append(f"Not yet run: {counted(summary.missing, 'episode')}.")
    if summary.unscored:
        lines.append(
            f"Left out of the mean: {counted(summary.unscored, 'episode')} that timed out while waiting, or had "
            "nothing to score. If those were the harder ones, the mean is too high."
        )
    if summary.errors:
        lines.append(f"Left out of the mean: {counted(summary.errors, 'error')}. A resume tries each again.")
    lines += [f"{count:,} x {message}" for message, count in summary.error_messages.items()]
    if summary.unscored or summary.errors:
        means = ", ".join(
            _mean(figures.strict_mean_reward) + (f" for {method}" if len(summary.by_method) > 1 else "")
            for method, figures in summary.by_method.items()
        )
        lines.append(f"With each of those counted as a failure, at {summary.failure_reward:g}, the mean is {means}.")
    if summary.forfeits:
        lines.append(f"Counted as failures: {counted(summary.forfeits, 'answer')} that the rubric could not score.")
        lines += [f"{count:,} x {message}" for message, count in summary.forfeit_messages.items()]
    if summary.outdated:
        lines.append(
            f"An earlier release scored {counted(summary.outdated, 'episode')}, under rules that have since been "
            "corrected. They are kept as they were. For today's scores, evaluate into a new folder."
        )
    return lines


def _mean(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _spend(usage: Usage, call: str) -> str:
    if usage.calls and not usage.total_tokens:  # A call that fails reports nothing, and that is not to say zero.
        return f"{counted(usage.calls, call)}, tokens and cost unknown"
    return f"{counted(usage.calls, call)}, {counted(usage.total_tokens, 'token')}, cost {dollars(usage.cost_usd)}"


def _main_figures(figures: Figures) -> dict[str, str]:
    """The figures that every group of episodes has, by their headings."""
    return {
        "Mean reward": reward(figures),
        "95% interval": interval(figures),
        "Mean, unscored as failures": _mean(figures.strict_mean_reward),
        "Tasks scored": f"{figures.tasks:,}",
        "Episodes scored": f"{figures.scored:,}",
        "Episodes unscored": f"{figures.unscored:,}",
        "Errors": f"{figures.errors:,}",
        "Tokens, median / p95": _median_and_p95(figures.tokens, "{:,.0f}".format),
        "Cost, median / p95": _median_and_p95(figures.cost_usd, dollars, "unknown" if figures.tokens else "none"),
        "Seconds, median / p95": _median_and_p95(figures.duration_s, seconds),
    }


def _breakdown(figures: Figures) -> dict[str, str]:
    """The rubric's components, the stop reasons and whatever else occurs in a group of episodes, by their headings."""
    scores = {f"Score: {name}": f"{part.mean:.3f} (n={part.episodes:,})" for name, part in figures.components.items()}
    if figures.mean_total_reward is not None and _mean(figures.mean_total_reward) != reward(figures):
        scores["Mean with step rewards"] = _mean(figures.mean_total_reward)
    if figures.forfeits:
        scores["Forfeits"] = f"{figures.forfeits:,}"
    return scores | {f"Stopped: {reason}": f"{count:,}" for reason, count in figures.stop_reasons.items()}


def _median_and_p95(spread: Spread | None, show: Callable[[float], str], absent: str = "none") -> str:
    return absent if spread is None else f"{show(spread.median)} / {show(spread.p95)}"
