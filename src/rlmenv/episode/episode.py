"""One single-use episode: execute, observe, finish, score."""

import copy
import uuid
from typing import Any

from rlmenv.checks import require_amount
from rlmenv.concurrency import in_thread
from rlmenv.episode.cells import Cells, Submission
from rlmenv.episode.schema import Answer, WrongAnswerTypeError
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.task import Task
from rlmenv.errors import EpisodeError
from rlmenv.rubrics import Rubric, Score
from rlmenv.rubrics.evaluation import explain
from rlmenv.trace.events import CellFinished, CellStarted, EventSink, StepFinished, discard
from rlmenv.trace.recall import Recall
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, REPLState, StopReason


class Episode:
    """Asking, serving, evaluating and training all step this, so a reward is the same number everywhere.

    The episode scores with its own clone of `rubric`. Whoever opened `cells` closes them.
    """

    def __init__(
        self,
        cells: Cells,
        task: Task,
        *,
        max_steps: int,
        subcalls: SubcallHandler | None = None,
        rubric: Rubric | None = None,
        emit: EventSink = discard,
        episode_id: str | None = None,
        recall: Recall | None = None,
    ) -> None:
        self.cells = cells
        self.task = task
        self.max_steps = max_steps
        self.episode_id = episode_id or str(uuid.uuid4())
        self.rubric = None if rubric is None else rubric.clone()
        self.steps = 0
        self.answer: Answer | None = None
        self.stop_reason: StopReason | None = None
        self.score: Score | None = None
        self._subcalls = subcalls
        self._emit = emit
        self._recall = recall
        self._execution_time = 0.0
        self._busy = False
        if self.rubric is not None:
            self.rubric.reset()
            self.rubric.set_expected(task.expected_answer)
        cells.begin_question(typed=task.answer_type is not None)

    def first_observation(self) -> REPLObservation:
        shape = self.cells.shape
        lines = [f"The REPL is ready. `context` is a {shape.type_name} of {shape.length:,} characters."]
        lines += [f"Task: {self.task.prompt}"] if self.task.prompt else []
        lines += [self.task.answer_type.instruction()] if self.task.answer_type else []
        lines += [f"Tool: {tool.description}" for tool in self.cells.options.tools]
        lines.append("Call FINAL(value) to give your answer.")
        return self._observe(CodeBlockResult(stdout="\n".join(lines)))

    async def step(
        self, action: REPLAction, *, timeout_s: float | None = None, cell_id: str | None = None, forced: bool = False
    ) -> REPLObservation:
        """Run one action. `forced` marks an answer that was demanded after the turns ran out."""
        self._require_idle()
        require_amount("timeout_s", timeout_s, optional=True)
        self._busy = True
        try:
            cell = cell_id or f"{self.episode_id}.c{self.steps + 1}"
            result, submission = await self._execute(action, timeout_s, cell)
            self.steps += 1
            if self.answer is not None:
                self.stop_reason = StopReason.FORCED if forced else StopReason.FINAL
            elif self.steps >= self.max_steps:
                self.stop_reason = StopReason.MAX_ITERATIONS
            if self.steps >= self.max_steps:
                separator = "\n" if result.stdout[-1:] not in ("", "\n") else ""
                result.stdout += f"{separator}Maximum iterations ({self.max_steps}) reached.\n"
            return await self._scored(cell, action, result, submission)
        finally:
            self._busy = False

    async def give_up(self, reason: StopReason) -> REPLObservation:
        """End with no answer, and score that."""
        self._require_idle()
        self.stop_reason = reason
        return await self._scored(f"{self.episode_id}.end", REPLAction(), CodeBlockResult(), None)

    async def fork(self, subcalls: SubcallHandler | None) -> "Episode":
        """A branch with its own variables, counters and rubric state."""
        self._require_idle()
        self._busy = True
        try:
            branch = copy.copy(self)
            branch.rubric = None if self.rubric is None else self.rubric.clone()
            branch.cells = await self.cells.fork()
        finally:
            self._busy = False
        branch.episode_id, branch._subcalls, branch._busy = str(uuid.uuid4()), subcalls, False
        return branch

    def state(self) -> REPLState:
        return REPLState(
            episode_id=self.episode_id,
            step_count=self.steps,
            context=self.task.context,
            task_prompt=self.task.prompt,
            iteration=self.steps,
            max_iterations=self.max_steps,
            namespace_keys=self.cells.names,
            final_answer=self.answer.text if self.answer else None,
            total_execution_time=self._execution_time,
        )

    def _require_idle(self) -> None:
        if self.stop_reason is not None:
            raise EpisodeError(f"This episode has ended ({self.stop_reason}). Call reset() to start another.")
        if self._busy:
            raise EpisodeError("This episode is still running a step. Wait for it, or fork() before stepping.")

    async def _execute(
        self, action: REPLAction, timeout_s: float | None, cell: str
    ) -> tuple[CodeBlockResult, Submission | None]:
        parent = cell.rpartition(".")[0]
        is_reported = bool(action.code) and self._emit is not discard
        if is_reported:
            self._emit(CellStarted(id=cell, parent=parent, code=action.code))
        if action.code:
            result, submission = await self.cells.run(
                cell, action.code, self._subcalls, self._emit, timeout_s, self._recall
            )
            self._execution_time += result.execution_time
            if self._recall is not None:
                self._recall.require_rebuilt(cell, result.exception)
        else:
            result, submission = CodeBlockResult(), None
        if action.is_final and (action.final_answer is not None or submission is None):
            submission = Submission(action.final_answer or "")
        if submission is not None:
            await self._accept(submission, result)
        if is_reported:
            self._emit(
                CellFinished(
                    id=cell,
                    parent=parent,
                    stdout=result.stdout,
                    stderr=result.stderr,
                    success=result.success,
                    duration_s=result.execution_time,
                    dropped=tuple(self._recall.unclaimed(cell)) if self._recall else (),
                )
            )
        return result, submission

    async def _accept(self, submission: Submission, result: CodeBlockResult) -> None:
        if self.task.answer_type is None:
            self.answer = Answer(submission.text, submission.text)
            return
        try:  # On a thread, because a user's model may have validators of its own.
            self.answer = await in_thread(self.task.answer_type.parse, submission.text, submission.as_json)
        except WrongAnswerTypeError as refusal:
            result.success, result.exception = False, result.exception or str(refusal)
            result.stderr += f"{refusal}\n"

    async def _scored(
        self, cell: str, action: REPLAction, result: CodeBlockResult, submission: Submission | None
    ) -> REPLObservation:
        observation, score = self._observe(result), None
        try:
            if self.rubric is not None:
                observation.reward, score = await explain(self.rubric, action, observation)
                self.score = score
                observation.metadata.update(score.as_metadata())
        except Exception as error:
            if self.answer is not None:
                error.add_note(f"The answer that could not be scored: {self.answer.text[:2000]!r}")
            raise
        finally:  # A step that could not be scored is reported too, so that it can be scored later.
            if self._emit is not discard:
                self._report_step(cell, action, result, submission, score)
        return observation

    def _report_step(
        self, cell: str, action: REPLAction, result: CodeBlockResult, submission: Submission | None, score: Score | None
    ) -> None:
        self._emit(
            StepFinished(
                id=cell,
                parent=cell.rpartition(".")[0],
                stated=action.final_answer,
                submitted=submission.text if submission else None,
                answer=self.answer.text if self.answer else None,
                stop_reason=self.stop_reason,
                exception=result.exception,
                variables={name: value for name, value in result.locals_snapshot.items() if name != "context"},
                reward=score.value if score else None,
                score=score.to_dict() if score else None,
            )
        )

    def _observe(self, result: CodeBlockResult) -> REPLObservation:
        metadata: dict[str, Any] = {
            "task_prompt": self.task.prompt,
            "final_answer": self.answer and self.answer.text,
            "stop_reason": self.stop_reason and self.stop_reason.value,
            "scores": {},
        }
        return REPLObservation(
            result=result,
            context_preview=self.cells.shape.preview or None,
            context_length=self.cells.shape.length,
            available_variables=self.cells.names,
            iteration=self.steps,
            max_iterations=self.max_steps,
            done=self.stop_reason is not None,
            reward=0.0,
            metadata=metadata,
        )
