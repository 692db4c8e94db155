"""This module gives any environment one async interface, so that serving it never blocks the event loop."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from rlmenv.concurrency import WorkerThread, call_user, is_async, run_blocking
from rlmenv.errors import ConfigError, describe
from rlmenv.protocol import ErrorCode, Feature
from rlmenv.server.responses import RequestError, as_data

T = TypeVar("T")

_STUCK_AFTER_S = 1.0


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


def close_blocking(env: Any) -> None:
    """Close an environment from the thread that made it, whether its `close` is blocking or async."""
    if inspect.isawaitable(closing := env.close()):
        run_blocking(closing)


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
