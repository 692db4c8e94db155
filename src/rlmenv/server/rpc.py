"""OpenEnv's JSON-RPC dialect for `/mcp`: its session methods, and the tools of an environment's `mcp_client`."""

from typing import Any

from rlmenv.env.wire import decode
from rlmenv.server.failures import Refusal
from rlmenv.server.service import Service
from rlmenv.server.sessions import Session
from rlmenv.text import one_line

_PARSE_ERROR = -32700
_INVALID_REQUEST = -32600
_METHOD_NOT_FOUND = -32601
_INVALID_PARAMS = -32602
_INTERNAL_ERROR = -32603
_SERVER_ERROR = -32000


class _RPCError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    def reply(self, request_id: object = None, data: object = None) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": request_id, "error": {"code": self.code, "message": str(self), "data": data}}


async def _read(raw: str | bytes | dict[str, Any]) -> dict[str, Any]:
    try:
        request = raw if isinstance(raw, dict) else await decode(raw)
    except ValueError as error:
        raise _RPCError(_PARSE_ERROR, f"Parse error: {error}") from None
    if not isinstance(request, dict) or request.get("jsonrpc") != "2.0":
        raise _RPCError(_INVALID_REQUEST, 'Invalid request: send an object with "jsonrpc": "2.0" and a "method".')
    return request


async def answer_rpc(service: Service, raw: str | bytes | dict[str, Any], own: Session | None) -> dict[str, Any]:
    """`own` is the session of the socket that asks, already held by the caller."""
    request_id = None
    try:
        request = await _read(raw)
        request_id = request.get("id")
        method, params = request.get("method"), request.get("params", {})
        if not isinstance(method, str) or not isinstance(params, dict):
            raise _RPCError(_INVALID_REQUEST, 'Invalid request: "method" must be text and "params" an object.')
        return {"jsonrpc": "2.0", "id": request_id, "result": await _result(service, method, params, own)}
    except _RPCError as error:
        return error.reply(request_id)
    except Refusal as refusal:
        code = _INVALID_PARAMS if refusal.status == 404 else _SERVER_ERROR
        return _RPCError(code, service.failure(refusal)["message"]).reply(request_id, refusal.details or None)
    except Exception as error:
        return _RPCError(_INTERNAL_ERROR, service.failure(error)["message"]).reply(request_id)


async def _result(service: Service, method: str, params: dict[str, Any], own: Session | None) -> Any:
    if method == "openenv/session/create":
        return {"session_id": (own or await service.sessions.open_lasting()).id}
    if method == "openenv/session/close":
        session = service.sessions.find(params.get("session_id"))
        if session is own:
            raise _RPCError(_INVALID_REQUEST, "A socket ends its own session by closing.")
        await service.sessions.close(session)
        return {"session_id": session.id, "closed": True}
    if method not in ("tools/list", "tools/call"):
        raise _RPCError(_METHOD_NOT_FOUND, f"Method not found: {one_line(method)}")
    if method == "tools/call" and not params.get("name"):
        raise _RPCError(_INVALID_PARAMS, 'tools/call needs the tool\'s "name".')
    if own is not None:
        return await _use_tools(own.driver.env, method, params)
    async with service.sessions.borrow(params.get("session_id")) as session:
        return await _use_tools(session.driver.env, method, params)


async def _use_tools(env: object, method: str, params: dict[str, Any]) -> Any:
    client = getattr(env, "mcp_client", None)
    if client is None:
        raise _RPCError(_INTERNAL_ERROR, "Environment does not support MCP")
    async with client:
        if method == "tools/list":
            return {"tools": [tool.model_dump() for tool in await client.list_tools()]}
        return await client.call_tool(name=params["name"], arguments=params.get("arguments", {}))
