"""One single-use episode: execute, observe, finish, score."""

import copy
import uuid
from dataclasses import dataclass, field
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.episode.answer_types import Answer, AnswerType
from rlmenv.episode.repl import CellOutcome, HostWrapper, ReplHandle, Submission
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import EpisodeError, FailureKind, InputError, WrongAnswerTypeError
from rlmenv.failures import Failure, Outages
from rlmenv.options import Amount, check
from rlmenv.rubrics import Rubric, Score
from rlmenv.rubrics.scoring import explain
from rlmenv.text import one_line
from rlmenv.trace.events import CellFinished, CellStarted, EventSink, StepFinished, discard
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, REPLState, StopReason


@dataclass(frozen=True)
class Task:
    """A question about a context. Of its fields, only `context` ever enters the sandbox.

    `preview` is for a child: it is the start of what its parent's cell asked.
    """

    context: Any = field(repr=False)
    prompt: str | None = None
    expected_answer: Any = field(default=None, repr=False)
    answer_type: AnswerType | None = None
    preview: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str | None):
            raise InputError(f"task_prompt must be text, not a {type(self.prompt).__name__}. The data is `context`.")
        if self.answer_type is not None and self.expected_answer is not None:
            object.__setattr__(self, "expected_answer", self.answer_type.as_expected(self.expected_answer))


@dataclass(frozen=True)
class Ending:
    """The reward of an episode that has ended, if that reward counts. Nothing else decides this.

    Attributes:
        reward: The last step's reward. It is `None` after an outage, and if the rubric had nothing to score against.
        outage: The failure of the infrastructure that took the reward away, if one did.
    """

    reward: float | None = None
    outage: Failure | None = None

    @classmethod
    def of(cls, last: REPLObservation) -> "Ending":
        """Read the ending from an episode's last observation, which may have come from a server."""
        metadata = last.metadata
        if cause := metadata.get("outage"):
            return cls(None, Failure(FailureKind(metadata.get("outage_kind", "unknown")), cause))
        if failed := metadata.get("failed_scores"):
            name, reason = next(iter(failed.items()))
            return cls(None, Failure(FailureKind.RUBRIC, f"The rubric's component {name} failed: {reason}"))
        return cls(None if "unscored" in metadata else last.reward)


class Episode:
    """One attempt at a task, as a series of steps. Asking, serving, evaluating and training all step this.

    The episode scores with its own clone of `rubric`, and reports the first of `outages` in its observations. Whoever
    opened `repl` closes it.

    Attributes:
        score: The last step's score.
        ending: The reward that counts, once the last step has been scored.
        is_scoring: Whether the rubric is running, or raised when it last ran.
    """

    def __init__(
        self,
        repl: ReplHandle,
        task: Task,
        *,
        max_steps: int,
        subcalls: SubcallHandler | None = None,
        outages: Outages | None = None,
        rubric: Rubric | None = None,
        emit: EventSink = discard,
        episode_id: str | None = None,
        wrap_host: HostWrapper | None = None,
    ) -> None:
        self.repl = repl
        self.task = task
        self.max_steps = max_steps
        self.episode_id = episode_id or str(uuid.uuid4())
        self.rubric = None if rubric is None else rubric.clone()
        self.steps = 0
        self.answer: Answer | None = None
        self.stop_reason: StopReason | None = None
        self.score: Score | None = None
        self.ending: Ending | None = None
        self.is_scoring = False
        self._subcalls = subcalls
        self._outages = outages or Outages()
        self._emit = emit
        self._wrap_host = wrap_host
        self._cells_begun = 0
        self._execution_time = 0.0
        self._busy = False
        if self.rubric is not None:
            self.rubric.reset()
            self.rubric.set_expected(task.expected_answer)
        repl.begin_question(typed=task.answer_type is not None)

    def first_observation(self) -> REPLObservation:
        """Give the observation that poses the task."""
        shape = self.repl.shape
        lines = [f"The REPL is ready. `context` is a {shape.type_name} of {shape.length:,} characters."]
        lines += [f"Task: {self.task.prompt}"] if self.task.prompt else []
        lines += [self.task.answer_type.instruction()] if self.task.answer_type else []
        lines += [f"Tool: {tool.description}" for tool in self.repl.options.tools]
        lines.append("Call FINAL(value) to give your answer.")
        return self._observe(CodeBlockResult(stdout="\n".join(lines)))

    async def step(
        self, action: REPLAction, *, timeout_s: float | None = None, cell_id: str | None = None, forced: bool = False
    ) -> REPLObservation:
        """Run one action. `forced` marks an answer that was demanded after the turns ran out."""
        self._require_idle()
        check("timeout_s", timeout_s, Amount | None)
        self._busy = True
        self._cells_begun += 1  # Not `steps`: a step that was cancelled has used its id.
        try:
            cell = cell_id or f"{self.episode_id}.c{self._cells_begun}"
            outcome = await self._execute(action, timeout_s, cell)
            self.steps += 1
            if self.answer is not None:
                self.stop_reason = StopReason.FORCED if forced else StopReason.FINAL
            elif self.steps >= self.max_steps:
                self.stop_reason = StopReason.MAX_ITERATIONS
            if self.steps >= self.max_steps:
                separator = "\n" if outcome.result.stdout[-1:] not in ("", "\n") else ""
                outcome.result.stdout += f"{separator}Maximum iterations ({self.max_steps}) reached.\n"
            return await self._scored(cell, action, outcome)
        finally:
            self._busy = False

    async def give_up(self, reason: StopReason) -> REPLObservation:
        """End with no answer, and score that."""
        self._require_idle()
        self.stop_reason = reason
        return await self._scored(f"{self.episode_id}.end", REPLAction(), CellOutcome())

    async def fork(self, subcalls: SubcallHandler | None, outages: Outages | None) -> "Episode":
        """Make a branch with its own variables, counters and rubric state."""
        self._require_idle()
        self._busy = True
        try:
            branch = copy.copy(self)
            branch.rubric = None if self.rubric is None else self.rubric.clone()
            branch.repl = await self.repl.fork()
        finally:
            self._busy = False
        branch.episode_id, branch._busy = str(uuid.uuid4()), False
        branch._subcalls, branch._outages = subcalls, outages or Outages()
        return branch

    def state(self) -> REPLState:
        """Describe the episode so far."""
        return REPLState(
            episode_id=self.episode_id,
            step_count=self.steps,
            context=self.task.context,
            task_prompt=self.task.prompt,
            iteration=self.steps,
            max_iterations=self.max_steps,
            namespace_keys=self.repl.names,
            final_answer=self.answer.text if self.answer else None,
            total_execution_time=self._execution_time,
        )

    def _require_idle(self) -> None:
        if self.stop_reason is not None:
            raise EpisodeError(f"This episode has ended ({self.stop_reason}). Call reset() to start another.")
        if self._busy:
            raise EpisodeError("This episode is still running a step. Wait for it, or fork() before stepping.")

    async def _execute(self, action: REPLAction, timeout_s: float | None, cell: str) -> CellOutcome:
        parent, outcome = cell.rpartition(".")[0], CellOutcome()
        if action.code:
            self._emit(CellStarted(id=cell, parent=parent, code=action.code))
            outcome = await self.repl.run(
                cell, action.code, self._subcalls, emit=self._emit, timeout_s=timeout_s, wrap_host=self._wrap_host
            )
            self._execution_time += outcome.result.execution_time
        if action.is_final and (action.final_answer is not None or outcome.submission is None):
            outcome.submission = Submission(action.final_answer or "")
        if outcome.submission is not None:
            await self._accept(outcome.submission, outcome)
        if action.code:
            result = outcome.result
            self._emit(
                CellFinished(
                    id=cell,
                    parent=parent,
                    stdout=result.stdout,
                    stderr=result.stderr,
                    success=result.success,
                    duration_s=result.execution_time,
                    exception=result.exception,
                    failure=outcome.failure,
                )
            )
        return outcome

    async def _accept(self, submission: Submission, outcome: CellOutcome) -> None:
        """Take a submission as the answer, or fail the cell if it has the wrong type."""
        if self.task.answer_type is None:
            self.answer = Answer(submission.text, submission.text)
            return
        try:  # On a thread, because a user's model may have validators of its own.
            self.answer = await in_thread(self.task.answer_type.parse, submission.text, submission.as_json)
        except WrongAnswerTypeError as refusal:
            result, outcome.failure = outcome.result, outcome.failure or FailureKind.WRONG_TYPE
            result.success, result.exception = False, result.exception or str(refusal)
            result.stderr += f"{refusal}\n"

    async def _scored(self, cell: str, action: REPLAction, outcome: CellOutcome) -> REPLObservation:
        observation, self.score = self._observe(outcome.result), None
        try:
            if self.rubric is not None:
                self.is_scoring = True
                observation.reward, self.score = await explain(self.rubric, action, observation)
                self.is_scoring = False
                observation.metadata.update(self.score.as_metadata())
        except Exception as error:
            if self.answer is not None:
                error.add_note(f"The answer that could not be scored: {self.answer.text[:2000]!r}")
            raise
        finally:  # A step that could not be scored is reported too, so that it can be scored later.
            self._report_step(cell, action, outcome)
        if outage := self._outages.first:
            observation.metadata.update(outage=one_line(outage.message, 400), outage_kind=outage.kind.value)
        if observation.done and self.rubric is not None:
            self.ending = Ending.of(observation)
        return observation

    def _report_step(self, cell: str, action: REPLAction, outcome: CellOutcome) -> None:
        self._emit(
            StepFinished(
                id=cell,
                parent=cell.rpartition(".")[0],
                stated=action.final_answer,
                submitted=outcome.submission.text if outcome.submission else None,
                answer=self.answer.text if self.answer else None,
                stop_reason=self.stop_reason,
                exception=outcome.result.exception,
                variables={name: value for name, value in outcome.result.locals_snapshot.items() if name != "context"},
                reward=self.score.value if self.score else None,
                score=self.score.to_dict() if self.score else None,
                failure=outcome.failure,
            )
        )

    def _observe(self, result: CodeBlockResult) -> REPLObservation:
        return REPLObservation(
            result=result,
            context_preview=self.repl.shape.preview or None,
            context_length=self.repl.shape.length,
            available_variables=self.repl.names,
            iteration=self.steps,
            max_iterations=self.max_steps,
            done=self.stop_reason is not None,
            reward=0.0,
            metadata=step_metadata(self.task.prompt, self.answer.text if self.answer else None, self.stop_reason),
        )


def step_metadata(task_prompt: str | None, answer: str | None, stop_reason: StopReason | None) -> dict[str, Any]:
    """Give the metadata that a rubric finds in a step's observation."""
    reason = stop_reason.value if stop_reason else None
    return {"task_prompt": task_prompt, "final_answer": answer, "stop_reason": reason, "scores": {}}
