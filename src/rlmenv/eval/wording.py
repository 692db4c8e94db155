"""Figures as text, for the terminal and the report alike."""

from collections.abc import Callable

from rlmenv.eval.summary import EvalSummary, Figures, Spread


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if amount >= 1:
        return f"${amount:,.2f}"
    return "<$0.0001" if 0 < amount < 1e-4 else f"${amount:.3g}"


def size(characters: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if characters >= scale * 0.9995:
            return f"{characters / scale:.3g} {unit}"
    return f"{characters} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def reward(figures: Figures) -> str:
    return "none" if figures.mean_reward is None else f"{figures.mean_reward:.3f}"


def interval(figures: Figures) -> str:
    return "none" if figures.interval is None else "{:.2f} to {:.2f}".format(*figures.interval)


def _pair(spread: Spread | None, show: Callable[[float], str], absent: str = "none") -> str:
    return absent if spread is None else f"{show(spread.median)} / {show(spread.p95)}"


def rows(figures: Figures) -> dict[str, str]:
    """One method's figures, by their headings."""
    shown = {
        "Mean reward": reward(figures),
        "95% interval": interval(figures),
        "Tasks scored": f"{figures.tasks:,}",
        "Episodes scored": f"{figures.scored:,}",
        "Episodes unscored": f"{figures.unscored:,}",
        "Errors": f"{figures.errors:,}",
        "Tokens, median / p95": _pair(figures.tokens, "{:,.0f}".format),
        "Cost, median / p95": _pair(figures.cost_usd, dollars, "unknown" if figures.tokens else "none"),
        "Seconds, median / p95": _pair(figures.duration_s, "{:,.1f}".format),
    }
    shown |= {f"Score: {name}": f"{part.mean:.3f} (n={part.episodes:,})" for name, part in figures.components.items()}
    return shown | {f"Stopped: {reason}": f"{count:,}" for reason, count in figures.stop_reasons.items()}


def table(summary: EvalSummary) -> list[list[str]]:
    """A row of headings, then a row for each figure with a column for each method."""
    columns = [rows(figures) for figures in summary.by_method.values()]
    headings = list(dict.fromkeys(heading for column in columns for heading in column))
    headings.sort(key=lambda heading: heading if heading.startswith(("Score: ", "Stopped: ")) else "")
    return [["", *summary.by_method], *([name, *(column.get(name, "-") for column in columns)] for name in headings)]


def totals(summary: EvalSummary) -> str:
    usage = summary.usage
    return (
        f"In all: {counted(summary.episodes, 'episode')}, {counted(usage.calls, 'model call')}, "
        f"{counted(usage.total_tokens, 'token')}, cost {dollars(usage.cost_usd)}, "
        f"{counted(summary.failed_attempts, 'failed attempt')}."
    )


def warnings(summary: EvalSummary) -> list[str]:
    """Whatever the mean leaves out."""
    lines = []
    if summary.missing:
        lines.append(f"Not yet run: {counted(summary.missing, 'episode')}.")
    if summary.unscored:
        lines.append(
            f"Left out of the mean: {counted(summary.unscored, 'episode')} that timed out or had nothing to score. "
            "If those were the harder ones, the mean is too high."
        )
    if summary.errors:
        lines.append(f"Left out of the mean: {counted(summary.errors, 'error')}. A resume tries each again.")
    return lines + [f"{count:,} x {message}" for message, count in summary.error_messages.items()]
