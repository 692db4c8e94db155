"""This module holds the agents' REPLs. They run cells with no episode, so there is nothing to end, reset or score."""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from rlmenv.context import ContextShape
from rlmenv.env.repl_environment import EnvOptions
from rlmenv.env.subcall_source import SubcallSource
from rlmenv.episode.repl import ReplHandle, Submission
from rlmenv.errors import FailureKind, SandboxError, SandboxLostError
from rlmenv.inputs import Source, load_context
from rlmenv.options import with_options
from rlmenv.types import CodeBlockResult

_EPISODE_ONLY = ("context", "task_prompt", "rubric")
_CALLBACKS = ("llm_query_fn", "llm_batch_fn", "subcall_fn", "subcall_batch_fn")


class ReplPool:
    """A pool holds what all agents share, and bounds the number of their REPLs.

    Args:
        paths: Files, folders or globs. They are read here, once.
        options: Keyword options of `REPLEnvironment`. Those that shape only an episode have no effect.
        max_sessions: How many REPLs may be alive at once.
        allowed_models: The models, besides the operator's own, that a sub-call may name.
        on_notice: A function that is told of files that were skipped or repaired.
    """

    def __init__(
        self,
        paths: Sequence[Source] | None,
        options: Mapping[str, Any] | None,
        max_sessions: int,
        *,
        allowed_models: Sequence[str] = (),
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        flat = {name: value for name, value in (options or {}).items() if name not in _EPISODE_ONLY}
        sub_model, sub_price = flat.pop("sub_model", None), flat.pop("sub_price", None)
        callbacks = [flat.pop(name, None) for name in _CALLBACKS]
        self.options = with_options(EnvOptions(), flat | {"tools": flat.get("tools") or ()})
        self.context = load_context(list(paths), on_notice=on_notice) if paths else ""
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
            return await ReplHandle.open(self.context, self.options.run.episode, None)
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
        self._subcalls = pool.subcalls.handler(pool.subcalls.scope(pool.options.for_children()))
        self._repl: ReplHandle | None = None
        self._numbers = itertools.count(1)
        self._lock = asyncio.Lock()
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, code: str) -> tuple[CodeBlockResult, Submission | None]:
        """Run a cell, and return its result and any answer that it gave."""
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

    async def _run(self, code: str) -> tuple[CodeBlockResult, Submission | None]:
        async with self._lock:
            self._repl = self._repl or await self.pool.open()
            try:
                outcome = await self._repl.run(f"agent.c{next(self._numbers)}", code, self._subcalls)
                if outcome.failure is FailureKind.SANDBOX_LOST:  # There is no episode here for that to end.
                    raise SandboxLostError(outcome.result.exception)
            except SandboxError as error:
                self._drop_repl()
                raise SandboxError(
                    "The REPL's process was lost along with its variables. The next cell gets a fresh one, "
                    "with the same `context`."
                ) from error
            self.variables = outcome.result.locals_snapshot or self.variables
            return outcome.result, outcome.submission

    def _drop_repl(self) -> None:
        repl, self._repl, self.variables = self._repl, None, {}
        if repl is not None:
            self.pool.release(repl)
