"""One session's socket. Everything here runs on the socket loop."""

import asyncio
import contextlib
import os
from collections import deque
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from rlmenv.client.endpoint import Endpoint
from rlmenv.client.errors import ServerError, SessionLostError, error_from
from rlmenv.env.wire import ErrorCode, decode

_PROBE_INTERVAL_S = 20.0
_MISSED_PROBES = 6
_CLOSE_WAIT_S = 10.0


class Channel:
    """Pairs each request with its reply. A request that is given up keeps its place, so no later one gets its reply."""

    def __init__(self, socket: ClientConnection) -> None:
        self.features: frozenset[str] = frozenset()
        self.turn = asyncio.Lock()
        """Held across messages that belong together."""
        self._socket = socket
        self._process = os.getpid()
        self._awaited: deque[asyncio.Future[dict[str, Any] | None]] = deque()
        self._farewell: dict[str, Any] | None = None
        self._lost: str | None = None
        self._watcher = asyncio.create_task(self._watch())
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, endpoint: Endpoint, session_id: str | None = None) -> "Channel":
        channel = cls(await endpoint.open(session_id))
        try:
            reply = await channel._exchange('{"type": "hello"}') or channel._farewell
            if reply is None:
                raise channel._loss()
            if reply["type"] == "hello":
                channel.features = frozenset(reply["data"].get("features", ()))
            elif reply["data"].get("code") != ErrorCode.UNKNOWN_TYPE:  # That is how OpenEnv's own server greets us.
                raise error_from(reply["data"])
        except BaseException:
            channel.abort()
            raise
        return channel

    @property
    def is_lost(self) -> bool:
        if self._process != os.getpid():
            self._lost = "it belongs to the process that this one was forked from"
        return self._lost is not None

    async def request(self, message: str | bytes) -> dict[str, Any]:
        """The reply's data, or the error that it describes."""
        reply = await self._exchange(message)
        if reply is None:
            raise self._loss()
        if reply["type"] == "error":
            raise error_from(reply["data"])
        data: dict[str, Any] = reply["data"]
        return data

    async def close(self) -> None:
        """Returns once the server has freed the session, unless a request is still out."""
        if self.is_lost:
            return
        self._lost = "the client was closed"
        try:
            with contextlib.suppress(ConnectionClosed, TimeoutError):
                async with asyncio.timeout(_CLOSE_WAIT_S):
                    if not self._awaited:
                        await self._socket.send('{"type": "close"}')
                        await self._socket.wait_closed()
                    await self._socket.close()
        finally:
            self.abort()

    def abort(self) -> None:
        self._socket.transport.abort()

    async def _exchange(self, message: str | bytes) -> dict[str, Any] | None:
        if self.is_lost:
            return None
        reply: asyncio.Future[dict[str, Any] | None] = asyncio.get_running_loop().create_future()
        self._awaited.append(reply)
        with contextlib.suppress(ConnectionClosed):  # The reader will settle `reply`.
            await self._socket.send(message)
        return await reply

    async def _read(self) -> None:
        reason = "the connection ended"
        try:
            while True:
                self._deliver(await decode(await self._socket.recv()))
        except ConnectionClosed as closed:
            reason = f"the connection closed ({closed})"
        except ValueError as error:
            reason = f"the server does not speak OpenEnv's protocol ({error})"
        finally:
            self._lost = self._lost or reason
            self._watcher.cancel()
            self.abort()
            while self._awaited:
                self._settle(None)

    def _deliver(self, reply: Any) -> None:
        if not (isinstance(reply, dict) and "type" in reply and isinstance(reply.get("data"), dict)):
            raise ValueError("a reply has no type or no data")
        if self._awaited:
            self._settle(reply)
        else:
            self._farewell = reply

    def _settle(self, reply: dict[str, Any] | None) -> None:
        if not (awaited := self._awaited.popleft()).done():
            awaited.set_result(reply)

    async def _watch(self) -> None:
        """A step may take any time, but its server must answer pings. Rounds are counted, since we too may stall."""
        with contextlib.suppress(ConnectionClosed):
            while True:
                await asyncio.sleep(_PROBE_INTERVAL_S)
                if self._awaited and not await self._answers_ping():
                    self._lost = f"the server answered nothing for {_PROBE_INTERVAL_S * _MISSED_PROBES:g} s"
                    return self.abort()

    async def _answers_ping(self) -> bool:
        async def ping() -> None:
            with contextlib.suppress(ConnectionClosed):
                await (await self._socket.ping())

        pong = asyncio.create_task(ping())
        try:
            for _ in range(_MISSED_PROBES):
                await asyncio.wait([pong], timeout=_PROBE_INTERVAL_S)
            return pong.done() or not self._awaited
        finally:
            pong.cancel()

    def _loss(self) -> ServerError:
        reason = str(self._farewell["data"].get("message")).rstrip(".") if self._farewell else self._lost
        return SessionLostError(
            f"The session is lost, and its episode with it: {reason}. Call connect() and reset() to start another.",
            ErrorCode.SESSION_ERROR.value,
        )
