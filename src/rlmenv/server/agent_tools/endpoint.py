"""This module serves the agents' tools at `/mcp`, in MCP's streamable HTTP transport."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlmenv.concurrency import in_thread
from rlmenv.protocol import decode
from rlmenv.server.agent_tools.tools import list_tools
from rlmenv.server.http_routes import read_body
from rlmenv.server.json_rpc import INVALID_REQUEST, PARSE_ERROR, error_reply
from rlmenv.server.repl_pool import ReplPool
from rlmenv.server.responses import RequestError, json_response

_MAX_OPENING_BYTES = 1 << 20


class AgentEndpoint:
    """This ASGI app gives each MCP session a REPL from `pool`. Serve it inside `lifespan()`."""

    def __init__(self, pool: ReplPool, idle_timeout_s: float) -> None:
        self._pool = pool
        self._idle_timeout_s = idle_timeout_s
        self._serving = False
        self._sdk: asyncio.Future[ASGIApp] | None = None
        self._sdk_task: asyncio.Task[None] | None = None

    @property
    def has_work(self) -> bool:
        """This is true if stopping now would cut a cell short."""
        return bool(self._pool.running)

    def stop_cells(self) -> None:
        """Answer each running cell with an error."""
        for cell in self._pool.running:
            cell.cancel()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Serve for the length of the block, and then end every session with its REPL."""
        self._serving = True
        try:
            yield
        finally:
            sdk_task, self._serving, self._sdk_task, self._sdk = self._sdk_task, False, None, None
            if sdk_task is not None:
                sdk_task.cancel()
                await asyncio.wait([sdk_task])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if request.method not in ("POST", "DELETE"):
            # The server never speaks first, and an open event stream would keep an idle session from ending.
            await Response(status_code=405, headers={"Allow": "POST, DELETE"})(scope, receive, send)
        elif request.method == "DELETE" or "mcp-session-id" in request.headers:
            await self._through_sdk(scope, receive, send)
        else:
            try:
                body = await read_body(request, _MAX_OPENING_BYTES)
            except RequestError as refusal:
                error = error_reply(None, INVALID_REQUEST, str(refusal))
                return await json_response(error, refusal.status)(scope, receive, send)
            if (reply := await self._without_session(body)) is not None:
                await json_response(reply)(scope, receive, send)
            else:
                await self._through_sdk(scope, _with_body(body, receive), send)

    async def _without_session(self, body: bytes) -> dict[str, Any] | None:
        """Answer anything but `initialize`. OpenEnv's tools send such requests, and want JSON-RPC with a 200."""
        try:
            message = await decode(body)
        except ValueError:
            return error_reply(None, PARSE_ERROR, "The request is not JSON.")
        fields = message if isinstance(message, dict) else {}
        request_id = fields["id"] if isinstance(fields.get("id"), str | int) else None
        match fields.get("method"):
            case "initialize":
                return None
            case "tools/list":
                return {"jsonrpc": "2.0", "id": request_id, "result": {"tools": list_tools(self._pool)}}
        advice = "There is no session. Send initialize first, then its Mcp-Session-Id header with each request."
        return error_reply(request_id, INVALID_REQUEST, advice)

    async def _through_sdk(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._serving:
            raise RuntimeError("AgentEndpoint is not running. Serve it inside `async with endpoint.lifespan()`.")
        if self._sdk is None:
            self._sdk = asyncio.get_running_loop().create_future()
            self._sdk_task = asyncio.create_task(self._run_sdk(self._sdk))
        app = await asyncio.shield(self._sdk)
        await app(scope, receive, send)

    async def _run_sdk(self, ready: asyncio.Future[ASGIApp]) -> None:
        """The SDK's task group must be entered and left by one task, which no single request can be."""
        try:
            sdk = await in_thread(importlib.import_module, "rlmenv.server.agent_tools.sdk")
            sessions = sdk.http_sessions(self._pool, self._idle_timeout_s)
            async with sessions.run():
                ready.set_result(sessions.handle_request)
                await asyncio.Event().wait()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:
            ready.cancel()


def _with_body(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
