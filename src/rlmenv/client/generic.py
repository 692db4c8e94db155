"""A client for any environment."""

import asyncio
import contextlib
import copy
import json
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any, Generic, Self, TypeVar

from rlmenv.checks import require_amount
from rlmenv.client.channel import Channel
from rlmenv.client.endpoint import Endpoint
from rlmenv.client.errors import ServerError
from rlmenv.client.loop import on_socket_loop, socket_loop
from rlmenv.concurrency import in_thread, is_async, run_blocking
from rlmenv.env.wire import MAX_MESSAGE_BYTES, Feature, encode, is_large, tagged
from rlmenv.errors import EpisodeError, InputError
from rlmenv.types import StepResult

Act = TypeVar("Act")
Obs = TypeVar("Obs")
St = TypeVar("St")


class EnvClient(Generic[Act, Obs, St]):
    """One session on a server, opened at first use. It works from any thread or event loop.

    Actions are dicts or pydantic models; observations and states are dicts. For types of your own, override
    `_step_payload`, `_parse_result` and `_parse_state`.

    Args:
        base_url: The server, such as `http://127.0.0.1:8000`.
        connect_timeout_s: The longest wait for a connection.
        message_timeout_s: The longest wait for one reply. By default a step takes as long as the server allows it,
            and only a server that stops answering pings is given up.
        max_message_size_mb: The largest reply. A larger one loses the session.
        token: The server's token, if it has one.
        headers: Other HTTP headers, such as a proxy needs.
    """

    def __init__(
        self,
        base_url: str = "http://127.0.0.1:8000",
        connect_timeout_s: float = 30.0,
        message_timeout_s: float | None = None,
        max_message_size_mb: float = MAX_MESSAGE_BYTES / 2**20,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        require_amount("message_timeout_s", message_timeout_s, optional=True)
        require_amount("max_message_size_mb", max_message_size_mb)
        headers = {**(headers or {}), **({"Authorization": f"Bearer {token.strip()}"} if token else {})}
        self._endpoint = Endpoint(base_url, headers, connect_timeout_s, int(max_message_size_mb * 2**20))
        self._message_timeout_s = message_timeout_s
        self._channel: Channel | None = None
        self._closed = False
        self._connecting = asyncio.Lock()
        self._finalizer: weakref.finalize[Any, Any]

    @property
    def base_url(self) -> str:
        """The server's address, as it was given."""
        return self._endpoint.base_url

    async def connect(self) -> Self:
        """Open a session, unless one is open. This is the only call that replaces a lost one."""
        await on_socket_loop(self._connected(replace_lost=True))
        return self

    async def reset(self, **arguments: Any) -> StepResult[Obs]:
        """Start an episode. `arguments` go to the environment's `reset`."""
        return self._parse_result(await on_socket_loop(self._reset(arguments)))

    async def step(self, action: Act, timeout_s: float | None = None) -> StepResult[Obs]:
        """Take one action. `timeout_s` goes to the environment's `step`."""
        require_amount("timeout_s", timeout_s, optional=True)
        message = {"type": "step", "data": self._step_payload(action)}
        if timeout_s is None:
            return self._parse_result(await on_socket_loop(self._ask(message)))
        timed = self._ask(message | {"timeout_s": timeout_s}, needs=Feature.STEP_TIMEOUT)
        return self._parse_result(await on_socket_loop(timed))

    async def state(self) -> St:
        """The episode so far, without taking a step."""
        return self._parse_state(await on_socket_loop(self._ask({"type": "state"})))

    async def fork(self) -> Self:
        """Branch the live episode into a session of its own, which may outlive this one."""
        created = await on_socket_loop(self._ask({"type": "fork"}, needs=Feature.FORK))
        branch = copy.copy(self)
        branch._channel, branch._connecting = None, asyncio.Lock()
        await on_socket_loop(branch._connected(session_id=created["session_id"]))
        return branch

    async def close(self) -> None:
        """End the session, and any step under way. Only `reset` and `connect` open another."""
        channel, self._channel, self._closed = self._channel, None, True
        if channel is not None:
            self._finalizer.detach()
            await on_socket_loop(channel.close())

    def sync(self) -> "SyncEnvClient[Act, Obs, St]":
        """The same session, with blocking methods."""
        return SyncEnvClient(self)

    async def __aenter__(self) -> Self:
        return await self.connect()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        raise TypeError(f"Write `async with`, or `with {type(self).__name__}(...).sync()` for the blocking client.")

    def __exit__(self, *_: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    def _step_payload(self, action: Act) -> dict[str, Any]:
        if hasattr(action, "model_dump"):
            return dict(action.model_dump())
        if not isinstance(action, Mapping):
            raise TypeError(f"An action is a dict or a pydantic model, not a {type(action).__name__}.")
        return dict(action)

    def _parse_result(self, payload: dict[str, Any]) -> StepResult[Obs]:
        observation = payload.get("observation", {})
        return StepResult(observation, payload.get("reward"), payload.get("done", False), payload.get("metadata"))

    def _parse_state(self, payload: dict[str, Any]) -> St:
        return payload  # type: ignore[return-value]

    # The rest runs on the socket loop.

    async def _connected(self, *, replace_lost: bool = False, session_id: str | None = None) -> Channel:
        async with self._connecting:
            if self._channel is None or (replace_lost and self._channel.is_lost):
                channel = await Channel.open(self._endpoint, session_id)
                if self._channel is not None:
                    self._finalizer.detach()
                self._channel, self._closed = channel, False
                # A client that is dropped without `close` must not keep its place on the server.
                self._finalizer = weakref.finalize(self, socket_loop().call_soon_threadsafe, channel.abort)
            return self._channel

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[Channel]:
        try:
            async with asyncio.timeout(self._message_timeout_s) as deadline:
                channel = await self._connected()
                async with channel.turn:
                    yield channel
        except TimeoutError:
            if not deadline.expired():
                raise
            late = f"No reply came in {self._message_timeout_s:g} s (message_timeout_s). The request may still run."
            raise TimeoutError(late) from None

    async def _ask(self, message: dict[str, Any], needs: Feature | None = None) -> dict[str, Any]:
        if self._closed:
            raise EpisodeError("The environment is not initialized: this client was closed. Call reset() first.")
        async with self._turn() as channel:
            if needs is not None and needs not in channel.features:
                raise ServerError(f"This server or its environment has no {needs.value.replace('_', ' ')}.")
            return await channel.request(await _as_text(message, tag=False))

    async def _reset(self, arguments: dict[str, Any]) -> dict[str, Any]:
        async with self._turn() as channel:
            message = {"type": "reset", "data": await self._reset_payload(arguments, channel)}
            return await channel.request(await _as_text(message, tag=Feature.TAGGED_VALUES in channel.features))

    async def _reset_payload(self, arguments: dict[str, Any], channel: Channel) -> dict[str, Any]:
        return arguments


async def _as_text(message: dict[str, Any], *, tag: bool) -> str:
    def write() -> str:
        return json.dumps(tagged(message) if tag else message, default=_plain)

    text = await in_thread(write) if is_large(message) else write()
    if len(text) > MAX_MESSAGE_BYTES:
        raise InputError(f"The request takes {len(text):,} bytes, past the limit of {MAX_MESSAGE_BYTES:,}.")
    return text


def _plain(value: Any) -> Any:
    """What pydantic makes of dates, enums and the like, or an array's list."""
    return json.loads(encode(value))


class SyncEnvClient(Generic[Act, Obs, St]):
    """An `EnvClient` with blocking methods, from its `sync()`. It works inside a running event loop too.

    Attributes:
        async_client: The client whose session this shares.
    """

    def __init__(self, client: EnvClient[Act, Obs, St]) -> None:
        self.async_client = client

    def connect(self) -> Self:
        """Open a session, unless one is open. This is the only call that replaces a lost one."""
        run_blocking(self.async_client.connect())
        return self

    def reset(self, **arguments: Any) -> StepResult[Obs]:
        """Start an episode. `arguments` go to the environment's `reset`."""
        return run_blocking(self.async_client.reset(**arguments))

    def step(self, action: Act, timeout_s: float | None = None) -> StepResult[Obs]:
        """Take one action. `timeout_s` goes to the environment's `step`."""
        return run_blocking(self.async_client.step(action, timeout_s))

    def state(self) -> St:
        """The episode so far, without taking a step."""
        return run_blocking(self.async_client.state())

    def fork(self) -> Self:
        """Branch the live episode into a session of its own, which may outlive this one."""
        return type(self)(run_blocking(self.async_client.fork()))

    def close(self) -> None:
        """End the session, and any step under way. Only `reset` and `connect` open another."""
        run_blocking(self.async_client.close())

    def __enter__(self) -> Self:
        return self.connect()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        """A subclass's own methods block too."""
        if name.startswith("_") or name == "async_client":
            raise AttributeError(name)
        value = getattr(self.async_client, name)
        return (lambda *args, **kwargs: run_blocking(value(*args, **kwargs))) if is_async(value) else value
