"""This module puts the tools behind MCP's official SDK.

The SDK is slow to import, so nothing imports this module before it is needed.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from rlmenv.server.agent_tools import tools
from rlmenv.server.agent_tools.repls import AgentRepl, ReplPool


def http_sessions(pool: ReplPool, idle_timeout_s: float) -> StreamableHTTPSessionManager:
    """Make the SDK's session manager for the HTTP transport."""
    return StreamableHTTPSessionManager(_server(pool), json_response=True, session_idle_timeout=idle_timeout_s)


async def serve_stdio(pool: ReplPool) -> None:
    """Serve one agent until it closes standard input."""
    server = _server(pool)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _server(pool: ReplPool) -> Server[AgentRepl, Any]:
    @asynccontextmanager
    async def session(_: object) -> AsyncIterator[AgentRepl]:  # The SDK enters a lifespan once for each session.
        repl = AgentRepl(pool)
        try:
            yield repl
        finally:
            repl.close()

    server: Server[AgentRepl, Any] = Server("rlmenv", version("rlmenv"), tools.instructions(pool), lifespan=session)

    async def list_tools() -> list[types.Tool]:
        return [types.Tool.model_validate(tool) for tool in tools.list_tools(pool)]

    async def call_tool(name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        reply = await tools.call_tool(server.request_context.lifespan_context, name, arguments)
        text = reply.text.encode(errors="backslashreplace").decode()  # A lone surrogate would end the session.
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], isError=reply.failed)

    server.list_tools()(list_tools)  # type: ignore[no-untyped-call]
    server.call_tool()(call_tool)
    return server
