"""The kind of subcommand that takes shared flags, reads `rlmenv.toml`, and shows what its models warn of."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from rlmenv.cli.defaults import defaults_from_files
from rlmenv.cli.flags import Group
from rlmenv.cli.output import showing_model_warnings

Function = TypeVar("Function", bound=Callable[..., Any])

_FILES: Group = {
    "config": (Path, typer.Option(metavar="FILE", help="Trust this file, and read it in place of ./rlmenv.toml.")),
    "no_config": (bool, typer.Option("--no-config", help="Read no rlmenv.toml, here or in ~/.config/rlmenv.")),
}


def with_flags(sections: Mapping[str, Group]) -> Callable[[Function], Function]:
    """Give a subcommand these shared flags, each group under its title in `--help`. They arrive in its `**shared`."""

    def add(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        for title, group in {**sections, "Defaults for all of these": _FILES}.items():
            for name, (kind, declared) in group.items():
                option = copy(declared)
                option.rich_help_panel = title
                annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        vars(function)["__signature__"] = signature.replace(parameters=parameters)  # This is what typer reads.
        return function

    return add


class Command(TyperCommand):
    """The class of a subcommand that is declared `with_flags`."""

    def invoke(self, ctx: Any) -> Any:
        # A default map would be too early: whether a file's header applies depends on the model that the flags name.
        ctx.params |= defaults_from_files(ctx, self.recorded)
        with showing_model_warnings(quiet=bool(ctx.params.get("quiet"))):
            return super().invoke(ctx)

    def recorded(self, ctx: Any) -> dict[str, Any]:
        """Give the flags that a recorded run has settled, and that no file may replace. `None` settles one as unset."""
        return {}

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or f"{parameter.param_type_name.title()}s"
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
