"""`rlmenv compare` says whether one evaluation beats another."""

from pathlib import Path
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.flags import option
from rlmenv.cli.output import print_json, print_text, say
from rlmenv.eval import Comparison, compare
from rlmenv.text import counted

app = flags.subcommand()


@app.command("compare")
def compare_command(
    a: Annotated[Path, typer.Argument(help="An evaluation's folder, such as the baseline's.")],
    b: Annotated[Path, typer.Argument(help="Another, or the same one to compare two of its methods.")],
    method_a: Annotated[str | None, option("The method of A to compare.", "each that both have")] = None,
    method_b: Annotated[str | None, option("The method of B to compare.", "each that both have")] = None,
    as_json: flags.Json = False,
) -> None:
    """Say whether one evaluation beats another, task by task. An episode with no reward counts as a failure."""
    comparison = compare(a, b, method_a=method_a, method_b=method_b)
    if as_json:
        print_json(comparison.to_dict())
        for line in comparison.warnings:
            say(line)
        return
    lines = [comparison.verdict, _figures(comparison)]
    for method, own in comparison.by_method.items():
        lines += ["", f"{method}: {own.verdict}", _figures(own)]
    print_text("\n".join([*lines, "", *comparison.warnings]).rstrip())


def _figures(comparison: Comparison) -> str:
    low, high = comparison.interval
    p_value = "p < 0.001" if comparison.p_value < 0.001 else f"p = {comparison.p_value:.3f}"
    return (
        f"On {counted(comparison.tasks, 'task')}, A has {comparison.mean_a:.3f} and B has {comparison.mean_b:.3f}. "
        f"B less A is {comparison.difference:+.3f} (95% interval {low:+.3f} to {high:+.3f}, {p_value})."
    )
