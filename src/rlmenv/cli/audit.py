"""`rlmenv audit`."""

import contextlib
import json
import sys
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.failures import FAILED
from rlmenv.text import printable


def audit(
    rubric: Annotated[
        str, typer.Argument(help="FILE.py:NAME, MODULE:NAME, or a built-in rubric's name.")
    ] = "REPLRubric",
    expect: Annotated[str, typer.Option(help="The right answer to a typical task.")] = "42",
    wrong: Annotated[str | None, typer.Option(help="A plausible wrong answer.")] = None,
    step: Annotated[
        str | None,
        typer.Option(help="For your own environment: FILE.py:NAME of a function from answer to (action, observation)."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Try a rubric before training on it, and flag what can be gamed. Exits with 1 if anything is flagged."""
    from rlmenv.rubrics.audit import audit_rubric
    from rlmenv.rubrics.loading import load_object, load_rubric

    with contextlib.redirect_stdout(sys.stderr):  # What the rubric prints must not spoil the report.
        make_step = None if step is None else load_object(step)
        report = audit_rubric(load_rubric(rubric), expect, wrong=wrong, make_step=make_step)
    print(json.dumps(report.to_dict()) if as_json else printable(str(report)))
    raise typer.Exit(0 if report.clean else FAILED)
