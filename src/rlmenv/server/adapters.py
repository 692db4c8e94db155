"""This module gives any environment one async interface, so that serving it never blocks the event loop."""

import asyncio
import contextlib
import difflib
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rlmenv.concurrency import Limiter, WorkerThread, call_user, in_thread, is_async
from rlmenv.context import WIRE_JSON, fingerprint, text_pieces
from rlmenv.env.repl_environment import ClientLimits, REPLEnvironment
from rlmenv.errors import ConfigError, describe
from rlmenv.protocol import ErrorCode, Feature, is_large
from rlmenv.server.responses import RequestError, as_data
from rlmenv.server.uploads import SessionUploads, UploadRegistry
from rlmenv.text import one_line

if TYPE_CHECKING:
    from rlmenv.server.served_tasks import ServedTasks

T = TypeVar("T")

_STUCK_AFTER_S = 1.0
_RESET_ARGUMENTS = frozenset(inspect.signature(REPLEnvironment.reset_async).parameters) - {"self"}
_TASK_CHOICE = ("task_id", "split", "index")
_SET_BY_TASK = ("context", "context_ref", "task_prompt", "expected_answer")

# A burst of starts fills the queue of the process that forks workers, and the next request then blocks the event
# loop. Large contexts wait apart, since loading one takes seconds.
_SMALL_STARTS, _LARGE_STARTS = Limiter(4), Limiter(4)


class EnvThread(WorkerThread):
    """This is the thread on which an environment is made, and on which its blocking methods run.

    An environment may hold things that belong to the thread that made them, and one that hangs must not hold up its
    neighbours. A pool gives neither. A thread that `is_shared` serves every session, and so never ends.
    """

    def __init__(self, *, is_shared: bool = False) -> None:
        super().__init__("rlmenv-session")
        self.is_shared = is_shared

    async def call(self, fn: Callable[[], T]) -> T:
        return await super().call(partial(_with_ordinary_errors, fn))

    def stop(self) -> None:
        if not self.is_shared:
            super().stop()


class EnvAdapter:
    """An adapter calls one environment, ours or OpenEnv's: its async methods on the loop, the rest on its thread."""

    def __init__(self, env: Any, thread: EnvThread) -> None:
        self.env = env
        self._thread = thread
        self._reset = _most_specific(env, "reset")
        self._step = _most_specific(env, "step")
        self._fork = _most_specific(env, "fork")
        self._step_is_async = is_async(self._step)
        self._tools = contextlib.AsyncExitStack()

    @property
    def features(self) -> list[Feature]:
        """These are the features that this environment's sessions have."""
        return [Feature.STEP_TIMEOUT, Feature.TAGGED_VALUES] + ([Feature.FORK] if self._fork else [])

    async def connect_tools(self) -> None:
        """Hold an OpenEnv environment's MCP session open until `close`, so that its tools keep their state.

        A blocking `step` runs its tools on a loop of its own, from which this loop's connection cannot be used.
        """
        if self._step_is_async and hasattr(self.env, "mcp_session"):
            try:
                await self._tools.enter_async_context(self.env.mcp_session())
            except Exception as error:
                await self.close()
                message = f"The environment's tools did not start: {describe(error)}"
                raise RequestError(ErrorCode.FACTORY_ERROR, message, factory_name=type(self.env).__name__) from error

    async def reset(self, arguments: dict[str, Any]) -> Any:
        """Start an episode, and return its first observation."""
        return await self.call(self._reset, **_accepted(self._reset, arguments))

    def step(self, action: Any, arguments: dict[str, Any]) -> Awaitable[Any]:
        """Take an action, and return the observation that follows."""
        step = partial(self._step, action, **_accepted(self._step, arguments))
        return step() if self._step_is_async else self._thread.call(step)

    async def state(self) -> dict[str, Any]:
        """Return the environment's state as data."""
        return await self._thread.call(lambda: as_data(self.env.state))

    async def fork(self) -> "EnvAdapter":
        """Branch the episode, and return an adapter for the branch."""
        if self._fork is None:
            raise ConfigError(f"{type(self.env).__name__} has no fork() method.")
        return self._for_branch(await self.call(self._fork))

    async def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call any method of the environment, blocking or async."""
        call = partial(method, *args, **kwargs)
        return await (call() if is_async(method) else self._thread.call(call))

    async def close(self) -> None:
        """Close the environment, even if an abandoned call is still running in it."""
        try:
            await self._tools.aclose()
        finally:
            if self._thread.is_shared:  # No other thread may stand in, however long a neighbour's call takes.
                await asyncio.shield(self.call(self.env.close))
            else:
                await self._close_on_own_thread()

    async def _close_on_own_thread(self) -> None:
        """Close on the environment's thread, or on another if an abandoned call is stuck there.

        That call may go on to take more resources, so the environment is closed again once it returns.
        """
        try:
            try:
                await asyncio.wait_for(self._thread.call(lambda: None), _STUCK_AFTER_S)
            except TimeoutError:
                if not is_async(self.env.close):
                    self._thread.submit(self.env.close)
                await call_user(self.env.close)
            else:
                await self.call(self.env.close)
        finally:
            self._thread.stop()

    def _for_branch(self, branch: Any) -> "EnvAdapter":
        return EnvAdapter(branch, self._thread if self._thread.is_shared else EnvThread())


class REPLAdapter(EnvAdapter):
    """This adapter adds a client's limits, uploaded contexts and the operator's tasks to a `REPLEnvironment`."""

    env: REPLEnvironment

    def __init__(
        self, env: REPLEnvironment, registry: UploadRegistry, tasks: "ServedTasks | None", rubric: Any = None
    ) -> None:
        super().__init__(env, EnvThread())
        env.client_limits = env.client_limits or ClientLimits()
        self.uploads = SessionUploads(registry)
        self._registry = registry
        self._cache = registry.cache
        self._tasks = tasks
        self._has_own_reset = getattr(self._reset, "__func__", None) is not REPLEnvironment.reset_async
        self._operators_rubric = env.rubric if rubric is None else rubric

    @property
    def features(self) -> list[Feature]:
        return [*super().features, Feature.UPLOAD]

    async def reset(self, arguments: dict[str, Any]) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        if not self._has_own_reset:  # A subclass has its own arguments.
            _require_known(given)
            choice = [given.pop(name, None) for name in _TASK_CHOICE]
            if any(part is not None for part in choice):
                return await self._reset_to_task(choice, given)
        if "context_ref" in given:
            if "context" in given:
                raise ConfigError("Give reset either context or context_ref, not both.")
            given["context"] = self.uploads.take(given.pop("context_ref"))
        elif isinstance(context := given.get("context"), str) and is_large(context):
            given["context"] = await self._shared_copy(context)
        if self._tasks is not None:
            self.env.rubric = self._operators_rubric.clone()
        return await self._start(given)

    async def state(self) -> dict[str, Any]:
        state = self.env.state
        omitted = is_large(state.context)
        context = None if omitted else WIRE_JSON.tag(state.context)
        return as_data(state, exclude={"context"}) | {"context": context, "context_omitted": omitted}

    async def close(self) -> None:
        self.uploads.abandon()
        await super().close()

    def _for_branch(self, branch: Any) -> EnvAdapter:
        return REPLAdapter(branch, self._registry, self._tasks, self._operators_rubric)

    async def _shared_copy(self, text: str) -> str:
        """Sessions that each send the same text in a plain reset hold one copy between them."""
        sha256, size = await in_thread(fingerprint, text_pieces(text))
        return text if size > self._cache.capacity else await self._cache.add(f"text:{sha256}", text)

    async def _start(self, arguments: dict[str, Any]) -> Any:
        if self._has_own_reset:  # It may hang, and must not do so in everyone's queue.
            return await self.call(self._reset, **arguments)
        async with _LARGE_STARTS if is_large(arguments.get("context")) else _SMALL_STARTS:
            return await self.call(self._reset, **arguments)

    async def _reset_to_task(self, choice: list[Any], given: dict[str, Any]) -> Any:
        if self._tasks is None:
            raise ConfigError("This server offers no tasks. The operator can start it with --tasks.")
        if fixed := [name for name in _SET_BY_TASK if name in given]:
            raise ConfigError(f"A task brings its own {fixed[0]}. Leave that out, or leave out the task.")
        task = await in_thread(self._tasks.find, *choice)
        context = await self._cache.load(f"task:{task.context_key}", partial(in_thread, task.load_context))
        self.env.rubric = task.rubric()
        observation = await self._start(
            given | {"context": context, "task_prompt": task.task_prompt, "expected_answer": task.expected_answer}
        )
        observation.metadata["task_id"] = task.id
        return observation


def _with_ordinary_errors(fn: Callable[[], T]) -> T:
    """An environment that raises `SystemExit` or the like fails its request, and does not stop the server."""
    try:
        return fn()
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise
        raise RuntimeError(f"The environment raised {describe(error)}") from error


def _most_specific(env: object, name: str) -> Any:
    """Find `name` or its `_async` form, whichever the class furthest from the base wrote."""
    for kind in type(env).__mro__:
        for candidate in (f"{name}_async", name):
            if candidate in vars(kind):
                return getattr(env, candidate)
    return getattr(env, name, None)


def _accepted(method: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """As in OpenEnv, a method gets only the arguments that it declares."""
    if not arguments:
        return arguments
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _require_known(given: dict[str, Any]) -> None:
    """A misspelt `expected_answer` that was dropped in silence would score every episode zero."""
    known = _RESET_ARGUMENTS.union(_TASK_CHOICE)
    for name in given.keys() - known - {"context_ref"}:
        name = one_line(str(name))
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(known))}."
        raise ConfigError(f"reset has no argument {name!r}. {advice}")
