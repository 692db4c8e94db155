"""This module puts the tools behind MCP's official SDK, in version 1 or 2.

vLLM needs version 2 and OpenEnv needs version 1, so either may be installed. They differ in how handlers are
registered, and in where a session keeps its state. The SDK is slow to import, so nothing imports this module before it
is needed.
"""

import base64
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from importlib.metadata import version
from typing import Any

import jsonschema
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from rlmenv import __version__
from rlmenv.server.agent_tools import tools
from rlmenv.server.agent_tools.repls import AgentRepl
from rlmenv.server.repl_pool import ReplPool
from rlmenv.text import encodable

_IS_VERSION_1 = version("mcp").startswith("1.")


def http_sessions(pool: ReplPool, idle_timeout_s: float) -> StreamableHTTPSessionManager:
    """Make the SDK's session manager for the HTTP transport."""
    server = _server_1(pool) if _IS_VERSION_1 else _server_2(pool, lambda request: _repl_of_session(pool, request))
    return StreamableHTTPSessionManager(server, json_response=True, session_idle_timeout=idle_timeout_s)


async def serve_stdio(pool: ReplPool) -> None:
    """Serve one agent until it closes standard input."""
    with closing(AgentRepl(pool)) as repl:
        server = _server_1(pool) if _IS_VERSION_1 else _server_2(pool, lambda _: repl)
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())


def _server_1(pool: ReplPool) -> Any:
    @asynccontextmanager
    async def session(_: object) -> AsyncIterator[AgentRepl]:  # Version 1 enters a lifespan once for each session.
        with closing(AgentRepl(pool)) as repl:
            yield repl

    async def list_tools() -> list[types.Tool]:
        return _list_tools(pool).tools

    async def call_tool(name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await _call_tool(server.request_context.lifespan_context, name, arguments)

    server = _server(pool, lifespan=session)
    server.list_tools()(list_tools)
    server.call_tool(validate_input=False)(call_tool)
    return server


def _server_2(pool: ReplPool, repl_for: Callable[[Any], AgentRepl]) -> Any:
    async def list_tools(request: Any, params: Any) -> types.ListToolsResult:
        return _list_tools(pool)

    async def call_tool(request: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        return await _call_tool(repl_for(request), params.name, params.arguments or {})

    return _server(pool, on_list_tools=list_tools, on_call_tool=call_tool)


def _repl_of_session(pool: ReplPool, request: Any) -> AgentRepl:
    """Find or make the REPL of a request's HTTP session, in version 2, whose one lifespan all sessions share."""
    # The SDK means `Connection` for a session's state and clean-up, but gives a handler no public way to it.
    connection = request.session._connection
    if "repl" not in connection.state:
        connection.state["repl"] = connection.exit_stack.enter_context(closing(AgentRepl(pool)))
    repl: AgentRepl = connection.state["repl"]
    return repl


def _server(pool: ReplPool, **handlers: Any) -> Any:
    return Server("rlmenv", version=__version__, instructions=tools.instructions(pool), **handlers)


def _list_tools(pool: ReplPool) -> types.ListToolsResult:
    return types.ListToolsResult.model_validate({"tools": tools.list_tools(pool)})


async def _call_tool(repl: AgentRepl, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
    schemas = {tool["name"]: tool["inputSchema"] for tool in tools.list_tools(repl.pool)}
    if mistake := next(jsonschema.Draft202012Validator(schemas.get(name, {})).iter_errors(arguments), None):
        reply = tools.ToolReply(f"Input validation error: {mistake.message}", failed=True)
    else:
        reply = await tools.call_tool(repl, name, arguments)
    text = encodable(reply.text)  # A lone surrogate would end the session.
    # The versions spell their fields differently in Python, but both read the protocol's own names.
    images = [
        {"type": "image", "mimeType": kind, "data": base64.b64encode(data).decode()} for kind, data in reply.images
    ]
    return types.CallToolResult.model_validate(
        {"content": [{"type": "text", "text": text}, *images], "isError": reply.failed}
    )
