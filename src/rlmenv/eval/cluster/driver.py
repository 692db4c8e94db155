"""Send each episode to the least busy node, and again to another if that one dies."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any, Self

from rlmenv import __version__
from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError, describe
from rlmenv.eval.cluster.connection import connect
from rlmenv.eval.cluster.members import Members, cause_of
from rlmenv.eval.contexts import Context
from rlmenv.eval.engine import credentials_of
from rlmenv.eval.folder import Folder
from rlmenv.eval.plan import Job, Plan, Rules
from rlmenv.eval.player import failed
from rlmenv.eval.records import EpisodeResult
from rlmenv.rlm.conversation import Setup
from rlmenv.trace.credentials import Credentials

_MOST_LOSSES = 5  # Past this, the episode is more likely the cause of the deaths than their victim.


@dataclass(frozen=True, slots=True)
class _Shipped:
    """Stands in for a task's own source, which may hold the whole context or name files that only the driver has."""

    key: str

    def load(self) -> Any:
        raise ConfigError("On a cluster, only the driver loads contexts.")


class Cluster:
    """The driver loads each context once and puts it in Ray's store, which copies it to a node on first use there."""

    def __init__(self, ray: Any, members: Members, users: Counter[str], folder: Folder, secrets: Credentials) -> None:
        self._ray = ray
        self._members = members
        self._users = users  # The episodes that each context has yet to serve.
        self._folder = folder
        self._credentials = secrets
        self._stored: dict[str, asyncio.Task[list[Any]]] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, address: str | None, setup: Setup, rules: Rules, plan: Plan, folder: Folder, *, traces: bool
    ) -> AsyncIterator[Self]:
        users = await in_thread(lambda: Counter(job.task.context_key for job in plan.missing()))
        async with connect(address) as ray:
            try:
                pickled = ray.cloudpickle.dumps((setup, rules))
            except Exception as error:
                raise ConfigError(
                    f"The model, the tools or the rubric cannot be sent to the cluster ({describe(error)}). "
                    "Use a model string, and functions that hold no lock or open file."
                ) from error
            members = Members(ray, (__version__, pickled, traces))
            try:
                await members.start()
                yield cls(ray, members, users, folder, credentials_of(setup))
            finally:
                await members.close()

    async def play(self, job: Job) -> EpisodeResult:
        key = job.task.context_key
        if key not in self._stored:
            self._stored[key] = asyncio.create_task(in_thread(lambda: [self._ray.put(Context.of(job.task))]))
        try:
            try:
                context = await self._stored[key]
            except Exception as error:
                return self._failed(job, describe(error), attempts=1)
            return await self._play_somewhere(
                replace(job, task=replace(job.task, context_source=_Shipped(key))), context
            )
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._stored[key]

    async def _play_somewhere(self, job: Job, context: list[Any]) -> EpisodeResult:
        errors, cause = self._ray.exceptions, ""
        for losses in range(_MOST_LOSSES):
            member = await self._members.least_busy()
            member.episodes += 1
            try:
                outcome = await member.actor.play.remote(job, context)
            except errors.RayError as error:
                cause = cause_of(error)
                if not isinstance(error, errors.RayTaskError):
                    self._members.drop(member)
                continue
            finally:
                member.episodes -= 1
            if isinstance(outcome, Exception):
                raise outcome
            result: EpisodeResult = outcome[0]
            if result.trace is not None:
                self._folder.write(job.trace_name, outcome[1], mode=0o600)
            return replace(result, failed_attempts=result.failed_attempts + losses)
        return self._failed(job, f"Ray lost this episode {_MOST_LOSSES} times: {cause}", attempts=_MOST_LOSSES)

    def _failed(self, job: Job, error: str, *, attempts: int) -> EpisodeResult:
        return replace(failed(job, self._credentials.clean_error(error)), failed_attempts=attempts)
