"""MCP: a persistent sandboxed REPL for an agent, over the operator's files."""

from rlmenv.server.agent_tools.endpoint import AgentEndpoint

__all__ = ["AgentEndpoint"]
