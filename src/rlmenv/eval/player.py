"""Play one episode of an evaluation to its stored result, trying again after an outage."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlmenv.context import ContextCache, LoadedContext, digest
from rlmenv.errors import FailureKind
from rlmenv.eval.methods import setup_for
from rlmenv.eval.plan import Job, Rules
from rlmenv.eval.results import SCORING_VERSION, EpisodeResult, Status
from rlmenv.failures import Failure
from rlmenv.rlm.plain import PlainPrompt
from rlmenv.rlm.run import RLMRunResult
from rlmenv.rubrics import as_rubric
from rlmenv.runner.conversation import Setup, play_for_reward
from rlmenv.text import excerpt
from rlmenv.trace.writer import TraceFile
from rlmenv.types import StopReason, Usage

FIRST_WAIT_S = 1.0
_LONGEST_WAIT_S = 30.0
_KEPT_CHARACTERS = 2000


class Player:
    """The player of any number of episodes at once, on one machine. Traces go under `folder`, if there is one."""

    def __init__(self, setup: Setup, rules: Rules, folder: Path | None) -> None:
        self._setup = setup
        self._rules = rules
        self._folder = folder
        self._contexts = ContextCache()
        self._credentials = setup.credentials()

    async def play(self, job: Job, load: Callable[[], Awaitable[LoadedContext]]) -> EpisodeResult:
        """Give the episode's result. This raises only an error that would fail every other episode too."""
        wasted, judged, failures = Usage(), Usage(), 0
        while (result := await self._attempt(job, load)).status is Status.ERROR:
            wasted, judged, failures = wasted + result.usage, judged + result.judge_usage, failures + 1
            if failures > self._rules.retries or result.failure is FailureKind.INPUT:
                result = replace(result, usage=Usage(), judge_usage=Usage())
                break
            await asyncio.sleep(min(FIRST_WAIT_S * 2 ** min(failures - 1, 10), _LONGEST_WAIT_S))
        has_trace = self._folder is not None and (self._folder / job.trace_name).exists()
        return replace(
            result,
            failed_attempts=failures,
            wasted=wasted,
            judge_usage=judged + result.judge_usage,
            trace=job.trace_name if has_trace else None,
        )

    async def _attempt(self, job: Job, load: Callable[[], Awaitable[LoadedContext]]) -> EpisodeResult:
        task, rules = job.task, self._rules
        try:
            async with self._contexts.holding(task.context_key, load) as context:
                await self._setup.model.client.prepare()
                rubric = task.rubric() if rules.rubric is None else as_rubric(rules.rubric)
                setup = replace(setup_for(job.method, self._setup, rules.truncate_to), rubric=rubric)
                started = time.monotonic()
                run = await play_for_reward(
                    setup,
                    task.as_task(context.value),
                    seed=job.seed(rules.seed),
                    trace=self._new_trace(job, context),
                    timeout_s=rules.timeout_s,
                )
        except Exception as error:
            if (failure := Failure.of(error)).kind.is_permanent:
                raise
            return failed(job, failure.kind, self._credentials.clean_error(failure.message))
        result = self._result(job, run, setup, time.monotonic() - started)
        return replace(result, context_size=result.context_size or context.length)

    def _result(self, job: Job, run: RLMRunResult, setup: Setup, duration_s: float) -> EpisodeResult:
        if run.outage is not None:
            error = failed(job, run.failure, self._credentials.clean_error(run.outage))
            return replace(error, usage=run.usage, judge_usage=run.judge_usage)
        parts = run.score.walk() if run.score else ()
        return EpisodeResult(
            **_about(job),
            status=Status.UNSCORED if run.reward is None else Status.SCORED,
            stop_reason=run.stop_reason,
            reward=run.reward,
            scores={name: part.value for name, part in parts if part.value is not None},
            final_answer=_kept(self._credentials.clean(run.final_answer)),
            error=run.error and self._credentials.clean_error(run.error),
            failure=run.failure,
            iterations=run.iterations,
            context_shown=setup.strategy.shown if isinstance(setup.strategy, PlainPrompt) else None,
            usage=run.usage,
            duration_s=round(duration_s, 4),
            total_reward=run.total_reward,
            judge_usage=run.judge_usage,
            forfeit=run.forfeit and self._credentials.clean_error(run.forfeit),
            metric=job.task.metric if self._rules.rubric is None else None,
        )

    def _new_trace(self, job: Job, context: LoadedContext) -> TraceFile | None:
        if self._folder is None:
            return None
        path = self._folder / job.trace_name
        path.unlink(missing_ok=True)  # That of an attempt which failed or was killed.
        facts = {"task_id": job.task.id, "metric": job.task.metric, "method": job.method, "sample": job.sample}
        return TraceFile(path, source=job.task.id, sha256=context.sha256, metadata=facts)


def load_for(job: Job) -> LoadedContext:
    """Load, measure and hash an episode's context. This blocks."""
    return LoadedContext.of(job.task.load_context())


def failed(job: Job, kind: FailureKind | None, error: str) -> EpisodeResult:
    """Give the result of an episode that could not be played."""
    return EpisodeResult(
        **_about(job), status=Status.ERROR, stop_reason=StopReason.ERROR, error=_kept(error), failure=kind
    )


def _about(job: Job) -> dict[str, Any]:
    size, criteria = job.task.metadata.get("size"), job.task.metadata.get("criteria")
    return {
        "task_id": job.task.id,
        "position": job.position,
        "method": job.method,
        "sample": job.sample,
        "expected_answer": _kept(job.task.expected_answer),
        "context_size": size if type(size) is int and size > 0 else 0,
        "task_digest": digest([job.task.task_prompt, job.task.expected_answer, job.task.context_key, criteria])[:12],
        "scoring_version": SCORING_VERSION,
    }


def _kept(value: Any) -> str | None:
    return None if value is None else excerpt(str(value), _KEPT_CHARACTERS)
