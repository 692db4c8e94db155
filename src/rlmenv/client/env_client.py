"""This module holds the client for any environment, in its async and its blocking form."""

import asyncio
import contextlib
import copy
import json
import weakref
from collections.abc import AsyncIterator, Mapping
from typing import Any, Generic, Self, TypeVar

from rlmenv.client.errors import ReplyTimeoutError, ServerError
from rlmenv.client.session_socket import SOCKET_LOOP, Endpoint, SessionSocket
from rlmenv.concurrency import in_thread, is_async, run_blocking
from rlmenv.context import WIRE_JSON
from rlmenv.errors import EpisodeError, InputError
from rlmenv.options import Amount, check
from rlmenv.protocol import MAX_MESSAGE_BYTES, TOKEN_HEADER, Feature, encode, is_large
from rlmenv.types import StepResult

Act = TypeVar("Act")
Obs = TypeVar("Obs")
St = TypeVar("St")


class EnvClient(Generic[Act, Obs, St]):
    """A client holds one session on a server, which it opens at first use. It works from any thread or event loop.

    Actions are dicts or pydantic models; observations and states are dicts. For types of your own, override
    `_step_payload`, `_parse_result` and `_parse_state`.

    Args:
        base_url: The server, such as `http://127.0.0.1:8000`.
        connect_timeout_s: The longest wait for a connection.
        message_timeout_s: The longest wait for one reply. By default a step takes as long as the server allows it,
            and only a server that stops answering pings is given up.
        max_message_size_mb: The largest reply. A larger one loses the session.
        token: The server's token, if it has one.
        headers: Other HTTP headers, such as a proxy needs. If `Authorization` is among them, as for a private Space,
            `token` travels in `X-RLMEnv-Token`.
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
        check("message_timeout_s", message_timeout_s, Amount | None)
        check("max_message_size_mb", max_message_size_mb, Amount)
        headers = dict(headers or {})
        if token and any(name.lower() == "authorization" for name in headers):
            headers[TOKEN_HEADER] = token.strip()
        elif token:
            headers["Authorization"] = f"Bearer {token.strip()}"
        self._endpoint = Endpoint(base_url, headers, connect_timeout_s, int(max_message_size_mb * 2**20))
        self._message_timeout_s = message_timeout_s
        self._socket: SessionSocket | None = None
        self._closed = False
        self._connecting = asyncio.Lock()
        self._finalizer: weakref.finalize[Any, Any]

    @property
    def base_url(self) -> str:
        """This is the server's address, as it was given."""
        return self._endpoint.base_url

    async def connect(self) -> Self:
        """Open a session, unless one is open. This is the only call that replaces a lost one."""
        await SOCKET_LOOP.run(self._connected(replace_lost=True))
        return self

    async def reset(self, **arguments: Any) -> StepResult[Obs]:
        """Start an episode. `arguments` go to the environment's `reset`."""
        return self._parse_result(await SOCKET_LOOP.run(self._reset(arguments)))

    async def step(self, action: Act, timeout_s: float | None = None) -> StepResult[Obs]:
        """Take one action. `timeout_s` goes to the environment's `step`."""
        check("timeout_s", timeout_s, Amount | None)
        message = {"type": "step", "data": self._step_payload(action)}
        if timeout_s is None:
            return self._parse_result(await SOCKET_LOOP.run(self._request(message)))
        timed = self._request(message | {"timeout_s": timeout_s}, needs=Feature.STEP_TIMEOUT)
        return self._parse_result(await SOCKET_LOOP.run(timed))

    async def state(self) -> St:
        """Return the episode so far, without taking a step."""
        return self._parse_state(await SOCKET_LOOP.run(self._request({"type": "state"})))

    async def fork(self) -> Self:
        """Branch the live episode into a session of its own, which may outlive this one."""
        created = await SOCKET_LOOP.run(self._request({"type": "fork"}, needs=Feature.FORK))
        branch = copy.copy(self)
        branch._socket, branch._connecting = None, asyncio.Lock()
        await SOCKET_LOOP.run(branch._connected(session_id=created["session_id"]))
        return branch

    async def close(self) -> None:
        """End the session, and any step under way. Only `reset` and `connect` open another."""
        socket, self._socket, self._closed = self._socket, None, True
        if socket is not None:
            self._finalizer.detach()
            await SOCKET_LOOP.run(socket.close())

    def sync(self) -> "SyncEnvClient[Act, Obs, St]":
        """Return the same session, with blocking methods."""
        return SyncEnvClient(self)

    async def __aenter__(self) -> Self:
        return await self.connect()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        raise TypeError(f"Write `async with`, or `with {type(self).__name__}(...).sync()` for the blocking client.")

    def __exit__(self, *_: object) -> None:
        """Do nothing. Python looks for this method before it calls `__enter__`."""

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

    async def _connected(self, *, replace_lost: bool = False, session_id: str | None = None) -> SessionSocket:
        async with self._connecting:
            if self._socket is None or (replace_lost and self._socket.is_lost):
                socket = await SessionSocket.open(self._endpoint, session_id)
                if self._socket is not None:
                    self._finalizer.detach()
                self._socket, self._closed = socket, False
                # A client that is dropped without `close` must not keep its place on the server.
                self._finalizer = weakref.finalize(self, SOCKET_LOOP.get().call_soon_threadsafe, socket.abort)
            return self._socket

    @contextlib.asynccontextmanager
    async def _exclusive_socket(self) -> AsyncIterator[SessionSocket]:
        try:
            async with asyncio.timeout(self._message_timeout_s) as deadline:
                socket = await self._connected()
                async with socket.lock:
                    yield socket
        except TimeoutError:
            if not deadline.expired():
                raise
            late = f"No reply came in {self._message_timeout_s:g} s (message_timeout_s). The request may still run."
            raise ReplyTimeoutError(late) from None

    async def _request(self, message: dict[str, Any], needs: Feature | None = None) -> dict[str, Any]:
        if self._closed:
            raise EpisodeError("The environment is not initialized: this client was closed. Call reset() first.")
        async with self._exclusive_socket() as socket:
            if needs is not None and needs not in socket.features:
                raise ServerError(f"This server or its environment has no {needs.value.replace('_', ' ')}.")
            return await socket.request(await _as_text(message, tag=False))

    async def _reset(self, arguments: dict[str, Any]) -> dict[str, Any]:
        async with self._exclusive_socket() as socket:
            message = {"type": "reset", "data": await self._reset_payload(arguments, socket)}
            return await socket.request(await _as_text(message, tag=Feature.TAGGED_VALUES in socket.features))

    async def _reset_payload(self, arguments: dict[str, Any], socket: SessionSocket) -> dict[str, Any]:
        return arguments


async def _as_text(message: dict[str, Any], *, tag: bool) -> str:
    def write() -> str:
        return json.dumps(WIRE_JSON.tag(message) if tag else message, default=_plain)

    text = await in_thread(write) if is_large(message) else write()
    if len(text) > MAX_MESSAGE_BYTES:
        raise InputError(f"The request takes {len(text):,} bytes, past the limit of {MAX_MESSAGE_BYTES:,}.")
    return text


def _plain(value: Any) -> Any:
    """Convert a date, an enum or the like as pydantic does, and an array to its list."""
    return json.loads(encode(value))


class SyncEnvClient(Generic[Act, Obs, St]):
    """This is an `EnvClient` with blocking methods, from its `sync()`. It works inside a running event loop too.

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
        """Return the episode so far, without taking a step."""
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
