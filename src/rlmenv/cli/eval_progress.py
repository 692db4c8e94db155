"""An evaluation's progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from rlmenv.cli.failures import say
from rlmenv.eval import EvalProgress
from rlmenv.eval.formatting import counted

_LINE_EVERY_S = 10.0


@contextlib.contextmanager
def watch(out: Path, *, quiet: bool) -> Iterator[Callable[[EvalProgress], None] | None]:
    """Gives an `on_progress` callback."""
    console = Console(stderr=True)
    if quiet:
        yield None
    elif sys.stderr.isatty() and console.is_interactive:
        with contextlib.closing(_Bar(console, out)) as bar:
            yield bar
    else:
        yield _Lines(out)


def _opening(progress: EvalProgress, out: Path) -> str:
    if progress.done:
        return f"Resuming {out}: {progress.done:,} of {counted(progress.total, 'episode')} already done."
    return f"Running {counted(progress.total, 'episode')} into {out}."


def _standing(progress: EvalProgress) -> str:
    reward = f"{progress.reward_sum / progress.scored:.3f}" if progress.scored else "none yet"
    return f"reward {reward}, {counted(progress.errors, 'error')}"


class _Lines:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._last = time.monotonic()

    def __call__(self, progress: EvalProgress) -> None:
        if progress.latest is None:
            say(_opening(progress, self._out))
        elif time.monotonic() - self._last >= _LINE_EVERY_S:
            self._last = time.monotonic()
            say(f"{progress.done:,} of {progress.total:,}: {_standing(progress)}")


class _Bar:
    def __init__(self, console: Console, out: Path) -> None:
        self._out = out
        columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}")
        self._bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", start=False)

    def __call__(self, progress: EvalProgress) -> None:
        if progress.latest is None:
            say(_opening(progress, self._out))
            self._bar.reset(self._task, total=progress.total, completed=progress.done)
            self._bar.start()
        self._bar.update(self._task, completed=progress.done, description=_standing(progress))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
