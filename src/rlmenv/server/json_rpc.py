"""This module answers OpenEnv's JSON-RPC dialect: its session methods, and calls to an environment's tools."""

from typing import Any

from rlmenv.protocol import decode
from rlmenv.server.responses import RequestError
from rlmenv.server.served_environment import ServedEnvironment
from rlmenv.server.sessions import Session
from rlmenv.text import one_line

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
_METHOD_NOT_FOUND = -32601
_INVALID_PARAMS = -32602
_INTERNAL_ERROR = -32603
_SERVER_ERROR = -32000


class _RPCError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def _read(raw: str | bytes | dict[str, Any]) -> dict[str, Any]:
    try:
        request = raw if isinstance(raw, dict) else await decode(raw)
    except ValueError as error:
        raise _RPCError(PARSE_ERROR, f"Parse error: {error}") from None
    if not isinstance(request, dict) or request.get("jsonrpc") != "2.0":
        raise _RPCError(INVALID_REQUEST, 'Invalid request: send an object with "jsonrpc": "2.0" and a "method".')
    return request


async def answer_rpc(
    served: ServedEnvironment, raw: str | bytes | dict[str, Any], own: Session | None
) -> dict[str, Any]:
    """Answer one request. `own` is the session of the socket that asks, which the caller already holds."""
    request_id = None
    try:
        request = await _read(raw)
        request_id = request.get("id")
        method, params = request.get("method"), request.get("params", {})
        if not isinstance(method, str) or not isinstance(params, dict):
            raise _RPCError(INVALID_REQUEST, 'Invalid request: "method" must be text and "params" an object.')
        return {"jsonrpc": "2.0", "id": request_id, "result": await _result(served, method, params, own)}
    except _RPCError as error:
        return error_reply(request_id, error.code, str(error))
    except RequestError as refusal:
        return refusal_reply(served, refusal, request_id)
    except Exception as error:
        return error_reply(request_id, _INTERNAL_ERROR, served.report_error(error)["message"])


def refusal_reply(served: ServedEnvironment, refusal: RequestError, request_id: object = None) -> dict[str, Any]:
    """Make the JSON-RPC reply for a request that the server turned down."""
    code = _INVALID_PARAMS if refusal.status in (404, 422) else _SERVER_ERROR
    return error_reply(request_id, code, served.report_error(refusal)["message"], refusal.details or None)


def error_reply(request_id: object, code: int, message: str, data: object = None) -> dict[str, Any]:
    """Make a JSON-RPC error reply."""
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message, "data": data}}


async def _result(served: ServedEnvironment, method: str, params: dict[str, Any], own: Session | None) -> Any:
    if method == "openenv/session/create":
        return {"session_id": (own or await served.sessions.open_persistent()).id}
    if method == "openenv/session/close":
        session = served.sessions.find(params.get("session_id"))
        if session is own:
            raise _RPCError(INVALID_REQUEST, "A socket ends its own session by closing.")
        await served.sessions.close(session)
        return {"session_id": session.id, "closed": True}
    if method not in ("tools/list", "tools/call"):
        raise _RPCError(_METHOD_NOT_FOUND, f"Method not found: {one_line(method)}")
    if method == "tools/call" and not params.get("name"):
        raise _RPCError(_INVALID_PARAMS, 'tools/call needs the tool\'s "name".')
    if own is not None:
        return await _use_tools(served, own, method, params)
    async with served.sessions.borrow(params.get("session_id")) as session:
        return await _use_tools(served, session, method, params)


async def _use_tools(served: ServedEnvironment, session: Session, method: str, params: dict[str, Any]) -> Any:
    """List or call tools through the environment's `mcp_client`, or else as steps."""
    name, arguments = params.get("name"), params.get("arguments", {})
    if (client := getattr(session.adapter.env, "mcp_client", None)) is not None:
        async with client:
            if method == "tools/list":
                return {"tools": [tool.model_dump() for tool in await client.list_tools()]}
            return await client.call_tool(name=name, arguments=arguments)
    if not served.steps_through_tools:
        raise _RPCError(_INTERNAL_ERROR, "Environment does not support MCP")
    if method == "tools/list":
        return {"tools": (await served.step(session, {"type": "list_tools"}, {}))["observation"]["tools"]}
    step = await served.step(session, {"type": "call_tool", "tool_name": name, "arguments": arguments}, {})
    return step["observation"] | {"reward": step["reward"], "done": step["done"]}
