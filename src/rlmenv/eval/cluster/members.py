"""Keep one actor on each living node, as nodes come and go."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError
from rlmenv.eval.cluster.node import Node
from rlmenv.eval.schedule import EvalStoppedError
from rlmenv.text import one_line

_LOOK_EVERY_S = 2.0
_WAIT_FOR_ALL_S = 60.0
_WAIT_FOR_ANY_S = 300.0
_CLOSE_WAIT_S = 5.0
_MOST_CALLS = 100_000  # The driver bounds the episodes in flight, so an actor need not.


@dataclass(eq=False)
class Member:
    node_id: str
    actor: Any
    ready: bool = False
    episodes: int = 0


class Members:
    """`arguments` are those of `Node`."""

    def __init__(self, ray: Any, arguments: tuple[Any, ...]) -> None:
        self._ray = ray
        self._arguments = arguments
        self._actor_class = ray.remote(Node)
        self._members: dict[str, Member] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    async def start(self) -> None:
        await self._look()
        if not self._members:
            raise ConfigError("The Ray cluster has no node with a CPU. Add one with `ray start --address ...`.")
        await asyncio.wait(self._background, timeout=_WAIT_FOR_ALL_S)
        self._spawn(self._keep_looking())

    async def least_busy(self) -> Member:
        for _ in range(int(_WAIT_FOR_ANY_S * 10)):
            if self._failure is not None:
                raise self._failure
            if ready := [member for member in self._members.values() if member.ready]:
                return min(ready, key=lambda member: member.episodes)
            await asyncio.sleep(0.1)
        raise EvalStoppedError(f"The evaluation stopped: the Ray cluster had no node for {_WAIT_FOR_ANY_S:g} s.")

    def drop(self, member: Member) -> None:
        """If its node turns out to be alive, it gets a new actor."""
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

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            with contextlib.suppress(self._ray.exceptions.RayError):  # The head may be restarting.
                await self._look()

    async def _look(self) -> None:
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
    """Ray's messages are tracebacks, which end with the cause."""
    return one_line(str(error).strip().rpartition("\n")[2], 300)
