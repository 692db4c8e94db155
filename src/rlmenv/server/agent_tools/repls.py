"""This module holds the agents' REPLs. They run cells with no episode, so there is nothing to end, reset or score."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.context import ContextShape
from rlmenv.env.repl_environment import EnvOptions
from rlmenv.env.subcall_source import SubcallSource
from rlmenv.episode.citations import Citations
from rlmenv.episode.outputs import Changes, Delivery
from rlmenv.episode.repl import ReplHandle, Submission
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import FailureKind, SandboxError, SandboxLostError
from rlmenv.inputs import Inputs
from rlmenv.options import with_options
from rlmenv.types import CodeBlockResult

_EPISODE_ONLY = ("context", "task_prompt", "rubric")
_CALLBACKS = ("llm_query_fn", "llm_batch_fn", "subcall_fn", "subcall_batch_fn")


@dataclass(frozen=True)
class CellReply:
    """What an agent's cell gave: its result, any answer, what it changed in `output/`, and where that was delivered."""

    result: CodeBlockResult
    submission: Submission | None
    changes: Changes
    files: list[Path]
    undelivered: dict[str, str]


class ReplPool:
    """A pool holds what all agents share, and bounds the number of their REPLs.

    Args:
        inputs: What every REPL starts with.
        options: Keyword options of `REPLEnvironment`. Those that shape only an episode have no effect.
        max_sessions: How many REPLs may be alive at once.
        allowed_models: The models, besides the operator's own, that a sub-call may name.
        delivery: Where files under `output/` go. A server's clients get none, as they must not write to its disk.
    """

    def __init__(
        self,
        inputs: Inputs,
        options: Mapping[str, Any] | None,
        max_sessions: int,
        *,
        allowed_models: Sequence[str] = (),
        delivery: Delivery | None = None,
    ) -> None:
        flat = {name: value for name, value in (options or {}).items() if name not in _EPISODE_ONLY}
        sub_model, sub_price = flat.pop("sub_model", None), flat.pop("sub_price", None)
        callbacks = [flat.pop(name, None) for name in _CALLBACKS]
        self.options = with_options(EnvOptions(), flat | {"tools": flat.get("tools") or ()})
        self.workspace = replace(Workspace.of(inputs), delivery=delivery)
        self.context = inputs.context
        # An agent is a client with no token of its own, so its cells may name only the models on offer.
        source = SubcallSource.of(sub_model, sub_price, *callbacks)
        self.subcalls = source.after_client_reset(None, None, tuple(allowed_models))
        self.max_sessions = max_sessions
        self.live = 0
        self.running: set[asyncio.Task[Any]] = set()
        """These are the cells under way, in every REPL."""

    @cached_property
    def shape(self) -> ContextShape:
        """This is the shape of the context that every REPL starts with."""
        return ContextShape.of(self.context, self.options.run.episode.context_preview_length)

    async def open(self) -> ReplHandle:
        """Start a REPL's process, if there is room for one."""
        if self.live >= self.max_sessions:
            raise SandboxError(
                f"All {self.max_sessions} REPLs of this server are in use. "
                "Try again later, or ask its operator to raise --max-sessions (MAX_CONCURRENT_ENVS)."
            )
        self.live += 1
        try:
            return await ReplHandle.open(self.context, self.options.run.episode, None, self.workspace)
        except BaseException:
            self.live -= 1
            raise

    def release(self, repl: ReplHandle) -> None:
        """End a REPL's process, and free its place."""
        self.live -= 1
        repl.close()


class AgentRepl:
    """This is one MCP session's REPL. Its process starts with the first cell, and cells sent together run in order."""

    def __init__(self, pool: ReplPool) -> None:
        self.pool = pool
        self.variables: dict[str, str] = {}
        self._citations = Citations(pool.context, pool.workspace.inputs.name)
        scope = pool.subcalls.scope(pool.options.for_children(), None, self._citations)
        self._subcalls = pool.subcalls.handler(scope and replace(scope, workspace=pool.workspace))
        self._repl: ReplHandle | None = None
        self._numbers = itertools.count(1)
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, code: str) -> CellReply:
        """Run a cell, and take what it wrote under `output/`."""
        # The SDK cancels a handler again at every await. A task of its own is cancelled once, and so can roll back.
        task = asyncio.create_task(self._run(code))
        for running in (self._running, self.pool.running):
            running.add(task)
            task.add_done_callback(running.discard)
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise SandboxError("The cell was stopped, because its session or the server is shutting down.")
            return task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        """Stop the session's cells and end its process."""
        for task in self._running:
            task.cancel()
        self._drop_repl()

    async def _run(self, code: str) -> CellReply:
        async with self._lock:
            self._repl = self._repl or await self.pool.open()
            try:
                outcome = await self._repl.run(
                    f"agent.c{next(self._numbers)}", code, self._subcalls, citations=self._citations
                )
                if outcome.failure is FailureKind.SANDBOX_LOST:  # There is no episode here for that to end.
                    raise SandboxLostError(outcome.result.exception)
            except SandboxError as error:
                self._drop_repl()
                raise SandboxError(
                    "The REPL's process was lost along with its variables. The next cell gets a fresh one, "
                    "with the same `context`."
                ) from error
            self.variables = outcome.result.locals_snapshot or self.variables
            assert self._repl.output is not None
            changes = await in_thread(self._repl.output.changes, self.pool.options.run.max_out_bytes)
            if (delivery := self.pool.workspace.delivery) is None:
                return CellReply(outcome.result, outcome.submission, changes, [], {})
            await in_thread(delivery.take, changes)
            return CellReply(outcome.result, outcome.submission, changes, *delivery.hand_over())

    def _drop_repl(self) -> None:
        repl, self._repl, self.variables = self._repl, None, {}
        if repl is not None:
            self.pool.release(repl)
