"""This module holds a session's WebSocket: it connects, pairs requests with replies, and notices a lost server."""

import asyncio
import contextlib
import json
import os
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode, urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from rlmenv.client.errors import MessageTooLargeError, ServerError, SessionLostError, error_from
from rlmenv.concurrency import BackgroundLoop
from rlmenv.errors import ConfigError, describe
from rlmenv.options import Amount, Checked
from rlmenv.protocol import TOKEN_HEADER, ErrorCode, decode, is_loopback
from rlmenv.text import one_line

SOCKET_LOOP = BackgroundLoop("rlmenv-client")
"""Every socket lives on this loop, so pings are answered while the caller's loop is blocked or has ended.

It is not the loop of `run_blocking`, which a user's async callback can block.
"""

PING_INTERVAL_S = 20.0
_MISSED_PINGS = 6
_CLOSE_WAIT_S = 10.0
_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}
_PROXY_ADVICE = (
    "Check the address. A proxy, such as a private Space's, may also need its own token: "
    "pass headers={'Authorization': 'Bearer PROXY_TOKEN'}."
)


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        """Follow no redirect with our own token header, which websockets would pass on to another host."""
        return exc if TOKEN_HEADER in Headers(self.additional_headers or {}) else super().process_redirect(exc)


@dataclass(frozen=True)
class Endpoint(Checked):
    """An endpoint says where a server is, and how to open a socket to it."""

    base_url: str
    headers: Mapping[str, str] = field(repr=False)
    connect_timeout_s: Amount
    max_message_bytes: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            raise ConfigError("The token or a header holds characters that HTTP does not allow.")
        self._url()

    async def open(self, session_id: str | None) -> ClientConnection:
        """Open a socket to a new session, or to the one named."""
        query = f"?{urlencode({'session_id': session_id})}" if session_id else ""
        url = self._url()
        try:
            return await _Connect(
                url + query,
                additional_headers=self.headers,
                open_timeout=self.connect_timeout_s,
                close_timeout=1,
                max_size=self.max_message_bytes,
                ping_timeout=None,  # `SessionSocket` judges silence itself.
                compression=None,
                proxy=None if is_loopback(urlsplit(url).hostname or "") else True,
            )
        except InvalidStatus as error:
            status, reason = error.response.status_code, _error_detail(bytes(error.response.body))
            kind = PermissionError if status in (401, 403) else ConnectionError
            if not reason and status in (401, 403, 404):  # Our server gives its reason, so this is another's answer.
                reason = _PROXY_ADVICE
            raise kind(f"{url} refused the connection with HTTP {status}. {reason}".strip()) from None
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"Cannot connect to {url} ({describe(error)}). Is the server running?") from None

    def _url(self) -> str:
        text = self.base_url.strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            usable = url.scheme in _SCHEMES and url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in url.netloc or url.query:
            raise ConfigError(
                "Write base_url like http://localhost:8000, with no password or query. Pass token= apart."
            )
        return f"{_SCHEMES[url.scheme]}://{url.netloc}{url.path.rstrip('/').removesuffix('/ws')}/ws"


class SessionSocket:
    """This is the client's end of one session. All its methods run on `SOCKET_LOOP`.

    Replies come in the order of the requests. A request that is given up keeps its place, so no later one gets its
    reply.
    """

    def __init__(self, socket: ClientConnection) -> None:
        self.features: frozenset[str] = frozenset()
        self.lock = asyncio.Lock()
        """This is held across messages that belong together."""
        self._socket = socket
        self._process = os.getpid()
        self._pending: deque[asyncio.Future[dict[str, Any] | None]] = deque()
        self._closing_error: dict[str, Any] | None = None
        self._lost_reason: str | None = None
        self._lost_kind = SessionLostError
        self._watcher = asyncio.create_task(self._watch())
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, endpoint: Endpoint, session_id: str | None = None) -> "SessionSocket":
        """Connect, and ask the server which features it has."""
        session = cls(await endpoint.open(session_id))
        try:
            reply = await session._exchange('{"type": "hello"}') or session._closing_error
            if reply is None:
                raise session._lost_error()
            if reply["type"] == "hello":
                session.features = frozenset(reply["data"].get("features", ()))
            elif reply["data"].get("code") != ErrorCode.UNKNOWN_TYPE:  # OpenEnv's own server has no `hello`.
                raise error_from(reply["data"])
        except BaseException:
            session.abort()
            raise
        return session

    @property
    def is_lost(self) -> bool:
        """This is true once the session can no longer be used."""
        if self._process != os.getpid():
            self._lost_reason = "it belongs to the process that this one was forked from"
        return self._lost_reason is not None

    async def request(self, message: str | bytes) -> dict[str, Any]:
        """Send a message and return its reply's data, or raise the error that the reply describes."""
        reply = await self._exchange(message)
        if reply is None:
            raise self._lost_error()
        if reply["type"] == "error":
            raise error_from(reply["data"])
        data: dict[str, Any] = reply["data"]
        return data

    async def close(self) -> None:
        """End the session, and wait until the server has freed it unless a request is still out."""
        if self.is_lost:
            return
        self._lost_reason = "the client was closed"
        try:
            with contextlib.suppress(ConnectionClosed, TimeoutError):
                async with asyncio.timeout(_CLOSE_WAIT_S):
                    if not self._pending:  # Otherwise a goodbye could wait behind requests that nobody reads.
                        await self._socket.send('{"type": "close"}')
                        await self._socket.wait_closed()
        finally:
            self.abort()

    def abort(self) -> None:
        """Drop the connection at once."""
        self._socket.transport.abort()

    async def _exchange(self, message: str | bytes) -> dict[str, Any] | None:
        if self.is_lost:
            return None
        reply: asyncio.Future[dict[str, Any] | None] = asyncio.get_running_loop().create_future()
        self._pending.append(reply)
        with contextlib.suppress(ConnectionClosed):  # The reader will resolve `reply`.
            await self._socket.send(message)
        return await reply

    async def _read(self) -> None:
        reason = "the connection ended"
        try:
            while True:
                self._deliver(await decode(await self._socket.recv()))
        except ConnectionClosed as closed:
            reason = f"the connection closed ({closed})"
            if any(frame and frame.code == CloseCode.MESSAGE_TOO_BIG for frame in (closed.rcvd, closed.sent)):
                self._lost_kind = MessageTooLargeError
        except ValueError as error:
            reason = f"the server does not speak OpenEnv's protocol ({error})"
        finally:
            self._lost_reason = self._lost_reason or reason
            self._watcher.cancel()
            self.abort()
            while self._pending:
                self._resolve_oldest(None)

    def _deliver(self, reply: Any) -> None:
        if not (isinstance(reply, dict) and "type" in reply and isinstance(reply.get("data"), dict)):
            raise ValueError("a reply has no type or no data")
        if self._pending:
            self._resolve_oldest(reply)
        else:
            self._closing_error = reply  # A server speaks unasked only to say why it ends the session.

    def _resolve_oldest(self, reply: dict[str, Any] | None) -> None:
        if not (oldest := self._pending.popleft()).done():
            oldest.set_result(reply)

    async def _watch(self) -> None:
        """A step may take any time, but its server must answer pings. Rounds are counted, since we too may stall."""
        with contextlib.suppress(ConnectionClosed):
            while True:
                await asyncio.sleep(PING_INTERVAL_S)
                if self._pending and not await self._answers_ping():
                    self._lost_reason = f"the server answered nothing for {PING_INTERVAL_S * _MISSED_PINGS:g} s"
                    return self.abort()

    async def _answers_ping(self) -> bool:
        async def ping() -> None:
            with contextlib.suppress(ConnectionClosed):
                await (await self._socket.ping())

        pong = asyncio.create_task(ping())
        try:
            for _ in range(_MISSED_PINGS):
                await asyncio.wait([pong], timeout=PING_INTERVAL_S)
            return pong.done() or not self._pending
        finally:
            pong.cancel()

    def _lost_error(self) -> ServerError:
        reason = (
            str(self._closing_error["data"].get("message")).rstrip(".") if self._closing_error else self._lost_reason
        )
        return self._lost_kind(
            f"The session is lost, and its episode with it: {reason}. Call connect() and reset() to start another.",
            ErrorCode.SESSION_ERROR.value,
        )


def _error_detail(body: bytes) -> str:
    try:
        return one_line(str(json.loads(body)["detail"]), 300)
    except (ValueError, LookupError, TypeError):
        return ""
