"""Score a trace's recorded steps with another rubric. No code runs, and the input is not needed."""

import os
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.episode import Ending, step_metadata
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.errors import FailureKind, InputError
from rlmenv.options import with_options
from rlmenv.replay.header import Header
from rlmenv.replay.recording import Recording
from rlmenv.replay.steps import Step, steps_by_run
from rlmenv.rlm.scope import RunOptions
from rlmenv.rubrics import REPLRubric, Score, as_rubric
from rlmenv.rubrics.scoring import explain
from rlmenv.trace.events import RunStarted
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, StopReason, Usage


@dataclass(frozen=True)
class Rescored:
    """The result of scoring a recorded run again.

    Attributes:
        score: The last step's score, or `None` if the run was stopped midway.
        steps: Each step's score, in order.
        outage: The failure that leaves the run with no reward: one that a sub-call met, or a failed component.
    """

    score: Score | None
    steps: list[Score]
    outage: str | None = None

    @property
    def reward(self) -> float | None:
        """The reward, as `RLMRunResult.reward` would have it."""
        return self.score.value if self.score and self.outage is None else None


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
    """Score a trace as `rescore_trace` does, for async callers."""
    opened = await in_thread(as_trace, trace)
    recorded, questions = Header.of(opened), opened.questions
    if not -len(questions) <= question < len(questions):
        raise InputError(f"question must be an index into the trace's {len(questions)} questions, not {question}.")
    run = questions[question]
    rubric = as_rubric(REPLRubric() if rubric is None else rubric).clone()
    rubric.reset()
    rubric.set_expected(run.expected_answer if expected_answer is None else expected_answer)
    max_steps = with_options(RunOptions(), recorded.safe_options()).max_steps
    helpers = ["context", *HELPER_NAMES, *recorded.tools]

    scores, taken, observation = [], 0, REPLObservation()
    for step in steps_by_run(opened.events).get(run.id, []):
        stated = step.outcome.stated
        action = REPLAction(code=step.code, is_final=stated is not None, final_answer=stated)
        taken += bool(step.code or action.is_final)
        observation = _observation(run, step, taken, max_steps, helpers)
        scores.append((await explain(rubric, action, observation))[1])
    if not observation.done:
        return Rescored(None, scores)
    observation.metadata.update(scores[-1].as_metadata())
    outage = Ending.of(observation).outage
    return Rescored(scores[-1], scores, _recorded_outage(opened, run.id) or (outage.message if outage else None))


def _recorded_outage(trace: Trace, run: str) -> str | None:
    """Give the outage that a run's sub-calls met. Its own rubric's failure does not count, as another is scoring."""
    ending = trace.ending(run)
    if ending is not None and ending.stop_reason is not StopReason.ERROR and ending.failure is not FailureKind.RUBRIC:
        return ending.outage
    outage = Recording(trace.events).outage_in(run)
    return outage.message if outage else None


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
        metadata=step_metadata(run.task_prompt, outcome.answer, outcome.stop_reason, outcome.usage or Usage()),
    )
