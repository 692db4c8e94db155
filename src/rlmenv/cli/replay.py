"""`rlmenv replay` runs a trace's code again with no model, or scores it again."""

import contextlib
import dataclasses
import sys
from typing import Annotated, Any

import typer

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.models import named_rubric
from rlmenv.cli.output import FAILED, exit_status, print_json, print_text, say, say_error, usage_record
from rlmenv.cli.resume import RECORDED_RUBRIC, say_looser_sandbox_flags
from rlmenv.replay import replay_trace, rescore_trace
from rlmenv.replay.header import Header
from rlmenv.replay.recorded_input import FROM_TRACE, load_as_recorded
from rlmenv.replay.replaying import as_recorded
from rlmenv.text import excerpt
from rlmenv.trace.reader import read_trace

app = flags.subcommand()


@app.command(cls=Command)
@with_flags(flags.JUDGE_SECTION | flags.SANDBOX_SECTION)
def replay(
    trace: Annotated[str, typer.Argument(help="A file written by --trace.")],
    paths: Annotated[list[str] | None, typer.Argument(help="The input, if it has moved.")] = None,
    rubric: Annotated[str | None, typer.Option(help="Score it again: FILE.py:NAME, MODULE:NAME or a built-in.")] = None,
    expect: Annotated[str | None, typer.Option(help="Score it again, with this as the right answer.")] = None,
    score_only: Annotated[bool, typer.Option("--score-only", help="Run no code, and need no input.")] = False,
    as_json: flags.Json = False,
    **shared: Any,
) -> None:
    """Run a trace's code again with no model, and report the first place where it diverges."""
    sandbox = flags.given(shared, flags.SANDBOX)
    opened = read_trace(trace)
    recorded = Header.of(opened)
    scorer = named_rubric(rubric, shared)
    if score_only:
        found = as_recorded(opened)
    else:
        say_looser_sandbox_flags(recorded, sandbox)
        found = replay_trace(opened, context=load_as_recorded(recorded, *paths) if paths else FROM_TRACE, **sandbox)
        if found.divergence is None:
            say(f"The replay matches the trace. Cells run: {found.cells:,}. Model calls: 0.")
        else:
            code = f"\nThe cell:\n{excerpt(found.divergence.code, 2000)}" if found.divergence.code else ""
            say(f"rlmenv: the replay diverges at {found.divergence}{code}")

    if found.matches and (score_only or rubric is not None or expect is not None):
        if rubric is None and RECORDED_RUBRIC in recorded.metadata:
            say("The recorded run had its own rubric. With no --rubric, this score is by the task's metric.")
        try:
            with contextlib.redirect_stdout(sys.stderr):  # A rubric may print.
                rescored = rescore_trace(opened, scorer, expected_answer=expect)
        except Exception as error:  # A user's rubric may raise anything.
            say_error(error)
            raise typer.Exit(exit_status(error)) from None
        found = dataclasses.replace(found, reward=rescored.reward)
        say(str(rescored.score or "The run was stopped before its last step, so it has no reward."))
        if rescored.outage is not None:
            say(f"The run met an outage, so it has no reward: {rescored.outage}")
    if found.matches and found.final_answer is None:
        say(f"The recorded run has no answer ({found.stop_reason or 'the trace is cut off'}).")

    if as_json:
        print_json(dataclasses.asdict(found) | {"usage": usage_record(found.usage), "matches": found.matches})
    elif found.final_answer is not None:
        print_text(found.final_answer)
    raise typer.Exit(FAILED if found.final_answer is None else 0)
