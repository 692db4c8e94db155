"""Play one episode to a result, trying again where the infrastructure failed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlmenv.errors import InputError, describe
from rlmenv.eval.contexts import Context, ContextCache
from rlmenv.eval.engine import credentials_of
from rlmenv.eval.methods import PLAIN, setup_for
from rlmenv.eval.outages import PERMANENT, Attempt, require_scored
from rlmenv.eval.plain import PlainRun
from rlmenv.eval.plan import Job, Rules
from rlmenv.eval.records import EpisodeResult, Status
from rlmenv.rlm.conversation import Conversation, Setup
from rlmenv.rubrics import as_rubric
from rlmenv.text import excerpt
from rlmenv.trace.writer import TraceFile
from rlmenv.types import StopReason, Usage

FIRST_WAIT_S = 1.0
_LONGEST_WAIT_S = 30.0
_KEPT_CHARACTERS = 2000


class Player:
    """Plays any number of episodes at once, on one machine. Traces go under `folder`, if there is one."""

    def __init__(self, setup: Setup, rules: Rules, folder: Path | None) -> None:
        self._setup = setup
        self._rules = rules
        self._folder = folder
        self._contexts = ContextCache()
        self._credentials = credentials_of(setup)

    async def play(self, job: Job, load: Callable[[], Awaitable[Context]]) -> EpisodeResult:
        """Raises only an error that would fail every other episode too."""
        wasted, failures, size = Usage(), 0, 0
        while True:
            attempt = Attempt(self._setup)
            try:
                async with self._contexts.holding(job.task.context_key, load) as context:
                    size = context.length
                    result = await self._attempt(job, context, attempt)
                break
            except PERMANENT:
                raise
            except Exception as error:
                wasted, failures = wasted + attempt.usage, failures + 1
                if failures > self._rules.retries or isinstance(error, InputError):
                    result = failed(job, self._credentials.clean_error(describe(error)))
                    break
            await asyncio.sleep(min(FIRST_WAIT_S * 2 ** min(failures - 1, 10), _LONGEST_WAIT_S))
        has_trace = self._folder is not None and (self._folder / job.trace_name).exists()
        return replace(
            result,
            context_size=result.context_size or size,
            failed_attempts=failures,
            wasted=wasted,
            trace=job.trace_name if has_trace else None,
        )

    async def _attempt(self, job: Job, context: Context, attempt: Attempt) -> EpisodeResult:
        task, rules, shown = job.task, self._rules, None
        await self._setup.model.client.prepare()
        setup = replace(
            attempt.attached_to(setup_for(job.method, self._setup)),
            rubric=task.rubric() if rules.rubric is None else as_rubric(rules.rubric),
        )
        trace, started = self._new_trace(job, context), time.monotonic()
        async with attempt.watching():
            if job.method == PLAIN:
                plain = PlainRun(setup, task, context.value, rules.truncate_to)
                run = await plain.finish(trace, rules.timeout_s)
                shown = plain.shown
            else:
                with Conversation(setup, context.value, job.seed(rules.seed), trace) as conversation:
                    run = await conversation.ask_async(
                        task.task_prompt, timeout_s=rules.timeout_s, expected_answer=task.expected_answer
                    )
        require_scored(run.score)
        parts = run.score.walk() if run.score else ()
        return EpisodeResult(
            **_about(job),
            status=Status.UNSCORED if run.reward is None else Status.SCORED,
            stop_reason=run.stop_reason,
            reward=run.reward,
            scores={name: part.value for name, part in parts if part.value is not None},
            final_answer=_kept(self._credentials.clean(run.final_answer)),
            error=run.error and self._credentials.clean_error(run.error),
            iterations=run.iterations,
            context_shown=shown,
            usage=run.usage,
            duration_s=round(time.monotonic() - started, 4),
        )

    def _new_trace(self, job: Job, context: Context) -> TraceFile | None:
        if self._folder is None:
            return None
        path = self._folder / job.trace_name
        path.unlink(missing_ok=True)  # That of an attempt which failed or was killed.
        facts = {"task_id": job.task.id, "metric": job.task.metric, "method": job.method, "sample": job.sample}
        return TraceFile(path, source=job.task.id, sha256=context.sha256, metadata=facts)


def failed(job: Job, error: str) -> EpisodeResult:
    """The result of an episode that could not be played."""
    return EpisodeResult(**_about(job), status=Status.ERROR, stop_reason=StopReason.ERROR, error=_kept(error))


def _about(job: Job) -> dict[str, Any]:
    size = job.task.metadata.get("size")
    return {
        "task_id": job.task.id,
        "position": job.position,
        "method": job.method,
        "sample": job.sample,
        "expected_answer": _kept(job.task.expected_answer),
        "context_size": size if type(size) is int and size > 0 else 0,
    }


def _kept(value: Any) -> str | None:
    return None if value is None else excerpt(str(value), _KEPT_CHARACTERS)
