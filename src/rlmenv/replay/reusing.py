"""Reuse a trace's code on another input: its working cells become a first turn that costs nothing.

The run is then an ordinary one, and so is its trace.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlmenv.errors import FailureKind
from rlmenv.replay.header import Header
from rlmenv.replay.rewriting import rewrite_for_reuse
from rlmenv.replay.steps import Step, steps_by_run
from rlmenv.rlm.loop import ReplLoop, pose_question, take_given_turn
from rlmenv.rlm.run import Run
from rlmenv.trace.reader import Trace

_OPENING = (
    "This code answered the same question about an earlier input, so any fact that is written into it may be out of "
    "date. I will run it on this input, check that its output makes sense, and answer from that output alone."
)
_FAILED_LINE = re.compile(r'File "<cell \d+>", line (\d+), in <module>')


@dataclass(frozen=True)
class ReusingLoop:
    """The REPL loop, with `cells` in place of the model's first turn."""

    cells: list[str]
    runs_code = True

    async def __call__(self, run: Run) -> str:
        progress = await pose_question(run)
        if self.cells:
            blocks = (f"```repl\n{cell}\n```" for cell in self.cells)
            await take_given_turn(run, progress, "\n".join([_OPENING, *blocks]))
        return await ReplLoop(progress)(run)


def reusable_cells(trace: Trace, file: str | None) -> list[str]:
    """Give the code that worked in all of a trace's questions. `file` is the new input's name, if it is one file."""
    steps, recorded = steps_by_run(trace.events), Header.of(trace)
    cells = [list(_working_statements(step)) for run in trace.questions for step in steps.get(run.id, [])]
    former = recorded.workspace and recorded.workspace.key
    return rewrite_for_reuse(cells, recorded.tools, (former, file) if former and file else None)


def _working_statements(step: Step) -> Iterator[ast.stmt]:
    """Yield a cell's statements. Of one that raised, later cells may need those before the failure, such as imports."""
    try:
        statements = ast.parse(step.code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    if step.success or step.outcome.failure is FailureKind.WRONG_TYPE:
        yield from statements
    elif step.outcome.failure is FailureKind.EXCEPTION and (lines := _FAILED_LINE.findall(step.stderr)):
        yield from (statement for statement in statements if (statement.end_lineno or 0) < int(lines[-1]))
