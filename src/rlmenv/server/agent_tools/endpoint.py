"""`/mcp`: the agents' tools over streamable HTTP."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlmenv.checks import require_amount
from rlmenv.concurrency import in_thread
from rlmenv.env.wire import decode
from rlmenv.inputs import Source
from rlmenv.server.agent_tools.repls import ReplPool
from rlmenv.server.agent_tools.tools import list_tools
from rlmenv.server.bodies import json_response, read_body
from rlmenv.server.failures import Refusal
from rlmenv.server.rpc import INVALID_REQUEST, PARSE_ERROR, error_reply

_MAX_OPENING_BYTES = 1 << 20


class AgentEndpoint:
    """An ASGI app that gives each MCP session a REPL over `paths`. Serve it inside `lifespan()`.

    Args:
        paths: Files, folders or globs. They are read here, once.
        options: Keyword options of `REPLEnvironment`. Those that shape only an episode have no effect.
        max_sessions: How many REPLs may be alive at once.
        allowed_models: The models, besides the operator's own, that a sub-call may name.
        idle_timeout_s: How long a session lasts after its last request.
    """

    def __init__(
        self,
        paths: Sequence[Source] | None = None,
        options: Mapping[str, Any] | None = None,
        max_sessions: int = 64,
        *,
        allowed_models: Sequence[str] = (),
        idle_timeout_s: float = 3600.0,
    ) -> None:
        require_amount("idle_timeout_s", idle_timeout_s)
        self._pool = ReplPool(paths, options, max_sessions, allowed_models=allowed_models)
        self._idle_timeout_s = idle_timeout_s
        self._serving = False
        self._sdk: asyncio.Future[ASGIApp] | None = None
        self._host: asyncio.Task[None] | None = None

    @property
    def live_sessions(self) -> int:
        """How many sessions hold a REPL."""
        return self._pool.live

    @property
    def has_work(self) -> bool:
        """Whether stopping now would cut a cell short."""
        return bool(self._pool.running)

    def stop_cells(self) -> None:
        """Answer each running cell with an error."""
        for cell in self._pool.running:
            cell.cancel()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Ends every session, with its REPL, on the way out."""
        self._serving = True
        try:
            yield
        finally:
            host, self._serving, self._host, self._sdk = self._host, False, None, None
            if host is not None:
                host.cancel()
                await asyncio.wait([host])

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
            except Refusal as refusal:
                error = error_reply(None, INVALID_REQUEST, str(refusal))
                return await json_response(error, refusal.status)(scope, receive, send)
            if (reply := await self._without_session(body)) is not None:
                await json_response(reply)(scope, receive, send)
            else:
                await self._through_sdk(scope, _replaying(body, receive), send)

    async def _without_session(self, body: bytes) -> dict[str, Any] | None:
        """The reply to anything but `initialize`. OpenEnv's tools send such requests, and want JSON-RPC with a 200."""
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
            self._host = asyncio.create_task(self._host_sdk(self._sdk))
        app = await asyncio.shield(self._sdk)
        await app(scope, receive, send)

    async def _host_sdk(self, ready: asyncio.Future[ASGIApp]) -> None:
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


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
