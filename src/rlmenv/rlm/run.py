"""`play`, the one function that plays a task and gives its result. Children are played by it too."""

import asyncio
import reprlib
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rlmenv.concurrency import in_thread
from rlmenv.episode.episode import Ending, Episode, Task
from rlmenv.episode.repl import ReplHandle
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import FailureKind, describe_with_notes
from rlmenv.failures import Failure
from rlmenv.rlm.history import History
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics import Rubric, Score
from rlmenv.trace.events import RunFinished, RunStarted
from rlmenv.types import Evidence, Message, StopReason, Usage

_LIMITS = {
    FailureKind.BUDGET: StopReason.BUDGET,
    FailureKind.CONTEXT_WINDOW: StopReason.CONTEXT_WINDOW,
    FailureKind.REFUSED: StopReason.REFUSED,
}
_COUNTED = ("evidence", "files", "undelivered")
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 80


@dataclass(frozen=True)
class ChildTrace:
    """A summary of one child run. The previews have up to 80 characters, and `error` says why it gave no answer."""

    depth: int
    duration_s: float
    prompt_preview: str
    result_preview: str | None
    error: str | None


@dataclass(repr=False)
class RLMRunResult:
    """The result of a run. Its reward counts if, and only if, `reward` is not `None`.

    Attributes:
        final_answer: The answer as text, or `None` if there is none; `error` then says why.
        messages: Every message of the run's own conversation, including any that were compacted away.
        iterations: Model turns taken, not counting a forced last one.
        depth: Where the run stood in its tree. The root is at 0.
        child_traces: Every descendant, in the order in which they ended.
        stop_reason: Why the run ended.
        usage: Calls, tokens and cost, descendants included.
        reward: The rubric's value for the last step. It is `None` after an outage, after a time-out that was not the
            policy's doing, and for an answer whose rubric needs an expected answer and was given none.
        output: The answer parsed as `output_type`, or the text again.
        score: The rubric's tree for the last step, which is there after an outage too.
        error: Why there is no answer.
        trace_path: The file in which the run was recorded, if it was.
        outage: The failure of the infrastructure that left the run with no reward, if one did.
        failure: The kind of `outage`, or else of `error`.
        exception: What ended a run as `error`, or as `refused` with no expected answer. `run` and `ask` raise it.
        total_reward: The sum of all the steps' rewards. It is `None` when `reward` is.
        judge_usage: What the rubric's judges spent, which is no part of `usage`.
        forfeit: Why the rubric could not score the last step, if that was the policy's doing and counted as a failure.
        evidence: The passages of the input that the run and its descendants cited, each of which was found there.
        files: Where the files that were written under `output/` are now.
        undelivered: Why any other entry of `output/` was not delivered, by its path there.
    """

    final_answer: str | None
    messages: list[Message]
    iterations: int
    depth: int
    child_traces: list[ChildTrace] = field(default_factory=list)
    stop_reason: StopReason = StopReason.FINAL
    usage: Usage = field(default_factory=Usage)
    reward: float | None = None
    output: Any = None
    score: Score | None = None
    error: str | None = None
    trace_path: Path | None = None
    outage: str | None = None
    failure: FailureKind | None = None
    exception: Exception | None = None
    total_reward: float | None = None
    judge_usage: Usage = field(default_factory=Usage)
    forfeit: str | None = None
    evidence: list[Evidence] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    undelivered: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        shown = {"final_answer": self.final_answer, "stop_reason": str(self.stop_reason), "iterations": self.iterations}
        shown |= {name: value for name in ("reward", "error", "outage") if (value := getattr(self, name)) is not None}
        parts = [f"{name}={_BRIEF.repr(value)}" for name, value in shown.items()]
        parts.append(f"usage=<{self.usage.calls:,} calls, {self.usage.total_tokens:,} tokens>")
        parts += [f"{name}=<{len(getattr(self, name)):,}>" for name in _COUNTED if getattr(self, name)]
        return f"RLMRunResult({', '.join(parts)})"


@dataclass
class Run:
    """A run in progress: an episode that a model is playing. `turns` counts the model's turns so far."""

    scope: Scope
    episode: Episode
    history: History
    turns: int = 0


class Strategy(Protocol):
    """A way to put a task to a model. `runs_code` says whether its REPL needs a process."""

    runs_code: bool

    async def __call__(self, run: Run) -> str:
        """Step the episode until it ends or no turn is left. Return what to say if there is no answer."""


async def play(
    scope: Scope,
    repl: ReplHandle,
    task: Task,
    strategy: Strategy,
    subcalls: SubcallHandler,
    *,
    history: History | None = None,
    rubric: Rubric | None = None,
    timeout_s: float | None = None,
) -> RLMRunResult:
    """Play `task` in `repl`. Every ending gives a result, even an exception, but a cancellation is raised."""
    episode = Episode(
        repl,
        task,
        max_steps=scope.options.max_steps,
        max_iterations=scope.options.max_iterations,
        subcalls=subcalls,
        outages=scope.outages,
        usage_at=scope.usage_at,
        rubric=rubric,
        emit=scope.emit,
        episode_id=scope.id,
        wrap_host=scope.wrap_host,
        citations=scope.citations,
    )
    run = Run(scope, episode, history or History())
    _report_start(run)
    return await play_on(run, strategy, timeout_s)


async def play_on(run: Run, strategy: Strategy, timeout_s: float | None = None) -> RLMRunResult:
    """Play a run that has begun, to its end."""
    scope, started = run.scope, time.monotonic()
    try:
        result = await _play_or_fail(run, strategy, timeout_s)
        if scope.workspace is not None:
            await in_thread(_deliver, run, result)
    except asyncio.CancelledError:
        result = _result(run, StopReason.CANCELLED, Failure(FailureKind.CANCELLED, "The run was cancelled."))
        _deliver(run, result)
        _report_end(scope, result, started)
        raise
    _report_end(scope, result, started)
    return result


async def _play_or_fail(run: Run, strategy: Strategy, timeout_s: float | None) -> RLMRunResult:
    try:
        return await _play_in_time(run, strategy, timeout_s)
    except Exception as error:
        failure = Failure.of(error)
        if run.episode.scoring_since is not None and not failure.kind.is_permanent:
            failure = Failure(FailureKind.RUBRIC, describe_with_notes(error), error)
        return _result(run, StopReason.ERROR, failure)


def _deliver(run: Run, result: RLMRunResult) -> None:
    """Hand over what the run wrote, however it ended. The root's result lists the whole tree's files."""
    workspace, output = run.scope.workspace, run.episode.repl.output
    if workspace is not None and (delivery := workspace.delivery) is not None and output is not None:
        strays = {} if run.scope.parent else output.strays()
        written = delivery.take(output.changes(run.scope.options.max_out_bytes) | strays)
        result.files = written if run.scope.parent else list(delivery.files)
        result.undelivered = {} if run.scope.parent else dict(delivery.undelivered)


def result_of_error(error: Exception, usage: Usage | None = None) -> RLMRunResult:
    """Give the result of a run that `error` kept from starting, or from being reported."""
    failure = Failure.of(error)
    return RLMRunResult(
        final_answer=None,
        messages=[],
        iterations=0,
        depth=0,
        stop_reason=StopReason.ERROR,
        usage=usage or Usage(),
        error=failure.message,
        outage=failure.message,
        failure=failure.kind,
        exception=error,
    )


async def _play_in_time(run: Run, strategy: Strategy, timeout_s: float | None) -> RLMRunResult:
    try:
        async with asyncio.timeout(timeout_s) as deadline:
            return await _play_within_limits(run, strategy)
    except TimeoutError:
        if timeout_s is None or not deadline.expired():
            raise
    if run.episode.scorer is not None and _policy_used_the_time(run, timeout_s):
        await run.episode.give_up(StopReason.TIMEOUT, run.turns)
    whose = "run" if run.scope.parent is None else "child"
    return _result(run, StopReason.TIMEOUT, Failure(FailureKind.TIMEOUT, f"{whose} timeout after {timeout_s:g} s"))


def _policy_used_the_time(run: Run, timeout_s: float) -> bool:
    """A policy chooses its cells, sub-calls and turns, but not that one model call or the rubric stalls.

    Where the deadline fell decides nothing, since a cell can sleep until just before it.
    """
    since = run.episode.scoring_since
    longest_wait_s = max(run.scope.caller.estimates.slowest_s, 0.0 if since is None else time.monotonic() - since)
    return run.episode.has_acted and longest_wait_s <= timeout_s / 2


async def _play_within_limits(run: Run, strategy: Strategy) -> RLMRunResult:
    """Reaching a limit with no answer is an ending like any other, so the rubric scores it."""
    episode = run.episode
    try:
        reason, problem = StopReason.MAX_ITERATIONS, Failure(FailureKind.NO_ANSWER, await strategy(run))
    except Exception as error:
        problem = Failure.of(error)
        if problem.kind not in _LIMITS or episode.scoring_since is not None:  # A judge's limit is not the run's.
            raise
        if problem.kind is FailureKind.REFUSED and not run.history.has_reply:
            raise  # The policy had no part in the first prompt.
        reason = _LIMITS[problem.kind]
    if episode.stop_reason is None:
        await episode.give_up(reason, run.turns)
    elif episode.stop_reason is StopReason.SANDBOX_LOST:
        problem = Failure(FailureKind.SANDBOX_LOST, "The model's code ended or froze its own sandbox.")
    return _result(run, episode.stop_reason or reason, None if episode.answer else problem)


def _result(run: Run, reason: StopReason, problem: Failure | None) -> RLMRunResult:
    """`problem` says why there is no answer."""
    scope, episode = run.scope, run.episode
    answer, score = (episode.answer, episode.score) if reason is episode.stop_reason else (None, None)
    if reason is StopReason.ERROR:
        ending = Ending(outage=problem)
    else:  # A run that was interrupted has no last observation. The tree's outages are the root's to report.
        ending = episode.ending or Ending(outage=scope.outages.first if scope.parent is None else None)
    failure = ending.outage or problem
    is_raised = reason is StopReason.ERROR or (reason is StopReason.REFUSED and episode.task.expected_answer is None)
    return RLMRunResult(
        final_answer=answer.text if answer else None,
        messages=[dict(message) for message in run.history.transcript],
        iterations=run.turns,
        depth=scope.depth,
        stop_reason=reason,
        usage=scope.ledger.usage_of(scope.id),
        reward=ending.reward,
        output=answer and answer.value,
        score=score,
        error=problem.message if problem else None,
        outage=ending.outage.message if ending.outage else None,
        failure=failure.kind if failure else None,
        exception=problem.exception if problem and is_raised else None,
        total_reward=ending.total_reward,
        judge_usage=episode.scorer.judge_usage if episode.scorer else Usage(),
        forfeit=ending.forfeit,
        evidence=list(episode.citations.found),
    )


def _report_start(run: Run) -> None:
    scope, task, shape = run.scope, run.episode.task, run.episode.repl.shape
    scope.emit(
        RunStarted(
            id=scope.id,
            parent=scope.parent,
            depth=scope.depth,
            model=scope.model.label,
            task_prompt=task.prompt or "",
            context_type=shape.type_name,
            context_length=shape.length,
            seed=scope.seed,
            expected_answer=task.expected_answer,
            output_schema=task.answer_type.json_schema if task.answer_type else None,
            preview=task.preview,
            task_id=task.id,
            metric=task.metric,
            task_metadata=dict(task.metadata),
            context=task.context if scope.parent else None,
        )
    )


def _report_end(scope: Scope, result: RLMRunResult, started: float) -> None:
    scope.emit(
        RunFinished(
            id=scope.id,
            parent=scope.parent,
            depth=scope.depth,
            final_answer=result.final_answer,
            stop_reason=result.stop_reason,
            iterations=result.iterations,
            usage=result.usage,
            duration_s=time.monotonic() - started,
            reward=result.reward,
            score=result.score.to_dict() if result.score else None,
            error=result.error,
            outage=result.outage,
            failure=result.failure,
            total_reward=result.total_reward,
            judge_usage=result.judge_usage,
            evidence=tuple(result.evidence),
            files=tuple(map(str, result.files)),
        )
    )
