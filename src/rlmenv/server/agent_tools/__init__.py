"""MCP: a persistent sandboxed REPL for an agent, over the operator's files."""
