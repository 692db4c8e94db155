"""What a page and `rlmenv view` tell a user who wants a trace's whole prompts."""

import contextlib
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from rlmenv.errors import ConfigError, InputError
from rlmenv.replay.header import Header
from rlmenv.tasks import task_from_id
from rlmenv.tasks.families import FAMILIES, TaskParams
from rlmenv.tasks.load_options import format_size
from rlmenv.trace.reader import Trace

NOT_REBUILT = (
    "A replay cannot rebuild a prompt that comes out differently each time, one from a cell that never finished or "
    "from a custom backend, or one with a credential that the run hid and that is not in the environment now."
)


class TasksFlag(NamedTuple):
    """`--tasks` with its value, which has the placeholder FILE, and a sentence that says what FILE is."""

    flag: str
    meaning: str
    names_family: bool = False


def how_to_get_prompts(trace: Trace) -> str:
    """Give the command that rebuilds a trace's prompts, to be run in the present working folder."""
    command = f"rlmenv view {_argument(trace.path)} --whole-prompts"
    needed = None
    with contextlib.suppress(ConfigError, InputError):  # A trace that cannot be replayed still gets its page.
        recorded = Header.of(trace)
        if recorded.task_id is not None:  # The page beside an evaluation's trace belongs to the report.
            command += f" --out {_argument(trace.path.with_suffix('.whole.html'))}"
        needed = tasks_flag(recorded)
    ending = f" {needed.flag}\n{needed.meaning}" if needed else ""
    return f"To get it by running the trace's code in the sandbox:\n{command}{ending}"


def tasks_flag(recorded: Header) -> TasksFlag | None:
    """Give the flag that a trace needs if its input is an evaluation's task that cannot be made from its id alone."""
    if recorded.task_id is None or recorded.context.stored:
        return None
    task = TaskParams.from_id(recorded.task_id)
    if task is None or task.family not in FAMILIES:
        return TasksFlag("--tasks FILE", "FILE is the evaluation's task file.")
    with contextlib.suppress(ConfigError):  # The family needs a CSV.
        task_from_id(task.id)
        return None
    settings = f"size={format_size(task.size)}&split={task.split}&seed={task.seed}&count={task.index + 1}"
    source = shlex.quote(f"{task.family}?csv=FILE&{settings}")
    return TasksFlag(f"--tasks {source}", "FILE is the evaluation's CSV of labelled texts.", names_family=True)


def _argument(path: Path) -> str:
    """The path is relative because a page gets shared, and an absolute one may name its user."""
    relative = os.path.relpath(path) if path.is_absolute() else str(path)
    return shlex.quote(f"./{relative}" if relative.startswith("-") else relative)
