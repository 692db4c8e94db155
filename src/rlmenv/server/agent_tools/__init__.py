"""This package gives an agent that speaks MCP a persistent sandboxed REPL over the operator's files."""
