"""`rlmenv eval` loads the tasks, runs them with a progress display, and shows the summary."""

import contextlib
import re
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress as bars
from rich.console import Console

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import default_of, option, size_option
from rlmenv.cli.models import load_shaped_reward, runner_options, with_time_for_requests
from rlmenv.cli.output import FAILED, INTERRUPTED, print_json, print_text, say, with_flag_names
from rlmenv.errors import ConfigError, ModelAccessError, describe
from rlmenv.eval import COMPARISON, EvalProgress, EvalStoppedError, EvalSummary, evaluate, formatting, read_summary
from rlmenv.eval.evaluation import DEFAULT_CONCURRENCY
from rlmenv.eval.plan import plain_name
from rlmenv.eval.results import REPORT
from rlmenv.tasks import TaskSet, load_tasks
from rlmenv.tasks.families.registry import DEFAULT_COUNT
from rlmenv.text import counted, printable

_FOLDERS = "evals"
_ADDRESS = re.compile(r"auto|local|ray://\S+|[\w.\[\]:-]+:[0-9]{1,5}")
_LINE_EVERY_S = 10.0
_OPTIONS = ("concurrency", "methods", "samples", "retries", "seed", "traces", "timeout_s", "truncate_to")

app = flags.subcommand()


class _EvalCommand(Command):
    """Reads `--ray=ADDRESS` as `--ray ADDRESS`. Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--ray=") else [arg])]
        return super().parse_args(ctx, words)


@app.command("eval", cls=_EvalCommand)
@with_flags(flags.RUN_SECTIONS)
def evaluate_command(
    tasks: Annotated[str, typer.Argument(help="A task file, or families such as 'needle,count?size=1MB&count=50'.")],
    address: Annotated[str | None, typer.Argument(help="After --ray: the cluster's address.")] = None,
    out: Annotated[
        Path | None, option("The folder to write or resume.", f"a new one in {_FOLDERS}/", metavar="DIR")
    ] = None,
    concurrency: Annotated[int | None, option("Episodes at once.", f"{DEFAULT_CONCURRENCY}, or 1 if local")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run on a Ray cluster: --ray, or --ray ADDRESS.")] = False,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
    compare: Annotated[bool, typer.Option("--compare", help=f"Run the methods {', '.join(COMPARISON)}.")] = False,
    methods: Annotated[
        str | None, option("Some of rlm, plain, repl and depthN.", default_of(evaluate, "methods"))
    ] = None,
    samples: Annotated[
        int | None, option("Episodes for each task and method.", default_of(evaluate, "samples"))
    ] = None,
    retries: Annotated[int | None, option("Further tries after an outage.", default_of(evaluate, "retries"))] = None,
    truncate_to: Annotated[int | None, size_option("The most context that plain shows.", "all that fits")] = None,
    traces: Annotated[bool, typer.Option(help="Record each episode.")] = default_of(evaluate, "traces"),
    count: Annotated[int | None, option("How many tasks.", f"{DEFAULT_COUNT} of a family, all of a file")] = None,
    sizes: Annotated[
        str | None, typer.Option("--size", "--sizes", metavar=flags.SIZE, help="A family's sizes, like 10KB,1MB.")
    ] = None,
    split: Annotated[str | None, option("A family's train, test or unseen.", default_of(load_tasks, "split"))] = None,
    seed: Annotated[int | None, option("Seeds a family's tasks and each REPL.", default_of(evaluate, "seed"))] = None,
    csv: Annotated[Path | None, typer.Option(help="Labelled texts, for the families labels and pairs.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option("--column", metavar="FIELD=COLUMN", help="The column that holds a field.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="Replaces each task's own, as exact or numeric.")] = None,
    rubric: flags.RubricSpec = None,
    **shared: Any,
) -> None:
    """Run a model on many tasks, and report its rewards and costs. Each limit holds for one episode."""
    arguments = locals() | shared
    source, cluster = _source_and_cluster(tasks, address, ray=ray)
    options = flags.given(arguments, _OPTIONS)
    if compare:
        if methods is not None:
            raise ConfigError(f"--compare is short for --methods {','.join(COMPARISON)}. Give only one of the two.")
        options["methods"] = COMPARISON
    loading = flags.given(arguments, ("count", "sizes", "split", "seed", "csv", "metric"))
    task_set = load_tasks(source, columns=_parse_columns(columns or []), **loading)
    if rubric is not None:
        with contextlib.redirect_stdout(sys.stderr):  # What a rubric prints must not spoil the summary.
            options["rubric"] = load_shaped_reward(rubric, shared)

    # The model comes last, so that whatever needs none is checked first.
    options |= with_time_for_requests(runner_options(shared) | flags.given(shared, flags.RUN_OPTIONS), shared)
    options |= {"model": options.pop("llm_chat_fn"), "ray": cluster}
    raise typer.Exit(_run(task_set, out, options, as_json=as_json, quiet=quiet))


def _run(tasks: TaskSet, out: Path | None, options: dict[str, Any], *, as_json: bool, quiet: bool) -> int:
    """Evaluate with `options`, show the outcome, and return the exit status."""
    folder = out or Path(_FOLDERS, f"{time.strftime('%Y%m%d-%H%M')}-{plain_name(tasks.name)}-{secrets.token_hex(2)}")
    resume = f"To resume, run the same command{'' if out else f' with --out {shlex.quote(str(folder))}'}."
    try:
        with contextlib.redirect_stdout(sys.stderr), _progress_display(folder, quiet=quiet) as on_progress:
            summary = evaluate(tasks, out=folder, on_progress=on_progress, **options)
    except KeyboardInterrupt:
        say(f"Stopped. {resume}")
        return INTERRUPTED
    except (EvalStoppedError, ModelAccessError) as error:
        say(f"rlmenv: {with_flag_names(describe(error))} {resume}")
        if as_json and (folder / REPORT).exists():
            print_json(read_summary(folder).to_dict() | {"stopped": describe(error)})
        return FAILED
    _show_summary(summary, as_json=as_json)
    say(f"Report: {folder / REPORT}")
    return FAILED if summary.errors or not summary.scored else 0


def _source_and_cluster(source: str, address: str | None, *, ray: bool) -> tuple[str, str | bool]:
    """Tell the tasks from the address of `--ray ADDRESS`, which arrive as two arguments in either order."""
    if address is None:
        return source, ray
    if not _ADDRESS.fullmatch(address):
        source, address = address, source
    if not ray or not _ADDRESS.fullmatch(address):
        raise ConfigError(
            "eval takes one TASKS: put commas between families, or quote a glob. "
            "A cluster's address follows --ray, as in --ray 10.0.0.1:6379."
        )
    return source, address


def _parse_columns(pairs: list[str]) -> dict[str, str]:
    columns = {field: column for field, _, column in (pair.partition("=") for pair in pairs)}
    if not all(columns.values()):
        raise ConfigError("--column takes FIELD=COLUMN, such as task_prompt=question.")
    return columns


def _show_summary(summary: EvalSummary, *, as_json: bool) -> None:
    warnings = map(with_flag_names, formatting.warnings(summary))
    if as_json:
        print_json(summary.to_dict())
        for line in warnings:
            say(line)
    else:
        table = formatting.table_by_method(summary)
        if len(summary.size_groups) > 1:
            table += [[""] * len(table[0]), *formatting.rewards_by_size(summary)]
        rows = [[printable(cell) for cell in row] for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        print_text("\n".join([*lines, "", formatting.totals(summary), *warnings]))


@contextlib.contextmanager
def _progress_display(out: Path, *, quiet: bool) -> Iterator[Callable[[EvalProgress], None] | None]:
    """Give an `on_progress` callback: a bar on a terminal, and otherwise a line now and then."""
    console = Console(stderr=True)
    if quiet:
        yield None
    elif sys.stderr.isatty() and console.is_interactive:
        with contextlib.closing(_ProgressBar(console, out)) as bar:
            yield bar
    else:
        yield _ProgressLines(out)


def _first_line(progress: EvalProgress, out: Path) -> str:
    if progress.done:
        return f"Resuming {out}: {progress.done:,} of {counted(progress.total, 'episode')} already done."
    return f"Running {counted(progress.total, 'episode')} into {out}."


def _reward_and_errors(progress: EvalProgress) -> str:
    reward = f"{progress.reward_sum / progress.scored:.3f}" if progress.scored else "none yet"
    return f"reward {reward}, {counted(progress.errors, 'error')}"


class _ProgressLines:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._last = time.monotonic()

    def __call__(self, progress: EvalProgress) -> None:
        if progress.latest is None:
            say(_first_line(progress, self._out))
        elif time.monotonic() - self._last >= _LINE_EVERY_S:
            self._last = time.monotonic()
            say(f"{progress.done:,} of {progress.total:,}: {_reward_and_errors(progress)}")


class _ProgressBar:
    def __init__(self, console: Console, out: Path) -> None:
        self._out = out
        columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}")
        self._bar = bars.Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", start=False)

    def __call__(self, progress: EvalProgress) -> None:
        if progress.latest is None:
            say(_first_line(progress, self._out))
            self._bar.reset(self._task, total=progress.total, completed=progress.done)
            self._bar.start()
        self._bar.update(self._task, completed=progress.done, description=_reward_and_errors(progress))

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
