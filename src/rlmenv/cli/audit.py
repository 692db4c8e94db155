"""`rlmenv audit` plays cheats against a rubric, and reports those that pay."""

import contextlib
import sys
from typing import Annotated, Any

import typer

from rlmenv.audit import audit_rubric
from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import default_of
from rlmenv.cli.models import named_rubric
from rlmenv.cli.output import FAILED, print_json, print_text
from rlmenv.errors import ConfigError, InputError
from rlmenv.rubrics import REPLRubric
from rlmenv.rubrics.loading import load_object
from rlmenv.tasks import TaskSpec, load_tasks

_EXPECTED = default_of(audit_rubric, "expected")

app = flags.subcommand()


@app.command(cls=Command)
@with_flags(flags.JUDGE_SECTION)
def audit(
    rubric: Annotated[
        str | None,
        typer.Argument(
            help="FILE.py:NAME, MODULE:NAME, or a built-in rubric's name. Default: the task's own, or REPLRubric."
        ),
    ] = None,
    expect: Annotated[str | None, flags.option("The expected answer of a typical task.", _EXPECTED)] = None,
    wrong: Annotated[str | None, typer.Option(help="A plausible wrong answer.")] = None,
    step: Annotated[
        str | None,
        typer.Option(help="For your own environment: FILE.py:NAME of a function from answer to (action, observation)."),
    ] = None,
    as_json: flags.Json = False,
    right: Annotated[str | None, flags.option("An answer that deserves full marks.", "the expected one")] = None,
    tasks: Annotated[str | None, typer.Option(help="Play a task of this family or file, in place of --expect.")] = None,
    task_id: Annotated[str | None, flags.option("Which of --tasks to play.", "the first")] = None,
    **shared: Any,
) -> None:
    """Play cheats against a rubric before training on it, and flag those that pay. Exits with 1 if any is flagged."""
    if tasks is not None and expect is not None:
        raise ConfigError("A task has its own expected answer. Leave out --expect, or give --right.")
    task, named = _chosen_task(tasks, task_id), named_rubric(rubric, shared)
    with contextlib.redirect_stdout(sys.stderr):  # What the rubric prints must not spoil the report.
        report = audit_rubric(
            named if named is not None else task.rubric() if task else REPLRubric(),
            _EXPECTED if expect is None else expect,
            wrong=wrong,
            make_step=None if step is None else load_object(step),
            right=right,
            task=task,
        )
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(str(report))
    raise typer.Exit(0 if report.clean else FAILED)


def _chosen_task(source: str | None, task_id: str | None) -> TaskSpec | None:
    if source is None:
        if task_id is not None:
            raise ConfigError("--task-id picks one task of --tasks. Give that too.")
        return None
    tasks = load_tasks(source)
    if not tasks:
        raise InputError(f"{tasks.name} has no task to play.")
    return tasks[0] if task_id is None else tasks.get(task_id)
