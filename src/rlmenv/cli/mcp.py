"""`rlmenv mcp` gives an agent a sandboxed REPL, as an MCP server on standard input and output."""

import asyncio
import os
import signal
import sys
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.flags import DEFAULTS, option
from rlmenv.cli.output import say
from rlmenv.errors import ConfigError, InputError
from rlmenv.llm.model_strings import load_model
from rlmenv.server.agent_tools.repls import ReplPool

app = flags.subcommand()


@app.command()
def mcp(
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs: the REPL's `context`.")] = None,
    sub_model: Annotated[str | None, option("The model behind llm_query.", "none")] = None,
    base_url: flags.BaseUrl = None,
    max_llm_calls: Annotated[int | None, option("Model calls in all.", DEFAULTS["max_llm_calls"])] = None,
    max_output_length: Annotated[
        int | None, option("Characters of a cell's output.", DEFAULTS["max_output_length"])
    ] = None,
    step_timeout_s: flags.StepTimeout = None,
    memory_limit_mb: flags.MemoryLimit = None,
    isolation: flags.Isolation = None,
    readable_paths: flags.ReadablePaths = None,
) -> None:
    """Give an agent a sandboxed Python REPL over these files, as an MCP server on standard input and output."""
    options = flags.given(locals(), ("max_llm_calls", "max_output_length", *flags.SANDBOX))
    if any(path == "-" or os.path.abspath(path) in ("/dev/stdin", "/dev/fd/0") for path in paths or ()):
        raise InputError("Standard input carries the protocol, so it cannot be the context too. Name a file.")
    if base_url and not sub_model:
        raise ConfigError("--base-url needs --sub-model, the name of a model on that server.")
    if sub_model:
        options["sub_model"] = load_model(sub_model, base_url=base_url)
    pool = ReplPool(paths, options, max_sessions=1, on_notice=say)

    from rlmenv.server.agent_tools.sdk import serve_stdio  # Last, so that bad input is refused quickly.

    if sys.stdin.isatty():
        say("Waiting for an MCP client on standard input. An agent's host should start this command; Ctrl-C ends it.")
    # The SDK's read of standard input cannot be cancelled, so Ctrl-C would hang. The sandbox ends with this process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve_stdio(pool))
