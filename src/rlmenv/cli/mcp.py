"""`rlmenv mcp`."""

import os
import signal
import sys
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.failures import say
from rlmenv.errors import ConfigError, InputError


def mcp(
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs: the REPL's `context`.")] = None,
    sub_model: Annotated[str | None, typer.Option(help="The model behind llm_query. Default: none.")] = None,
    base_url: flags.BaseUrl = None,
    max_llm_calls: Annotated[int | None, typer.Option(help="Model calls in all. Default: 2000.")] = None,
    max_output_length: Annotated[int | None, typer.Option(help="Characters of a cell's output. Default: 8192.")] = None,
    step_timeout_s: flags.StepTimeout = None,
    memory_limit_mb: flags.MemoryLimit = None,
    isolation: flags.Isolation = None,
    readable_paths: flags.ReadablePaths = None,
) -> None:
    """Give an agent a sandboxed Python REPL over these files, as an MCP server on standard input and output."""
    import asyncio

    from rlmenv.llm.factory import load_model
    from rlmenv.server.agent_tools.repls import ReplPool

    if any(path == "-" or os.path.abspath(path) in ("/dev/stdin", "/dev/fd/0") for path in paths or ()):
        raise InputError("Standard input carries the protocol, so it cannot be the context too. Name a file.")
    if base_url and not sub_model:
        raise ConfigError("--base-url needs --sub-model, the name of a model on that server.")
    options = flags.given(
        sub_model=load_model(sub_model, base_url=base_url) if sub_model else None,
        max_llm_calls=max_llm_calls,
        max_output_length=max_output_length,
        step_timeout_s=step_timeout_s,
        memory_limit_mb=memory_limit_mb,
        isolation=isolation,
        readable_paths=readable_paths or None,
    )
    pool = ReplPool(paths, options, max_sessions=1, on_notice=say)

    from rlmenv.server.agent_tools.sdk import serve_stdio  # Last, so that bad input is refused quickly.

    if sys.stdin.isatty():
        say("Waiting for an MCP client on standard input. An agent's host should start this command; Ctrl-C ends it.")
    # The SDK's read of standard input cannot be cancelled, so Ctrl-C would hang. The sandbox ends with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve_stdio(pool))
