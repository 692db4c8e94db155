"""Score a trace's recorded steps with another rubric. No code runs, and the input is not needed."""

import os
from dataclasses import dataclass, replace
from typing import Any

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.episode import Ending, step_metadata
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.episode.scorer import Scorer
from rlmenv.errors import FailureKind, InputError
from rlmenv.options import with_options
from rlmenv.replay.header import Header, default_rubric, recorded_task
from rlmenv.replay.recording import Recording
from rlmenv.replay.steps import Step, steps_by_run
from rlmenv.rlm.scope import RunOptions
from rlmenv.rubrics import Score, as_rubric
from rlmenv.trace.events import RunStarted, place_of
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.types import CodeBlockResult, Evidence, REPLAction, REPLObservation, StopReason, Usage


@dataclass(frozen=True)
class Rescored:
    """The result of scoring a recorded run again.

    Attributes:
        score: The last step's score, or `None` if the run was stopped midway.
        steps: Each step's score, in order.
        outage: The failure that leaves the run with no reward: one that a sub-call met, or a failed component.
        total_reward: The sum of the steps' rewards. It is `None` when `reward` is.
    """

    score: Score | None
    steps: list[Score]
    outage: str | None = None
    total_reward: float | None = None

    @property
    def reward(self) -> float | None:
        """The reward, as `RLMRunResult.reward` would have it."""
        return self.score.value if self.score and self.outage is None else None


def rescore_trace(
    trace: str | os.PathLike[str] | Trace, rubric: Any = None, *, expected_answer: Any = None, question: int = -1
) -> Rescored:
    """Score one question of `trace` step by step, as a run with `rubric` would have.

    With no `rubric`, the task's own metric scores it. `expected_answer` replaces the recorded one. `question` is an
    index into a conversation's questions.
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
    task = recorded_task(opened, run)
    if expected_answer is not None:
        task = replace(task, expected_answer=expected_answer)
    scorer = Scorer(default_rubric(task) if rubric is None else as_rubric(rubric), task)
    max_iterations = with_options(RunOptions(), recorded.safe_options()).max_iterations
    helpers = ["context", *HELPER_NAMES, *recorded.tools]

    steps, spent = steps_by_run(opened.events).get(run.id, []), opened.usage_of(run.id)
    if len(steps) > 1 and steps[-1].outcome.stop_reason is StopReason.TIMEOUT and steps[-2].outcome.score is None:
        del steps[-2]  # The deadline fell while it was being scored.
    scores, observation = [], REPLObservation()
    cited: list[Evidence] = []
    for step in steps:
        cited += step.outcome.evidence
        stated = step.outcome.stated
        action = REPLAction(code=step.code, is_final=stated is not None, final_answer=stated)
        observation = _observation(run, step, max_iterations, spent, helpers, cited)
        scores.append(await scorer.score(action, observation))
    if not observation.done:
        return Rescored(None, scores)
    if outage := _recorded_outage(opened, run.id) or (scorer.outage and scorer.outage.message):
        return Rescored(scores[-1], scores, outage)
    return Rescored(scores[-1], scores, None, Ending.of(observation).total_reward)


def _recorded_outage(trace: Trace, run: str) -> str | None:
    """Give the outage that a run's sub-calls met. Its own rubric's failure does not count, as another is scoring."""
    ending = trace.ending(run)
    if ending is not None and ending.stop_reason is not StopReason.ERROR and ending.failure is not FailureKind.RUBRIC:
        return ending.outage
    outage = Recording(trace.events).outage_in(run)
    return outage.message if outage else None


def _observation(
    run: RunStarted, step: Step, max_iterations: int, spent: Usage, helpers: list[str], cited: list[Evidence]
) -> REPLObservation:
    outcome = step.outcome
    # The first release recorded no iteration or usage for a step. `spent` is the whole run's.
    turn = min(place_of(step.id)[1][0] or max_iterations, max_iterations)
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
        iteration=turn if outcome.iteration is None else outcome.iteration,
        max_iterations=max_iterations,
        done=outcome.stop_reason is not None,
        reward=0.0,
        metadata=step_metadata(run.task_prompt, outcome.answer, outcome.stop_reason, outcome.usage or spent, cited),
    )
