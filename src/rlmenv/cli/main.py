"""The `rlmenv` command's entry point and its list of subcommands."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rlmenv import __version__
from rlmenv.cli.flag_names import use_flags_of
from rlmenv.cli.output import exit_status, name_flags_in_warnings, say_error
from rlmenv.errors import RLMEnvError

# Each is the `app` of the module with its name.
SUBCOMMANDS = {
    "ask": "Answer a question about files of any size.",
    "serve": "Serve the REPL environment, or your own, to OpenEnv clients.",
    "space": "Write a folder that openenv push turns into a Hugging Face Space.",
    "mcp": "Give an agent a sandboxed Python REPL, over MCP.",
    "eval": "Run a model on many tasks, and report its rewards and costs.",
    "compare": "Say whether one evaluation beats another.",
    "replay": "Run a trace's code again with no model, or score it again.",
    "view": "Write a trace as one HTML page.",
    "export": "Write traces as chats for supervised training.",
    "train": "Train a local model with a warm start and GRPO.",
    "audit": "Check a rubric for ways in which it can be gamed.",
    "doctor": "Show which of the sandbox's guards hold on this machine.",
}


class _Subcommands(Mapping[str, Any]):
    """Imports a subcommand when it is looked up, so that none waits for the libraries of the others."""

    def __getitem__(self, name: str) -> Any:
        if name not in SUBCOMMANDS:
            raise KeyError(name)
        return typer.main.get_command(importlib.import_module(f"rlmenv.cli.{name}").app)

    def __iter__(self) -> Iterator[str]:
        return iter(SUBCOMMANDS)

    def __len__(self) -> int:
        return len(SUBCOMMANDS)


class _LazyGroup(TyperGroup):
    """Lists the subcommands in `rlmenv --help` without importing any."""

    def __init__(self, **settings: Any) -> None:
        settings["commands"] = _Subcommands()
        super().__init__(**settings)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        use_flags_of(command)
        return name, command, rest

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUBCOMMANDS.items()))


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"default_map": {"help": False}},  # With no default, typer imports pydantic to check this flag.
)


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
    """Run the command line. An error of ours becomes one line on stderr and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    name_flags_in_warnings()
    try:
        app(prog_name="rlmenv")
    except RLMEnvError as error:
        say_error(error)
        sys.exit(exit_status(error))
