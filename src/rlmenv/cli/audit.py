"""`rlmenv audit` checks a rubric for ways in which it can be gamed."""

import contextlib
import sys
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.flags import default_of
from rlmenv.cli.output import FAILED, print_json, print_text
from rlmenv.rubrics.audit import audit_rubric
from rlmenv.rubrics.loading import load_object, load_rubric

_EXPECTED = default_of(audit_rubric, "expected")

app = flags.subcommand()


@app.command()
def audit(
    rubric: Annotated[
        str, typer.Argument(help="FILE.py:NAME, MODULE:NAME, or a built-in rubric's name.")
    ] = "REPLRubric",
    expect: Annotated[str, typer.Option(help="The right answer to a typical task.")] = _EXPECTED,
    wrong: Annotated[str | None, typer.Option(help="A plausible wrong answer.")] = None,
    step: Annotated[
        str | None,
        typer.Option(help="For your own environment: FILE.py:NAME of a function from answer to (action, observation)."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Try a rubric before training on it, and flag what can be gamed. Exits with 1 if anything is flagged."""
    with contextlib.redirect_stdout(sys.stderr):  # What the rubric prints must not spoil the report.
        make_step = None if step is None else load_object(step)
        report = audit_rubric(load_rubric(rubric), expect, wrong=wrong, make_step=make_step)
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(str(report))
    raise typer.Exit(0 if report.clean else FAILED)
