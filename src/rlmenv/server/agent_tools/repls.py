"""This module holds an agent's REPL. It runs cells with no episode, so there is nothing to end, reset or score."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rlmenv.concurrency import in_thread
from rlmenv.episode.citations import Citations
from rlmenv.episode.episode import Task
from rlmenv.episode.outputs import Changes
from rlmenv.episode.repl import ReplHandle, Submission
from rlmenv.errors import FailureKind, SandboxError, SandboxLostError
from rlmenv.failures import Outages
from rlmenv.rlm.run import RLMRunResult
from rlmenv.server.repl_pool import ReplPool
from rlmenv.types import CodeBlockResult

T = TypeVar("T")


@dataclass(frozen=True)
class CellReply:
    """What an agent's cell gave: its result, any answer, what it changed in `output/`, and where that was delivered."""

    result: CodeBlockResult
    submission: Submission | None
    changes: Changes
    files: list[Path]
    undelivered: dict[str, str]


class AgentRepl:
    """This is one MCP session's REPL and budget. Its process starts with the first cell, and calls run in order."""

    def __init__(self, pool: ReplPool) -> None:
        self.pool = pool
        self.variables: dict[str, str] = {}
        self._inputs = pool.workspace.inputs
        self._citations = Citations(self._inputs.context, self._inputs.name)
        scope = pool.scope(pool.workspace)
        self._scope = scope and replace(scope, citations=self._citations)  # Cells and their children share one limit.
        self._subcalls = pool.subcalls.handler(self._scope)
        self._repl: ReplHandle | None = None
        self._numbers = itertools.count(1)
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, code: str) -> CellReply:
        """Run a cell, and take what it wrote under `output/`."""
        return await self._in_turn(partial(self._run, code))

    async def ask(self, question: str) -> RLMRunResult:
        """Have the operator's model answer a question, in another REPL but from this session's budget."""
        return await self._in_turn(partial(self._ask, question))

    def close(self) -> None:
        """Stop the session's calls and end its process."""
        for task in self._running:
            task.cancel()
        self._drop_repl()

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def locked() -> T:
            async with self._lock:
                return await work()

        # The SDK cancels a handler again at every await. A task of its own is cancelled once, and so can roll back.
        task = self.pool.start(locked())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise SandboxError("The call was stopped, because its session or the server is shutting down.")
            return task.result()
        finally:
            task.cancel()

    async def _ask(self, question: str) -> RLMRunResult:
        assert self._scope is not None
        context, name = self._inputs.context, self._inputs.name
        id = f"agent.q{next(self._numbers)}"
        scope = replace(self._scope, id=id, outages=Outages(), citations=Citations(context, name))
        try:
            return await self.pool.answer(scope, Task(context, question, context_name=name))
        finally:
            if (delivery := self.pool.workspace.delivery) is not None:
                delivery.hand_over()  # The result lists these files, so the next call must not.

    async def _run(self, code: str) -> CellReply:
        self._repl = self._repl or await self.pool.open(self.pool.workspace)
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
