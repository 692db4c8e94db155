"""One single-use episode: execute, observe, finish, score."""

import copy
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.episode.answer_types import Answer, AnswerType
from rlmenv.episode.citations import Citations
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS
from rlmenv.episode.repl import CellOutcome, HostWrapper, ReplHandle, Submission
from rlmenv.episode.scorer import Scorer
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import EpisodeError, FailureKind, InputError, WrongAnswerTypeError
from rlmenv.failures import Failure, Outages
from rlmenv.options import Amount, check
from rlmenv.rubrics import Rubric, Score, TaskInfo
from rlmenv.text import one_line
from rlmenv.trace.events import CellFinished, CellStarted, EventSink, StepFinished, discard
from rlmenv.types import CodeBlockResult, Evidence, REPLAction, REPLObservation, REPLState, StopReason, Usage


@dataclass(frozen=True)
class Task:
    """A question about a context. Of its fields, only `context` ever enters the sandbox.

    `preview` is for a child: it is the start of what its parent's cell asked. `metadata`, `id` and `metric` are for the
    rubric alone. `context_name` is what the model is told the input is called.
    """

    context: Any = field(repr=False)
    prompt: str | None = None
    expected_answer: Any = field(default=None, repr=False)
    answer_type: AnswerType | None = None
    preview: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    id: str | None = None
    metric: str | None = None
    context_name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str | None):
            raise InputError(f"task_prompt must be text, not a {type(self.prompt).__name__}. The data is `context`.")
        if not isinstance(self.metadata, Mapping):
            raise InputError(f"task_metadata must be a dict, not a {type(self.metadata).__name__}.")
        if self.answer_type is not None and self.expected_answer is not None:
            object.__setattr__(self, "expected_answer", self.answer_type.as_expected(self.expected_answer))

    def info(self) -> TaskInfo:
        """Give what the rubric is told of the task."""
        return TaskInfo(self.prompt, self.expected_answer, self.metadata, self.id, self.metric)


@dataclass(frozen=True)
class Ending:
    """The reward of an episode that has ended, if that reward counts. Nothing else decides this.

    Attributes:
        reward: The last step's reward. It is `None` after an outage, and if the rubric had nothing to score against.
        outage: The failure of the infrastructure that took the reward away, if one did.
        total_reward: The sum of all the steps' rewards. It is `None` when `reward` is.
        forfeit: Why the rubric could not score the last step, if that counted as the policy's failure.
    """

    reward: float | None = None
    outage: Failure | None = None
    total_reward: float | None = None
    forfeit: str | None = None

    @classmethod
    def of(cls, last: REPLObservation) -> "Ending":
        """Read the ending from an episode's last observation, which may have come from a server."""
        metadata = last.metadata
        if cause := metadata.get("outage"):
            return cls(None, Failure(FailureKind(metadata.get("outage_kind", "unknown")), cause))
        if failed := metadata.get("failed_scores"):  # A first-release server gives no outage for these.
            name, reason = next(iter(failed.items()))
            return cls(None, Failure(FailureKind.RUBRIC, f"The rubric's component {name} failed: {reason}"))
        if "unscored" in metadata:
            return cls()
        return cls(last.reward, None, metadata.get("total_reward"), metadata.get("forfeit"))


class Episode:
    """One attempt at a task, as a series of steps. Asking, serving, evaluating and training all step this.

    The episode scores with its own clone of `rubric`, and its observations report `usage_at(step_id)` and the first of
    `outages`. Whoever opened `repl` closes it.

    Attributes:
        max_iterations: The limit that observations show. An iteration is a step, or a turn if a run is playing.
        iteration: The iteration that observations show.
        citations: What its cells and their children have cited.
        score: The last step's score.
        ending: The reward that counts, once the last step has been scored.
        scoring_since: When the rubric began to run, if it is running or raised when it last ran.
    """

    def __init__(
        self,
        repl: ReplHandle,
        task: Task,
        *,
        max_steps: int,
        max_iterations: int | None = None,
        subcalls: SubcallHandler | None = None,
        outages: Outages | None = None,
        usage_at: Callable[[str], Usage],
        rubric: Rubric | None = None,
        emit: EventSink = discard,
        episode_id: str | None = None,
        wrap_host: HostWrapper | None = None,
        citations: Citations | None = None,
    ) -> None:
        self.repl = repl
        self.task = task
        self.max_steps = max_steps
        self.max_iterations = max_iterations or max_steps
        self.episode_id = episode_id or str(uuid.uuid4())
        self.scorer = None if rubric is None else Scorer(rubric, task.info())
        self.citations = citations or Citations(task.context, task.context_name)
        self.steps = self.iteration = 0
        self.answer: Answer | None = None
        self.stop_reason: StopReason | None = None
        self.score: Score | None = None
        self.ending: Ending | None = None
        self.scoring_since: float | None = None
        self._usage_at = usage_at
        self._subcalls = subcalls
        self._outages = outages or Outages()
        self._emit = emit
        self._wrap_host = wrap_host
        self._cells_begun = self._citations_reported = 0
        self._execution_time = 0.0
        self._busy = False
        repl.begin_question(typed=task.answer_type is not None)

    def first_observation(self) -> REPLObservation:
        """Give the observation that poses the task."""
        shape = self.repl.shape
        lines = [f"The REPL is ready. `context` is a {shape.type_name} of {shape.length:,} characters."]
        lines += [f"Task: {self.task.prompt}"] if self.task.prompt else []
        lines += [self.task.answer_type.instruction()] if self.task.answer_type else []
        lines += [f"Tool: {tool.description}" for tool in self.repl.options.tools]
        lines.append("Call FINAL(value) to give your answer.")
        return self._observe(CodeBlockResult(stdout="\n".join(lines)), Usage())

    @property
    def has_acted(self) -> bool:
        """Whether any step has begun."""
        return self._cells_begun > 0

    async def step(
        self,
        action: REPLAction,
        *,
        timeout_s: float | None = None,
        cell_id: str | None = None,
        turn: int | None = None,
        forced: bool = False,
    ) -> REPLObservation:
        """Run one action, which is part of a run's `turn`. `forced` marks an answer demanded after the last turn."""
        self.require_idle()
        check("timeout_s", timeout_s, Amount | None)
        self._busy = True
        self._cells_begun += 1  # Not `steps`: a step that was cancelled has used its id.
        try:
            cell = cell_id or f"{self.episode_id}.c{self._cells_begun}"
            outcome = await self._execute(action, timeout_s, cell)
            self.steps += 1
            self.iteration = min(turn or self.steps, self.max_iterations)
            if self.answer is not None:
                self.stop_reason = StopReason.FORCED if forced else StopReason.FINAL
            elif outcome.failure is FailureKind.SANDBOX_LOST:
                self.stop_reason = StopReason.SANDBOX_LOST
            elif self.steps >= self.max_steps:
                self.stop_reason = StopReason.MAX_ITERATIONS
            if self.steps >= self.max_steps:
                separator = "\n" if outcome.result.stdout[-1:] not in ("", "\n") else ""
                outcome.result.stdout += f"{separator}Maximum iterations ({self.max_steps}) reached.\n"
            return await self._scored(cell, action, outcome)
        finally:
            self._busy = False

    async def give_up(self, reason: StopReason, turn: int) -> REPLObservation:
        """End with no answer, and score that. An answer whose scoring was interrupted is dropped."""
        self.stop_reason, self.answer, self.iteration = reason, None, min(turn, self.max_iterations)
        return await self._scored(f"{self.episode_id}.end", REPLAction(), CellOutcome())

    async def fork(
        self,
        subcalls: SubcallHandler | None,
        outages: Outages | None,
        usage_at: Callable[[str], Usage],
        citations: Citations | None,
    ) -> "Episode":
        """Make a branch with its own variables, counters and rubric state."""
        self.require_idle()
        self._busy = True
        try:
            branch = copy.copy(self)
            branch.scorer = self.scorer and self.scorer.fork()
            branch.repl = await self.repl.fork()
        finally:
            self._busy = False
        branch.episode_id, branch._busy = str(uuid.uuid4()), False
        branch._subcalls, branch._outages, branch._usage_at = subcalls, outages or Outages(), usage_at
        branch.citations = citations or self.citations.branch()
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

    def require_idle(self) -> None:
        """Raise `EpisodeError` if the episode has ended, or is in the middle of a step."""
        if self.stop_reason is not None:
            raise EpisodeError(f"This episode has ended ({self.stop_reason}). Call reset() to start another.")
        if self._busy:
            raise EpisodeError("This episode is still running a step. Wait for it, or fork() before stepping.")

    async def _execute(self, action: REPLAction, timeout_s: float | None, cell: str) -> CellOutcome:
        parent, outcome = cell.rpartition(".")[0], CellOutcome()
        if action.code:
            self._emit(CellStarted(id=cell, parent=parent, code=action.code))
            outcome = await self.repl.run(
                cell,
                action.code,
                self._subcalls,
                citations=self.citations,
                emit=self._emit,
                timeout_s=timeout_s,
                wrap_host=self._wrap_host,
            )
            self._execution_time += outcome.result.execution_time
        is_stated = action.is_final and (action.final_answer is not None or outcome.submission is None)
        if is_stated and outcome.failure is not FailureKind.SANDBOX_LOST:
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
        """Take a submission as the answer, or fail the cell if it is too long or has the wrong type."""
        try:
            self.answer = await self._as_answer(submission)
        except WrongAnswerTypeError as refusal:
            result, outcome.failure = outcome.result, outcome.failure or FailureKind.WRONG_TYPE
            result.success, result.exception = False, result.exception or str(refusal)
            result.stderr += f"{refusal}\n"

    async def _as_answer(self, submission: Submission) -> Answer:
        if (length := max(len(submission.text), len(submission.as_json or ""))) > MAX_ANSWER_CHARACTERS:
            raise WrongAnswerTypeError(f"An answer may have {MAX_ANSWER_CHARACTERS:,} characters, not {length:,}.")
        if self.task.answer_type is None:
            return Answer(submission.text, submission.text)
        # On a thread, because a user's model may have validators of its own.
        return await in_thread(self.task.answer_type.parse, submission.text, submission.as_json)

    async def _scored(self, cell: str, action: REPLAction, outcome: CellOutcome) -> REPLObservation:
        usage = self._usage_at(cell)
        observation, self.score = self._observe(outcome.result, usage), None
        try:
            if self.scorer is not None:
                self.scoring_since = time.monotonic()
                self.score = await self.scorer.score(action, observation)
                self.scoring_since = None
        except Exception as error:
            if self.answer is not None:
                error.add_note(f"The answer that could not be scored: {self.answer.text[:2000]!r}")
            raise
        finally:  # A step that could not be scored is reported too, so that it can be scored later.
            self._report_step(cell, action, outcome, usage)
        if outage := self._outages.first or (self.scorer and self.scorer.outage):
            observation.metadata.update(outage=one_line(outage.message, 400), outage_kind=outage.kind.value)
        if observation.done and self.scorer is not None:
            self.ending = Ending.of(observation)
        return observation

    def _report_step(self, cell: str, action: REPLAction, outcome: CellOutcome, usage: Usage) -> None:
        cited = tuple(self.citations.found[self._citations_reported :])
        self._citations_reported += len(cited)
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
                iteration=self.iteration,
                usage=usage,
                evidence=cited,
            )
        )

    def _observe(self, result: CodeBlockResult, usage: Usage) -> REPLObservation:
        answer = self.answer.text if self.answer else None
        return REPLObservation(
            result=result,
            context_preview=self.repl.shape.preview or None,
            context_length=self.repl.shape.length,
            available_variables=self.repl.names,
            iteration=self.iteration,
            max_iterations=self.max_iterations,
            done=self.stop_reason is not None,
            reward=0.0,
            metadata=step_metadata(self.task.prompt, answer, self.stop_reason, usage, self.citations.found),
        )


def step_metadata(
    task_prompt: str | None, answer: str | None, stop_reason: StopReason | None, usage: Usage, cited: Sequence[Evidence]
) -> dict[str, Any]:
    """Give the metadata that a rubric finds in a step's observation."""
    reason = stop_reason.value if stop_reason else None
    return {
        "task_prompt": task_prompt,
        "final_answer": answer,
        "stop_reason": reason,
        "usage": usage.to_dict(),
        "scores": {},
        **({"evidence": [asdict(each) for each in cited]} if cited else {}),
    }
