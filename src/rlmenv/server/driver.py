"""Call any environment without blocking the event loop."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from rlmenv.concurrency import call_user, is_async
from rlmenv.env.wire import ErrorCode, Feature
from rlmenv.errors import ConfigError, describe
from rlmenv.server.failures import Refusal
from rlmenv.server.threads import SessionThread

_STUCK_AFTER_S = 1.0


class Driver:
    """One environment, ours or OpenEnv's. Its async methods run on the loop, and the rest on its own thread."""

    def __init__(self, env: Any, thread: SessionThread) -> None:
        self.env = env
        self._thread = thread
        self._reset = _most_specific(env, "reset")
        self._step = _most_specific(env, "step")
        self._fork = _most_specific(env, "fork")
        self._step_async = is_async(self._step)
        self._tools = contextlib.AsyncExitStack()

    @property
    def features(self) -> list[Feature]:
        return [Feature.STEP_TIMEOUT, Feature.TAGGED_VALUES] + ([Feature.FORK] if self._fork else [])

    async def connect_tools(self) -> None:
        """Hold an OpenEnv environment's MCP session open until `close`, so that its tools keep their state.

        A blocking `step` runs its tools on a loop of its own, from which this loop's connection cannot be used.
        """
        if self._step_async and hasattr(self.env, "mcp_session"):
            try:
                await self._tools.enter_async_context(self.env.mcp_session())
            except Exception as error:
                await self.close()
                message = f"The environment's tools did not start: {describe(error)}"
                raise Refusal(ErrorCode.FACTORY_ERROR, message, factory_name=type(self.env).__name__) from error

    async def reset(self, arguments: dict[str, Any]) -> Any:
        return await self.call(self._reset, **_accepted(self._reset, arguments))

    def step(self, action: Any, arguments: dict[str, Any]) -> Awaitable[Any]:
        call = functools.partial(self._step, action, **_accepted(self._step, arguments))
        return call() if self._step_async else self._thread.call(call)

    async def state(self) -> dict[str, Any]:
        return await self._thread.call(lambda: as_data(self.env.state))

    async def fork(self) -> "Driver":
        if self._fork is None:
            raise ConfigError(f"{type(self.env).__name__} has no fork() method.")
        return self._driving(await self.call(self._fork))

    async def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, *args, **kwargs)
        return await (call() if is_async(method) else self._thread.call(call))

    async def close(self) -> None:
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
                self._thread.call(self._close_again)
                await call_user(self.env.close)
            else:
                await self.call(self.env.close)
        finally:
            self._thread.release()

    def _close_again(self) -> None:
        with contextlib.suppress(Exception):  # Not every environment expects a second call.
            if not is_async(self.env.close):
                self.env.close()

    def _driving(self, branch: Any) -> "Driver":
        return Driver(branch, self._thread if self._thread.is_shared else SessionThread())


def as_data(model: Any, **options: Any) -> dict[str, Any]:
    return dict(model.model_dump(**options) if hasattr(model, "model_dump") else model or {})


def _most_specific(env: object, name: str) -> Any:
    """`name` or its `_async` form, whichever the class furthest from the base wrote."""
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
