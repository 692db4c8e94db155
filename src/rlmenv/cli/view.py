"""`rlmenv view` writes a trace as one HTML page, and opens it."""

import os
import sys
import webbrowser
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.output import print_text, say
from rlmenv.cli.resume import say_looser_sandbox_flags
from rlmenv.errors import ConfigError, InputError
from rlmenv.replay import replay_prompts
from rlmenv.replay.header import Header
from rlmenv.replay.recorded_input import FROM_TRACE, load_as_recorded
from rlmenv.tasks import load_tasks
from rlmenv.trace.excerpts import excerpts_in
from rlmenv.trace.reader import Trace, read_trace
from rlmenv.viewer import write_view
from rlmenv.viewer.advice import NOT_REBUILT, tasks_flag

app = flags.subcommand()


class _View(Command):
    """`rlmenv.toml` has only the sandbox's settings for this command, so it is read only if code is to run."""

    def invoke(self, ctx: Any) -> Any:
        return super().invoke(ctx) if ctx.params["whole_prompts"] else TyperCommand.invoke(self, ctx)


@app.command(cls=_View)
@with_flags({"Sandbox, for --whole-prompts": flags.SANDBOX})
def view(
    trace: Annotated[Path, typer.Argument(help="A file written by --trace.")],
    paths: Annotated[list[str] | None, typer.Argument(help="For --whole-prompts: the input, if it has moved.")] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: the trace's path, ending in .html.")] = None,
    open_page: Annotated[bool, typer.Option("--open/--no-open", help="Show the page in your browser.")] = True,
    whole_prompts: Annotated[
        bool, typer.Option("--whole-prompts", help="Rebuild long prompts by running the trace's code in the sandbox.")
    ] = False,
    tasks: Annotated[
        str | None, typer.Option(metavar="FILE", help="For --whole-prompts: the tasks of the trace's evaluation.")
    ] = None,
    **shared: Any,
) -> None:
    """Write a trace as one self-contained HTML page, print its path, and open it."""
    sandbox = flags.given(shared, flags.SANDBOX)
    if (paths or tasks or sandbox) and not whole_prompts:
        raise ConfigError("A view takes one trace. An input, --tasks and the sandbox's flags need --whole-prompts.")
    opened = read_trace(trace)
    page = write_view(opened, out, prompts=_rebuild_prompts(opened, paths, tasks, sandbox) if whole_prompts else None)
    print_text(str(page))
    if open_page and not _open_in_browser(page):
        say("No browser could be opened here. The page needs no other file, so you can copy it anywhere.")


def _rebuild_prompts(
    trace: Trace, paths: list[str] | None, tasks: str | None, sandbox: dict[str, Any]
) -> dict[str, str]:
    if not (wanted := len(excerpts_in(trace.events))):
        say("No prompt in this trace is shortened, so no code was run.")
        return {}
    recorded = Header.of(trace)
    say_looser_sandbox_flags(recorded, sandbox)
    prompts = replay_prompts(trace, context=_given_input(recorded, paths, tasks), **sandbox)
    say(f"Long prompts rebuilt: {len(prompts):,} of {wanted:,}. {NOT_REBUILT if len(prompts) < wanted else ''}".strip())
    return prompts


def _given_input(recorded: Header, paths: list[str] | None, tasks: str | None) -> Any:
    if paths and tasks is not None:
        raise ConfigError("Give the input either as paths or with --tasks, and not both.")
    if paths:
        return load_as_recorded(recorded, *paths)
    needed = tasks_flag(recorded)
    if tasks is None:
        if needed:
            raise InputError(f"This trace does not hold its task's context. Add {needed.flag}. {needed.meaning}")
        return FROM_TRACE
    if recorded.task_id is None:
        raise ConfigError("This trace is not from an evaluation. Leave out --tasks.")
    try:
        return load_tasks(tasks).get(recorded.task_id).load_context()
    except InputError as error:
        if needed and needed.names_family:  # The CSV alone is read as a task file, whose errors would mislead.
            raise InputError(f"This trace needs {needed.flag}. {needed.meaning} What you gave fails: {error}") from None
        raise


def _open_in_browser(page: Path) -> bool:
    # With no display, Python would start a text browser, which takes over the terminal and cannot show the page.
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        return False
    return webbrowser.open(page.resolve().as_uri())
