"""Score a trace's recorded steps with another rubric. No code runs, and the input is not needed."""

import os
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.errors import InputError
from rlmenv.options import with_options
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.recorded import Recorded
from rlmenv.rubrics import REPLRubric, Score, as_rubric
from rlmenv.rubrics.evaluation import explain
from rlmenv.trace.events import RunStarted
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.trace.steps import Step, steps_by_run
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation


@dataclass(frozen=True)
class Rescored:
    """`steps` has each step's score in order. `score` is the last one's, or `None` if the run was stopped midway."""

    score: Score | None
    steps: list[Score]

    @property
    def reward(self) -> float | None:
        """The value of `score`, as `RLMRunResult.reward` would have it."""
        return self.score.value if self.score else None


def rescore_trace(
    trace: str | os.PathLike[str] | Trace, rubric: Any = None, *, expected_answer: Any = None, question: int = -1
) -> Rescored:
    """Score one question of `trace` step by step, as a run with `rubric` would have.

    `expected_answer` replaces the recorded one. `question` is an index into a conversation's questions.
    """
    return run_blocking(rescore_trace_async(trace, rubric, expected_answer=expected_answer, question=question))


async def rescore_trace_async(
    trace: str | os.PathLike[str] | Trace, rubric: Any = None, *, expected_answer: Any = None, question: int = -1
) -> Rescored:
    """`rescore_trace`, for async callers."""
    opened = await in_thread(as_trace, trace)
    recorded, questions = Recorded.of(opened), opened.questions
    if not -len(questions) <= question < len(questions):
        raise InputError(f"question must be an index into the trace's {len(questions)} questions, not {question}.")
    run = questions[question]
    rubric = as_rubric(REPLRubric() if rubric is None else rubric).clone()
    rubric.reset()
    rubric.set_expected(run.expected_answer if expected_answer is None else expected_answer)
    max_steps = with_options(RunOptions(), recorded.safe_options()).max_cells + 1
    helpers = ["context", *HELPER_NAMES, *recorded.tools]

    scores, ended, taken = [], False, 0
    for step in steps_by_run(opened.events).get(run.id, []):
        stated = step.outcome.stated
        action = REPLAction(code=step.code, is_final=stated is not None, final_answer=stated)
        taken += bool(step.code or action.is_final)
        scores.append((await explain(rubric, action, _observation(run, step, taken, max_steps, helpers)))[1])
        ended = step.outcome.stop_reason is not None
    return Rescored(scores[-1] if ended else None, scores)


def _observation(run: RunStarted, step: Step, taken: int, max_steps: int, helpers: list[str]) -> REPLObservation:
    outcome = step.outcome
    return REPLObservation(
        result=CodeBlockResult(
            stdout=step.stdout,
            stderr=step.stderr,
            locals_snapshot=outcome.variables,
            execution_time=step.duration_s,
            success=step.success and outcome.exception is None,
            exception=outcome.exception,
        ),
        context_length=run.context_length,
        available_variables=[*helpers, *outcome.variables],
        iteration=taken,
        max_iterations=max_steps,
        done=outcome.stop_reason is not None,
        reward=0.0,
        metadata={
            "task_prompt": run.task_prompt,
            "final_answer": outcome.answer,
            "stop_reason": outcome.stop_reason and outcome.stop_reason.value,
            "scores": {},
        },
    )
