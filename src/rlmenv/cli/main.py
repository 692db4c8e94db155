"""The `rlmenv` command. Each subcommand imports its machinery only when it runs, so `--help` is quick."""

import sys
from typing import Annotated

import typer

from rlmenv import __version__
from rlmenv.cli.ask import ask
from rlmenv.cli.audit import audit
from rlmenv.cli.doctor import doctor
from rlmenv.cli.eval import EvalCommand, evaluate
from rlmenv.cli.export import export
from rlmenv.cli.failures import exit_status, report
from rlmenv.cli.mcp import mcp
from rlmenv.cli.replay import replay
from rlmenv.cli.serve import serve
from rlmenv.cli.train import train
from rlmenv.cli.view import view
from rlmenv.errors import RLMEnvError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"default_map": {"help": False}},  # With no default, typer imports pydantic to check this flag.
)

for command in (ask, serve, mcp, evaluate, replay, view, export, train, audit, doctor):
    app.command(command.__module__.rpartition(".")[2], cls=EvalCommand if command is evaluate else None)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rlmenv {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run, serve and train Recursive Language Models."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rlmenv")
    except RLMEnvError as error:
        report(error)
        sys.exit(exit_status(error))
