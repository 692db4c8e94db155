"""What clients and agents rely on. Add to these lists, but never rename or remove."""

from starlette.routing import WebSocketRoute

from rlmenv import create_app, create_repl_app
from tests.server.support import Add, Counter, Total, http

EVERY_APP = {
    "WS /ws",
    "POST /reset",
    "POST /step",
    "GET /state",
    "POST /sessions",
    "DELETE /sessions/{session_id}",
    "GET /health",
    "GET /metadata",
    "GET /schema",
    "GET /metrics",
    "GET /docs",
    "GET /openapi.json",
    "GET /list_environments",
    "GET /{env_name}/splits",
    "POST /{env_name}/tasks",
    "POST /{env_name}/num_tasks",
    "POST /{env_name}/task",
    "POST /{env_name}/task_range",
}


def routes_of(app):
    """All but the playground's own files. `ANY` marks an endpoint that sorts out methods itself."""
    return {
        f"{method} {route.path}"
        for route in app.routes
        for method in (["WS"] if isinstance(route, WebSocketRoute) else route.methods or ["ANY"])
        if method != "HEAD" and not route.path.startswith("/web/")
    }


def test_the_routes_and_the_agents_tools_keep_their_names(repl_url):
    assert routes_of(create_app(Counter, Add, Total)) == EVERY_APP | {"POST /mcp", "WS /mcp"}
    assert routes_of(create_repl_app()) == EVERY_APP | {"ANY /mcp", "ANY /", "GET /web"}
    assert "ANY /v1/{path:path}" in routes_of(create_repl_app(chat=True, sub_model=str))
    listed = http("POST", f"{repl_url}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json()
    arguments = {tool["name"]: list(tool["inputSchema"]["properties"]) for tool in listed["result"]["tools"]}
    assert arguments == {"run_python": ["code"], "describe_context": [], "list_variables": []}
