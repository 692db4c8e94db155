"""`rlmenv export` writes the conversations in traces as data for supervised training."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.flags import default_of
from rlmenv.cli.output import FAILED, print_json, say
from rlmenv.train import export_traces

_MIN_REWARD = default_of(export_traces, "min_reward")

app = flags.subcommand()


@app.command()
def export(
    traces: Annotated[list[Path], typer.Argument(help="Traces, or folders that hold them.")],
    out: Annotated[Path, typer.Option(help="The JSON Lines file to create.")],
    min_reward: Annotated[float, typer.Option(help="Keep the runs that earned at least this.")] = _MIN_REWARD,
    any_reward: Annotated[bool, typer.Option("--any-reward", help="Keep every run that gave an answer.")] = False,
    children: Annotated[bool, typer.Option(help="Include child runs.")] = default_of(export_traces, "children"),
    as_json: flags.Json = False,
) -> None:
    """Write the conversations in traces as chat JSON Lines, for supervised training."""
    counts = export_traces(traces, out, min_reward=None if any_reward else min_reward, children=children)
    if as_json:
        print_json(asdict(counts))
    if not counts.conversations:
        advice = "" if any_reward else " Lower --min-reward, or give --any-reward."
        say(f"rlmenv: No trace qualifies ({counts.traces:,} read, {counts.unscored:,} with no reward).{advice}")
        raise typer.Exit(FAILED)
    say(
        f"Wrote {counts.conversations:,} conversations ({counts.children:,} of child runs) "
        f"from {counts.kept:,} of {counts.traces:,} traces to {out}."
    )
