"""`rlmenv serve` serves the REPL environment, or a user's own, to OpenEnv clients."""

import os
from typing import Annotated, Any

import typer
from fastapi import FastAPI

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import DEFAULTS, MIB, default_of, option, size_option
from rlmenv.cli.models import (
    Flags,
    load_shaped_reward,
    require_model_for_base_url,
    subcall_client,
    with_time_for_requests,
)
from rlmenv.cli.output import say
from rlmenv.cli.serve_env import environment_app
from rlmenv.env.repl_environment import EnvOptions
from rlmenv.env.subcall_source import DEFAULT_HOSTED_MODEL
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.endpoints import HUGGING_FACE
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.model_strings import provider_of
from rlmenv.protocol import is_loopback
from rlmenv.rubrics import as_rubric
from rlmenv.server import Server, ServerOptions, create_repl_app, listen, run
from rlmenv.server.app import SERVER_OPTIONS
from rlmenv.server.served_environment import DEFAULT_MAX_SESSIONS

_HOST, _PORT = default_of(run, "host"), default_of(run, "port")
_DRAIN_TIMEOUT_S = default_of(Server, "drain_timeout_s")
_APP_OPTIONS = (
    *SERVER_OPTIONS,
    *("max_sessions", "tasks", "files", "allowed_models", "chat"),
    *("max_iterations", "context_preview_length", "rlm_max_depth", "rlm_max_iterations"),
    *flags.PROMPT,
    *flags.TREE_LIMITS,
    *flags.SANDBOX,
)
_MAX_OUTPUT_LENGTH = size_option(
    "Characters kept of a step's output.", DEFAULTS["max_output_length"], envvar="REPL_MAX_OUTPUT_LENGTH"
)

_NO_MODEL = "Sub-calls need a client's hf_token. For a model of its own, set HF_TOKEN or --model PROVIDER:NAME."
_NO_PRICE = (
    "--max-cost-usd needs a price, and this model is not a known one. "
    "Unless its server states one, resets or sub-calls will fail: set --price IN,OUT."
)

app = flags.subcommand()


@app.command(cls=Command)
@with_flags(
    {
        "The model for sub-calls and children": flags.ENDPOINT | flags.REQUESTS | flags.PROMPT | flags.SUB_PROMPT,
        **flags.JUDGE_SECTION,
        "Limits": flags.TREE_LIMITS,
        "Sandbox": flags.SANDBOX | {"max_output_length": (int, _MAX_OUTPUT_LENGTH)},
    }
)
def serve(
    ctx: typer.Context,
    env: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="Serve this environment, a class or a factory, in place of the REPL."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Also have --model answer OpenAI chat clients at /v1, as an RLM.")
    ] = False,
    host: Annotated[str, typer.Option(help="Any address but loopback needs --token or --no-auth.")] = _HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = _PORT,
    token: Annotated[str | None, typer.Option(envvar="RLMENV_TOKEN", help="The secret that clients must show.")] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", envvar="RLMENV_NO_AUTH", help="Let anyone who can connect run code.")
    ] = False,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-host",
            envvar=["RLMENV_ALLOW_HOST", "SPACE_HOST"],
            help="A name by which a tokenless server is reached.",
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", help="A web origin whose pages may connect.")
    ] = None,
    max_sessions: Annotated[
        int | None, option("Sessions at once.", DEFAULT_MAX_SESSIONS, envvar="MAX_CONCURRENT_ENVS")
    ] = None,
    idle_timeout_s: Annotated[
        float | None, option("Seconds a session may be silent.", ServerOptions.idle_timeout_s, "--idle-timeout")
    ] = None,
    drain_timeout_s: Annotated[
        float, typer.Option("--drain-timeout", help="Seconds that episodes get to finish after SIGTERM.")
    ] = _DRAIN_TIMEOUT_S,
    context_cache_mb: Annotated[
        int | None, size_option("Uploads kept. A bare number is MiB.", ServerOptions.context_cache_mb, unit=MIB)
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(help="A task file, or a family such as 'needle?size=1MB', for reset(task_id=...).")
    ] = None,
    rubric: flags.RubricSpec = None,
    files: Annotated[list[str] | None, typer.Option(help="A file, folder or glob for /mcp and --chat.")] = None,
    model: Annotated[
        str | None,
        typer.Option(
            envvar="LLM_MODEL",
            help="The model for sub-calls and chat, as for ask. A bare name with no --base-url means hf:NAME.",
        ),
    ] = None,
    allowed_models: Annotated[
        list[str] | None,
        typer.Option("--allow-model", help="Another model at the same endpoint that clients may name."),
    ] = None,
    max_iterations: Annotated[
        int | None,
        option(
            "Steps per episode, and turns per chat request.",
            f"{EnvOptions.max_iterations}, and clients may ask for more",
            envvar="REPL_MAX_ITERATIONS",
        ),
    ] = None,
    context_preview_length: Annotated[
        int | None,
        size_option(
            "Characters of the context shown.", DEFAULTS["context_preview_length"], envvar="REPL_CONTEXT_PREVIEW_LENGTH"
        ),
    ] = None,
    rlm_max_depth: Annotated[
        int | None,
        option(
            "Levels of recursion; 1 starts no children.",
            EnvOptions.rlm_max_depth,
            "--rlm-max-depth",
            "--max-depth",
            envvar="REPL_RLM_MAX_DEPTH",
        ),
    ] = None,
    rlm_max_iterations: Annotated[
        int | None, option("Model turns per child.", "the episode's steps", envvar="REPL_RLM_MAX_ITERATIONS")
    ] = None,
    **shared: Any,
) -> None:
    """Serve the REPL environment, or your own, to OpenEnv clients.

    Limits hold for each episode, and no client can raise them.
    """
    arguments = locals() | shared
    if not (is_loopback(host) or token or no_auth):
        raise ConfigError(
            f"Anyone who can reach {host} could run code here. Set --token (or RLMENV_TOKEN), or pass --no-auth."
        )
    arguments["allowed_hosts"] = [name.strip() for names in allowed_hosts or () for name in names.split(",")]
    served, notices = _repl_app(arguments) if env is None else (environment_app(ctx, arguments), [])
    server = Server(served, drain_timeout_s)
    with listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Serving on {url} (playground: /web).")
        if chat and env is None:
            say(f"Chat clients take the base URL {url}/v1.")
        for notice in notices:
            say(notice)
        server.run([listener])


def _repl_app(arguments: Flags) -> tuple[FastAPI, list[str]]:
    """Build the app of the REPL environment, with what to tell the operator about its model."""
    options = with_time_for_requests(flags.given(arguments, _APP_OPTIONS), arguments)
    if (rubric := arguments["rubric"]) is not None:
        options |= {"rubric": as_rubric(load_shaped_reward(rubric, arguments)), "rubric_for_tasks": True}
    if model := arguments["model"]:
        os.environ["LLM_MODEL"] = model  # It is also what a client's token alone selects.
    sub_model = _operators_model(arguments)
    if sub_model:
        options["sub_model"] = sub_model
    elif arguments["chat"]:
        raise ConfigError("--chat needs the model that answers. Give --model PROVIDER:NAME, or --model and --base-url.")
    calls = "Chat requests and sub-calls" if arguments["chat"] else "Sub-calls"
    notices = [f"{calls} go to {sub_model.model}." if sub_model else _NO_MODEL]
    if sub_model and arguments["max_cost_usd"] is not None and not _has_price(sub_model):
        notices.append(_NO_PRICE)
    return create_repl_app(**options), notices


def _has_price(client: LLMClient) -> bool:
    """This does not prepare the client, which would ask a model server that may not have started yet."""
    return bool(client.price or (isinstance(client, HostedClient) and client.catalog_facts(client.model).price))


def _operators_model(arguments: Flags) -> LLMClient | None:
    """The server's own model for sub-calls, if it has one. HF_TOKEN alone selects the default hosted model."""
    require_model_for_base_url(arguments)
    spec = arguments["model"]
    if not arguments["base_url"] and not provider_of(spec or ""):
        if HUGGING_FACE.configured_key() is None:
            return None
        spec = f"hf:{spec or DEFAULT_HOSTED_MODEL}"
    return subcall_client({**arguments, "model": spec})
