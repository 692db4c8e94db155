"""The report's list of episodes, each with a link to a view of its trace."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from pathlib import Path
from urllib.parse import quote

from rlmenv.errors import InputError
from rlmenv.eval import wording
from rlmenv.eval.results import EpisodeResult, Status
from rlmenv.text import one_line, printable
from rlmenv.viewer import write_view

MOST_LISTED = 120  # Each has a page of its own, which takes time and space.

_HEADINGS = ("Task", "Method", "Sample", "Size", "Reward", "Stopped", "Answer", "Expected", "Tokens", "Seconds", "")
_SEVERITY = {Status.ERROR: 0, Status.UNSCORED: 1, Status.SCORED: 2}


def choose(results: Iterable[EpisodeResult], methods: int, total: int) -> list[EpisodeResult]:
    """All of them if they are few. Otherwise each method's worst and best."""
    if total <= MOST_LISTED:
        return sorted(results, key=lambda result: result.key)
    half = max(1, MOST_LISTED // methods // 2)
    kept: dict[str, list[EpisodeResult]] = defaultdict(list)

    def trim(group: list[EpisodeResult]) -> None:
        group.sort(key=lambda result: (_SEVERITY[result.status], result.reward or 0.0, result.key))
        del group[half:-half]

    for result in results:
        kept[result.method].append(result)
        if len(kept[result.method]) > 4 * half:
            trim(kept[result.method])
    for group in kept.values():
        trim(group)
    return sorted((result for group in kept.values() for result in group), key=lambda result: result.key)


def episode_table(folder: Path, results: Iterable[EpisodeResult]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
    body = "\n".join(_row(folder, result) for result in results)
    return f'<table id="episodes"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>'


def text(value: object) -> str:
    """Anyone's text as inert HTML."""
    return escape(printable(str(value)))


def _row(folder: Path, result: EpisodeResult) -> str:
    answer = result.final_answer if result.final_answer is not None else result.error
    cells = [
        one_line(result.task_id, 60),
        result.method,
        result.sample,
        wording.size(result.context_size),
        result.status.value if result.reward is None else f"{result.reward:.3g}",
        result.stop_reason.value,
        one_line(answer or "", 200),
        one_line(result.expected_answer or "", 200),
        f"{result.usage.total_tokens:,}",
        f"{result.duration_s:,.1f}",
    ]
    shown = "".join(f"<td>{text(cell)}</td>" for cell in cells)
    return f'<tr class="{result.status.value}">{shown}<td>{_link(folder, result)}</td></tr>'


def _link(folder: Path, result: EpisodeResult) -> str:
    """Nothing, for a trace that is gone or damaged."""
    if result.trace is not None and result.trace.startswith("traces/") and ".." not in result.trace:
        with contextlib.suppress(InputError):
            view = write_view(folder / result.trace).relative_to(folder)
            return f'<a href="{quote(view.as_posix())}">Trace</a>'
    return ""
