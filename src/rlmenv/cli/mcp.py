"""`rlmenv mcp` gives an agent a sandboxed REPL, as an MCP server on standard input and output."""

import asyncio
import os
import signal
import sys
from typing import Annotated, Any

import typer

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import DEFAULTS, option
from rlmenv.cli.models import subcall_client, with_time_for_requests
from rlmenv.cli.output import say, with_flag_names
from rlmenv.episode.outputs import Delivery, out_folder
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import Inputs, load_inputs
from rlmenv.inputs.loaded import remove_scratch_folders
from rlmenv.server.repl_pool import ReplPool
from rlmenv.types import DEFAULT_MAX_STEPS

app = flags.subcommand()

_LIMITS: flags.Group = {
    "max_llm_calls": (int, option("Model calls in all.", DEFAULTS["max_llm_calls"])),
    "max_total_tokens": (int, option("Tokens in all.", DEFAULTS["max_total_tokens"])),
    "max_cost_usd": (float, option("Dollars in all. An unknown model needs --price too.", "none")),
    "max_batch_workers": flags.TREE_LIMITS["max_batch_workers"],
    "max_iterations": (int, option("Model turns for each question to ask.", DEFAULT_MAX_STEPS)),
}
_FILES_OUT: flags.Group = {name: flags.WORK[name] for name in ("out", "max_out_bytes")}


@app.command(cls=Command)
@with_flags(
    {"Reading the input": flags.LOADING, "Files out": _FILES_OUT}
    | {"The model for ask and llm_query": flags.ENDPOINT | flags.REQUESTS | flags.SUB_PROMPT | _LIMITS}
    | flags.SANDBOX_SECTION
)
def mcp(
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs: the REPL's `context`.")] = None,
    model: Annotated[str | None, option("The model for ask and llm_query.", "none", "--sub-model", "--model")] = None,
    **shared: Any,
) -> None:
    """Give an agent a sandboxed Python REPL over these files, as an MCP server on standard input and output."""
    arguments = locals() | shared
    options = with_time_for_requests(flags.given(arguments, ("max_out_bytes", *_LIMITS, *flags.SANDBOX)), shared)
    if any(path == "-" or os.path.abspath(path) in ("/dev/stdin", "/dev/fd/0") for path in paths or ()):
        raise InputError("Standard input carries the protocol, so it cannot be the context too. Name a file.")
    if shared["base_url"] and not model:
        raise ConfigError("--base-url needs --sub-model, the name of a model on that server.")
    if model:
        options["sub_model"] = subcall_client(arguments)
    out, inputs = out_folder(shared["out"]), Inputs("")
    if paths:
        loading: dict[str, Any] = flags.given(shared, flags.LOADING) | {"skip": [out] if out else []}
        inputs = load_inputs(*paths, on_notice=lambda line: say(with_flag_names(line)), **loading)
    delivery = Delivery(out, options.get("max_out_bytes", DEFAULTS["max_out_bytes"]))
    pool = ReplPool(inputs, options, max_sessions=2, delivery=delivery)  # The agent's own REPL, and that of `ask`.

    from rlmenv.server.agent_tools.sdk import serve_stdio  # Last, so that bad input is refused quickly.

    if sys.stdin.isatty():
        say("Waiting for an MCP client on standard input. An agent's host should start this command; Ctrl-C ends it.")

    async def serve() -> None:
        for each in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(each, _end_at_once, each)
        await serve_stdio(pool)

    asyncio.run(serve())


def _end_at_once(number: int) -> None:
    """The SDK's read of standard input cannot be cancelled, so an orderly exit would hang. The sandbox ends too."""
    remove_scratch_folders()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
