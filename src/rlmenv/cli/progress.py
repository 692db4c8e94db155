"""A question's progress on stderr: a live view on a terminal, plain lines in a pipe, or nothing."""

import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.syntax import Syntax
from rich.text import Text
from rich.tree import Tree

from rlmenv.budget import Budget
from rlmenv.options import with_options
from rlmenv.rlm.scope import RunOptions
from rlmenv.text import dollars, excerpt, one_line, printable
from rlmenv.trace import events as ev
from rlmenv.trace.events import without_attempt
from rlmenv.trace.log import PlainLog
from rlmenv.types import Usage

_SHOWN_CHARACTERS = 1500
_SHOWN_RUNS = 10


class Progress:
    """An `on_event` callback that keeps a question's totals and shows nothing. Enter it once for each question.

    Attributes:
        cached: How many replies the cache gave.
        files: What the run delivered, which is known here even if it raised.
    """

    def __init__(self) -> None:
        self.usage = Usage()
        self.cached = 0
        self.files: list[Path] = []

    async def __call__(self, event: ev.Event) -> None:  # Async, since drawing is too quick to be worth a thread.
        if isinstance(event, ev.CallFinished):
            self.usage += event.usage
            self.cached += event.cached
        elif isinstance(event, ev.RunFinished) and event.parent is None:
            self.files = list(map(Path, event.files))
        self.show(event)

    def show(self, event: ev.Event) -> None:
        """Show one event."""

    def __enter__(self) -> None:
        self.usage, self.cached, self.files = Usage(), 0, []

    def __exit__(self, *_: object) -> None:
        """Remove any temporary display."""


def choose_progress(limits: dict[str, Any], *, quiet: bool) -> Progress:
    """Return the display that suits stderr. This also checks `limits`, the runner's options."""
    budget = with_options(RunOptions(), limits).budget
    if quiet:
        return Progress()
    console = Console(stderr=True)
    return _LiveProgress(console, budget) if sys.stderr.isatty() and console.is_interactive else _PlainProgress()


class _PlainProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._log = PlainLog(sys.stderr.write)

    def show(self, event: ev.Event) -> None:
        self._log(event)


@dataclass
class _RunStatus:
    """What one run in the tree is doing. The counts are of the sub-calls in its current turn."""

    task: str
    activity: str = "loading the model"
    turn: int = 0
    asked: int = 0
    settled: set[str] = field(default_factory=set)
    failed: int = 0

    def label(self) -> Text:
        label = Text(printable(self.task), style="bold", no_wrap=True, overflow="ellipsis")
        label.append(
            f"  turn {self.turn}: {self.activity}" if self.turn else f"  {self.activity}", style="not bold dim"
        )
        if self.asked:
            label.append(f"  sub-calls {len(self.settled):,}/{self.asked:,}", style="not bold cyan")
        if self.failed:
            label.append(f" ({self.failed:,} failed)", style="not bold red")
        return label


class _LiveProgress(Progress):
    """Code and output scroll past, above a tree of what is running.

    Everything from a file or a model goes through `printable` and into `Text`, so it is never markup.
    """

    def __init__(self, console: Console, budget: Budget) -> None:
        super().__init__()
        self._console = console
        self._budget = budget
        self._runs: dict[str, _RunStatus] = {}
        self._spinner = Spinner("dots")
        self._started = time.monotonic()
        self._live = Live(console=console, get_renderable=self._render, transient=True, redirect_stdout=False)

    def __enter__(self) -> None:
        super().__enter__()
        self._runs, self._started = {}, time.monotonic()
        self._live.start()

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self._runs[event.id] = _RunStatus(one_line(event.task_prompt, 40))
            return
        if isinstance(event, ev.RunFinished):
            self._runs.pop(event.id, None)
        owner = _owner(event.id)
        if (run := self._runs.get(owner)) is None:
            return
        match event:
            case ev.CallStarted(purpose=ev.Purpose.TURN):
                run.turn, run.activity, run.asked, run.settled, run.failed = run.turn + 1, "writing", 0, set(), 0
            case ev.CallFinished(purpose=ev.Purpose.TURN, error=None) if "```" not in event.text:
                self._print(owner, f"{event.id} reply", Text(_shown(event.text)))
            case ev.CellStarted():
                run.activity = "running code"
                code = Syntax(_shown(event.code), "python", theme="ansi_dark", word_wrap=True)
                self._print(owner, f"{event.id} code", code)
            case ev.CellFinished():
                output = Text.assemble(_shown(event.stdout), "\n" if event.stdout and event.stderr else "")
                output.append(_shown(event.stderr), style="red")
                self._print(owner, f"output ({event.duration_s:.2f} s)", output or Text("(nothing)", style="dim"))
            case ev.SubcallsRequested():
                run.asked += event.count
            case ev.CallFinished(purpose=ev.Purpose.SUBCALL) | ev.RunFinished() | ev.SubcallFailed():
                run.settled.add(without_attempt(event.id))
                run.failed += isinstance(event, ev.SubcallFailed)
            case ev.CallStarted(purpose=ev.Purpose.SUMMARY):
                run.activity = "compacting its history"

    def _print(self, run: str, title: str, body: RenderableType) -> None:
        indent = 2 * run.count(".s")
        self._console.print(
            Padding(Group(Text(title, style="dim"), Padding.indent(body, 2)), (0, 0, 0, indent), expand=False)
        )

    def _render(self) -> RenderableType:
        runs = list(self._runs.items())
        forest = Tree("", hide_root=True)
        nodes: dict[str, Tree] = {}
        for run_id, run in runs[:_SHOWN_RUNS]:
            nodes[run_id] = nodes.get(_owner(run_id), forest).add(run.label())
        if len(runs) > _SHOWN_RUNS:
            forest.add(Text(f"and {len(runs) - _SHOWN_RUNS} more children", style="dim"))
        self._spinner.text = Text(self._totals(), style="dim")
        return Group(forest, self._spinner)

    def _totals(self) -> str:
        usage, budget = self.usage, self._budget
        calls = f"calls {usage.calls:,}" + (f"/{budget.max_llm_calls:,}" if budget.max_llm_calls else "")
        tokens = f"tokens {usage.total_tokens:,}" + (f"/{budget.max_total_tokens:,}" if budget.max_total_tokens else "")
        cost = f"cost {dollars(usage.cost_usd)}" + (f"/{dollars(budget.max_cost_usd)}" if budget.max_cost_usd else "")
        return f"{time.monotonic() - self._started:.0f} s  {calls}  {tokens}  {cost}"


def _owner(event_id: str) -> str:
    """The run in whose turn this id lies."""
    return event_id.rpartition(".t")[0]


def _shown(text: str) -> str:
    return printable(excerpt(text.rstrip(), _SHOWN_CHARACTERS))
