"""Play an evaluation's episodes on a Ray cluster: an actor on each node, and a driver. This does not import Ray."""

import asyncio
import contextlib
import pickle
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlmenv import __version__
from rlmenv.concurrency import in_thread
from rlmenv.context import LoadedContext
from rlmenv.errors import ConfigError, FailureKind, RLMEnvError, describe
from rlmenv.eval.plan import Job, Plan, Rules
from rlmenv.eval.player import Player, failed, load_for
from rlmenv.eval.ray_connection import connect
from rlmenv.eval.ray_pickling import pickle_for_nodes
from rlmenv.eval.results import EpisodeResult, ResultsFolder
from rlmenv.eval.schedule import EvalStoppedError
from rlmenv.failures import Failure
from rlmenv.runner.conversation import Setup
from rlmenv.text import one_line
from rlmenv.trace.credentials import Credentials

_LOOK_EVERY_S = 2.0
_WAIT_FOR_ALL_S = 60.0
_WAIT_FOR_ANY_S = 300.0
_CLOSE_WAIT_S = 5.0
_MOST_CALLS = 100_000  # The driver bounds the episodes in flight, so an actor need not.
_MOST_LOSSES = 5  # Past this, the episode is more likely the cause of the deaths than their victim.


class Node:
    """The actor on one node, whose episodes share its copies of the contexts.

    It writes no result. The driver does, once, so a node that dies can neither lose nor repeat one.
    """

    def __init__(self, version: str, pickled: bytes, traces: bool) -> None:
        if version != __version__:
            raise ConfigError(f"it has rlmenv {__version__}, not {version}")
        self._scratch = Path(tempfile.gettempdir()) / f"rlmenv-eval-{uuid.uuid4().hex}" if traces else None
        setup, rules = pickle.loads(pickled)
        self._player = Player(setup, rules, self._scratch)

    async def ready(self) -> None:
        if self._scratch is not None:
            self._scratch.mkdir(mode=0o700)

    async def play(self, job: Job, context: list[Any]) -> tuple[EpisodeResult, bytes | None] | Exception:
        """Give an episode's result and trace. The context's reference is in a list, so that Ray does not fetch it."""

        async def fetch() -> LoadedContext:
            fetched: LoadedContext = await context[0]
            return fetched

        try:
            result = await self._player.play(job, fetch)
        except RLMEnvError as error:
            return error  # Raised, it would arrive with a traceback in its message.
        if self._scratch is None or result.trace is None:
            return result, None
        path = self._scratch / result.trace
        trace = path.read_bytes()
        path.unlink()
        return result, trace

    async def close(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)


@dataclass(eq=False)
class Member:
    """The driver's record of one node's actor."""

    node_id: str
    actor: Any
    ready: bool = False
    episodes: int = 0


class Members:
    """The actors of a cluster: one on each living node, as nodes come and go. `arguments` are those of `Node`."""

    def __init__(self, ray: Any, arguments: tuple[Any, ...]) -> None:
        self._ray = ray
        self._arguments = arguments
        self._actor_class = ray.remote(Node)
        self._members: dict[str, Member] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    async def start(self) -> None:
        await self._add_new_nodes()
        if not self._members:
            raise ConfigError("The Ray cluster has no node with a CPU. Add one with `ray start --address ...`.")
        await asyncio.wait(self._background, timeout=_WAIT_FOR_ALL_S)
        self._spawn(self._poll_nodes())

    async def least_busy(self) -> Member:
        for _ in range(int(_WAIT_FOR_ANY_S * 10)):
            if self._failure is not None:
                raise self._failure
            if ready := [member for member in self._members.values() if member.ready]:
                return min(ready, key=lambda member: member.episodes)
            await asyncio.sleep(0.1)
        raise EvalStoppedError(f"The evaluation stopped: the Ray cluster had no node for {_WAIT_FOR_ANY_S:g} s.")

    def drop(self, member: Member) -> None:
        """Kill an actor. If its node turns out to be alive, that gets a new one."""
        if self._members.get(member.node_id) is member:
            del self._members[member.node_id]
            self._ray.kill(member.actor)

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        members = list(self._members.values())
        closing = asyncio.gather(*(m.actor.close.remote() for m in members if m.ready), return_exceptions=True)
        await asyncio.wait([closing], timeout=_CLOSE_WAIT_S)
        for member in members:
            self.drop(member)

    async def _poll_nodes(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            with contextlib.suppress(self._ray.exceptions.RayError):  # The head may be restarting.
                await self._add_new_nodes()

    async def _add_new_nodes(self) -> None:
        for node in await in_thread(self._ray.nodes):
            if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] not in self._members:
                place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                options = self._actor_class.options(num_cpus=0, max_concurrency=_MOST_CALLS, scheduling_strategy=place)
                member = self._members[node["NodeID"]] = Member(node["NodeID"], options.remote(*self._arguments))
                self._spawn(self._admit(member, node["NodeManagerAddress"]))

    async def _admit(self, member: Member, address: str) -> None:
        errors = self._ray.exceptions
        try:
            await member.actor.ready.remote()
            member.ready = True
        except errors.RayError as error:
            self.drop(member)
            # Ray gives an actor that never started the same error type as one whose node died.
            never_started = getattr(error, "actor_init_failed", False)
            if never_started or isinstance(error, errors.RayTaskError | errors.RuntimeEnvSetupError):
                self._failure = ConfigError(
                    f"The Ray node {address} cannot run episodes ({cause_of(error)}). "
                    "Give every node this version of rlmenv, and the modules of your own functions."
                )

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def cause_of(error: Exception) -> str:
    """Give the cause of one of Ray's errors, whose messages are tracebacks."""
    return one_line(str(error).strip().rpartition("\n")[2], 300)


@dataclass(frozen=True, slots=True)
class _OnDriver:
    """Stands in for a task's own source, which may hold the whole context or name files that only the driver has."""

    key: str

    def load(self) -> Any:
        raise ConfigError("On a cluster, only the driver loads contexts.")


class Cluster:
    """The driver of a cluster. It sends each episode to the least busy node, and again to another if that one dies.

    It loads each context once and puts it in Ray's store, which copies it to a node on first use there.
    """

    def __init__(
        self, ray: Any, members: Members, users: Counter[str], folder: ResultsFolder, secrets: Credentials
    ) -> None:
        self._ray = ray
        self._members = members
        self._users = users  # The episodes that each context has yet to serve.
        self._folder = folder
        self._credentials = secrets
        self._stored: dict[str, asyncio.Task[list[Any]]] = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, address: str | None, setup: Setup, rules: Rules, plan: Plan, folder: ResultsFolder, *, traces: bool
    ) -> AsyncIterator[Self]:
        users = await in_thread(lambda: Counter(job.task.context_key for job in plan.missing()))
        async with connect(address) as ray:
            try:
                pickled = pickle_for_nodes(ray, (setup, rules))
            except Exception as error:
                raise ConfigError(
                    f"The model, the tools or the rubric cannot be sent to the cluster ({describe(error)}). "
                    "Use a model string, and have your functions open their own files and connections."
                ) from error
            members = Members(ray, (__version__, pickled, traces))
            try:
                await members.start()
                yield cls(ray, members, users, folder, setup.credentials())
            finally:
                await members.close()

    async def play(self, job: Job) -> EpisodeResult:
        key = job.task.context_key
        if key not in self._stored:
            self._stored[key] = asyncio.create_task(in_thread(lambda: [self._ray.put(load_for(job))]))
        try:
            try:
                context = await self._stored[key]
                metadata = await in_thread(lambda: dict(job.task.metadata))  # Long values are in the driver's files.
            except Exception as error:
                return self._failed(job, Failure.of(error), attempts=1)
            task = replace(job.task, context_source=_OnDriver(key), metadata=metadata)
            return await self._play_somewhere(replace(job, task=task), context)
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
        lost = Failure(FailureKind.UNEXPECTED, f"Ray lost this episode {_MOST_LOSSES} times: {cause}")
        return self._failed(job, lost, attempts=_MOST_LOSSES)

    def _failed(self, job: Job, failure: Failure, *, attempts: int) -> EpisodeResult:
        result = failed(job, failure.kind, self._credentials.clean_error(failure.message))
        return replace(result, failed_attempts=attempts)
