"""This module holds the REPLs over the operator's files, which agents and chat clients share."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from rlmenv.context import ContextShape
from rlmenv.env.repl_environment import EnvOptions
from rlmenv.env.subcall_source import SubcallSource
from rlmenv.episode.citations import Citations
from rlmenv.episode.episode import Task
from rlmenv.episode.outputs import Delivery
from rlmenv.episode.repl import ReplHandle
from rlmenv.episode.workspace import Workspace
from rlmenv.inputs import Inputs
from rlmenv.options import with_options
from rlmenv.protocol import ErrorCode
from rlmenv.rlm.loop import ReplLoop
from rlmenv.rlm.run import RLMRunResult, play
from rlmenv.rlm.scope import Scope
from rlmenv.server.repl_adapter import start_queue
from rlmenv.server.responses import RequestError

T = TypeVar("T")

_EPISODE_ONLY = ("context", "task_prompt", "rubric")
_CALLBACKS = ("llm_query_fn", "llm_batch_fn", "subcall_fn", "subcall_batch_fn")


class ReplPool:
    """A pool holds the operator's files, model and limits, and bounds the number of REPLs that use them.

    Args:
        inputs: What every REPL starts with.
        options: Keyword options of `REPLEnvironment`. Those that shape only an episode have no effect.
        max_sessions: How many REPLs may be alive at once.
        allowed_models: The models, besides the operator's own, that a client or a sub-call may name.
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
        # These clients have no token of their own, so they and their cells may name only the models on offer.
        source = SubcallSource.of(sub_model, sub_price, *callbacks)
        self.subcalls = source.after_client_reset(None, None, tuple(allowed_models))
        self.models = (source.own.label, *allowed_models) if source.own else ()
        """These are the names of the models that can answer a whole question."""
        self.max_sessions = max_sessions
        self.live = 0
        self.running: set[asyncio.Task[Any]] = set()
        """These are the cells and runs under way, in every REPL."""

    @cached_property
    def shape(self) -> ContextShape:
        """This is the shape of the operator's context."""
        return ContextShape.of(self.workspace.inputs.context, self.options.run.episode.context_preview_length)

    def scope(self, workspace: Workspace, model: str | None = None, seed: int | None = None) -> Scope | None:
        """Begin a tree with the operator's whole budget, or give `None` if there is nobody to call."""
        citations = Citations(workspace.inputs.context, workspace.inputs.name)
        scope = replace(self.subcalls, llm_model=model).scope(self.options.for_children(), seed, citations)
        return scope and replace(scope, workspace=workspace)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as a task, for which a server that is shutting down waits."""
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task

    async def answer(self, scope: Scope, task: Task) -> RLMRunResult:
        """Have the scope's model answer a whole question, in a REPL of its own."""
        # A root and its children share their options, so the lower of their two limits holds for all.
        turns = min(scope.options.max_iterations, self.options.max_iterations)
        scope = replace(scope, options=replace(scope.options, max_iterations=turns))
        subcalls = self.subcalls.handler(scope)
        assert subcalls is not None and scope.workspace is not None
        repl = await self.open(scope.workspace, scope.seed)
        try:
            return await play(scope, repl, task, ReplLoop(), subcalls)
        finally:
            self.release(repl)

    async def open(self, workspace: Workspace, seed: int | None = None) -> ReplHandle:
        """Start a REPL's process, if there is room for one."""
        if self.live >= self.max_sessions:
            raise RequestError(
                ErrorCode.CAPACITY_REACHED,
                f"All {self.max_sessions} REPLs of this server are in use. "
                "Try again later, or ask its operator to raise --max-sessions (MAX_CONCURRENT_ENVS).",
            )
        self.live += 1
        try:
            async with start_queue(context := workspace.inputs.context):
                return await ReplHandle.open(context, self.options.run.episode, seed, workspace)
        except BaseException:
            self.live -= 1
            raise

    def release(self, repl: ReplHandle) -> None:
        """End a REPL's process, and free its place."""
        self.live -= 1
        repl.close()
