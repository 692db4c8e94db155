"""This module serves `/ws`, where one socket is one session and every message gets one reply, in order."""

import asyncio
import contextlib
import sys
import time
from typing import Any

from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from rlmenv.protocol import ErrorCode, Feature, encode
from rlmenv.server.access import SUBPROTOCOL
from rlmenv.server.json_rpc import answer_rpc, refusal_reply
from rlmenv.server.repl_adapter import REPLAdapter
from rlmenv.server.responses import RequestError, decoded, validated
from rlmenv.server.served_environment import ServedEnvironment
from rlmenv.server.sessions import Session
from rlmenv.server.uploads import Offer
from rlmenv.text import one_line

CONNECTION_LOST = "rlmenv.connection_lost"
"""Our server's ASGI extension. Its `future` is done once the connection has ended, whatever is still unread."""

_MAX_WAITING_BYTES = 64 * 2**20
_FIELDS = frozenset({"type", "data", "timeout_s"})


class SocketEndpoint:
    """This ASGI app serves sessions on WebSockets.

    With `rpc_only`, messages are bare JSON-RPC, as on OpenEnv's `/mcp` socket.
    """

    def __init__(self, served: ServedEnvironment, *, rpc_only: bool = False) -> None:
        self._served = served
        self._rpc_only = rpc_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        subprotocol = SUBPROTOCOL if SUBPROTOCOL in scope.get("subprotocols", ()) else None
        with contextlib.suppress(OSError):  # The client has gone.
            await send({"type": "websocket.accept", "subprotocol": subprotocol})
            try:
                await self._serve(await self._session(scope), scope, receive, send)
            except RequestError as refusal:
                await _send_last(send, {"type": "websocket.send", "text": encode(self._closing_error(refusal))})
            await _send_last(send, {"type": "websocket.close"})

    def _closing_error(self, refusal: RequestError) -> dict[str, Any]:
        if self._rpc_only:
            return refusal_reply(self._served, refusal)
        return {"type": "error", "data": self._served.report_error(refusal)}

    async def _session(self, scope: Scope) -> Session:
        session_id = QueryParams(scope["query_string"]).get("session_id")
        session = self._served.sessions.find(session_id) if session_id else await self._served.sessions.open()
        if session.attached:
            raise RequestError(ErrorCode.SESSION_ERROR, "That session already has a socket.")
        session.attached, session.used_at = True, time.monotonic()
        return session

    async def _serve(self, session: Session, scope: Scope, receive: Receive, send: Send) -> None:
        """Messages are received during a step too, so that a client's disconnection ends the step."""
        waiting: asyncio.Queue[str | bytes] = asyncio.Queue()
        handler = _MessageHandler(self._served, session, self._rpc_only)
        receiving = asyncio.create_task(_receive_messages(receive, waiting))
        tasks = [receiving, asyncio.create_task(handler.run(waiting, send))]
        try:
            endings: list[asyncio.Future[Any]] = [*tasks, session.ended]
            if lost := scope.get("extensions", {}).get(CONNECTION_LOST):
                endings.append(lost["future"])
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if session.ended.done():
                raise RequestError(ErrorCode.SESSION_ERROR, session.ended.result())
        finally:
            for task in tasks:
                task.cancel()
            session.attached = False
            if not session.outlives_socket:
                await self._served.sessions.close(session)
            await asyncio.gather(*tasks, return_exceptions=True)


async def _receive_messages(receive: Receive, waiting: asyncio.Queue[str | bytes]) -> None:
    size = 0  # Of the messages since the queue was last empty.
    while (event := await receive())["type"] == "websocket.receive":
        raw = event["bytes"] if event.get("text") is None else event["text"]
        size = sys.getsizeof(raw) + (0 if waiting.empty() else size)
        waiting.put_nowait(raw)
        del event, raw  # An idle session must not keep its last message alive.
        if size > _MAX_WAITING_BYTES and waiting.qsize() > 1:
            await waiting.join()  # Only `CONNECTION_LOST` shows a disconnection meanwhile.


async def _send_last(send: Send, event: dict[str, Any]) -> None:
    with contextlib.suppress(RuntimeError):  # The transport has already closed the socket.
        await send(event)


class _MessageHandler:
    def __init__(self, served: ServedEnvironment, session: Session, rpc_only: bool) -> None:
        self._served = served
        self._session = session
        self._rpc_only = rpc_only

    async def run(self, waiting: asyncio.Queue[str | bytes], send: Send) -> None:
        while (reply := await self._reply(await waiting.get())) is not None:
            await send({"type": "websocket.send", "text": reply})
            waiting.task_done()

    async def _reply(self, raw: str | bytes) -> str | None:
        """Return the reply to a message, or `None` if the client asks to close."""
        data = None
        try:
            async with self._session as session:
                adapter = session.adapter
                if self._rpc_only:
                    return encode(await answer_rpc(self._served, raw, session))
                if isinstance(adapter, REPLAdapter) and adapter.uploads.expects_piece:
                    if isinstance(raw, bytes):
                        self._served.metrics.uploaded.inc(len(raw))
                        return encode({"type": "upload", "data": {"missing": await adapter.uploads.add(raw)}})
                    adapter.uploads.abandon()  # Its reset was given up, and others may be waiting for that context.
                kind, data, message = await _read(raw)
                if kind == "close":
                    return None
                kind, reply = await self._answer(kind, data, message)
                return encode({"type": kind, "data": reply})
        except Exception as error:
            return encode({"type": "error", "data": self._served.report_error(error, data)})

    async def _answer(self, kind: object, data: dict[str, Any], message: dict[str, Any]) -> tuple[str, Any]:
        served, session, adapter = self._served, self._session, self._session.adapter
        match kind:
            case "step":
                if "data" not in message:
                    raise RequestError.invalid('A step needs its action under "data".')
                limit = {"timeout_s": message["timeout_s"]} if "timeout_s" in message else {}
                return "observation", await served.step(session, data, limit)
            case "reset":
                return "observation", await served.reset(session, data)
            case "state":
                return "state", await adapter.state()
            case "give_up" if isinstance(adapter, REPLAdapter) and Feature.GIVE_UP in adapter.features:
                return "observation", await served.give_up(session, adapter)
            case "hello":
                return "hello", {"features": adapter.features}
            case "fork":
                branch = await served.sessions.open(adapter.fork)
                branch.in_episode = session.in_episode
                return "session", {"session_id": branch.id}
            case "upload" if isinstance(adapter, REPLAdapter):
                return "upload", {"missing": await adapter.uploads.offer(validated(Offer, data, "upload"))}
            case "mcp":
                return "mcp", await answer_rpc(served, data, session)
        name = one_line(kind) if isinstance(kind, str) else "(not text)"
        raise RequestError(ErrorCode.UNKNOWN_TYPE, f"Unknown message type: {name}. Send reset, step, state or close.")


async def _read(raw: str | bytes) -> tuple[object, dict[str, Any], dict[str, Any]]:
    message = await decoded(raw)
    if not isinstance(message, dict) or not isinstance(data := message.get("data", {}), dict):
        raise RequestError.invalid('A message is an object like {"type": "step", "data": {...}}.')
    if not _FIELDS.issuperset(message) and message.get("type") in ("reset", "step", "state"):
        raise RequestError.invalid('A message has only "type" and "data". Put its arguments inside "data".')
    return message.get("type", ""), data, message
