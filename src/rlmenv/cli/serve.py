"""`rlmenv serve`: its arguments."""

import os
from typing import Annotated, Any

import typer

from rlmenv.cli import flags

_NO_MODEL = "Sub-calls need a client's hf_token. For a model of its own, set HF_TOKEN or --model PROVIDER:NAME."
_NO_PRICE = (
    "--max-cost-usd needs a price. Unless the provider states one, resets or sub-calls will fail: set --price IN,OUT."
)


def _setting(variable: str, text: str) -> Any:
    return typer.Option(envvar=variable, help=text)


def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs --token or --no-auth.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    token: Annotated[str | None, _setting("RLMENV_TOKEN", "The secret that clients must show.")] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", envvar="RLMENV_NO_AUTH", help="Let anyone who can connect run code.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(envvar=["RLMENV_ALLOW_HOST", "SPACE_HOST"], help="A name by which a tokenless server is reached."),
    ] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="A web origin whose pages may connect.")] = None,
    max_sessions: Annotated[int | None, _setting("MAX_CONCURRENT_ENVS", "Sessions at once. Default: 128.")] = None,
    idle_timeout: Annotated[float | None, typer.Option(help="Seconds a session may be silent. Default: 3600.")] = None,
    drain_timeout: Annotated[float, typer.Option(help="Seconds that episodes get to finish after SIGTERM.")] = 20.0,
    context_cache_mb: Annotated[int | None, typer.Option(help="Megabytes of uploads kept. Default: 2048.")] = None,
    tasks: Annotated[
        str | None, typer.Option(help="A task file, or a family such as 'needle?size=1MB', for reset(task_id=...).")
    ] = None,
    files: Annotated[list[str] | None, typer.Option(help="A file, folder or glob for agents at /mcp.")] = None,
    model: Annotated[
        str | None,
        _setting("LLM_MODEL", "The model for sub-calls, as for ask. A bare name with no --base-url means hf:NAME."),
    ] = None,
    allow_model: Annotated[
        list[str] | None, typer.Option(help="Another model at the same endpoint that clients may name.")
    ] = None,
    base_url: flags.BaseUrl = None,
    price: flags.Price = None,
    context_window: flags.ContextWindow = None,
    max_tokens: flags.MaxTokens = None,
    max_iterations: Annotated[
        int | None, _setting("REPL_MAX_ITERATIONS", "Steps per episode. Default: 30, and clients may ask for more.")
    ] = None,
    max_output_length: Annotated[
        int | None, _setting("REPL_MAX_OUTPUT_LENGTH", "Characters kept of a step's output. Default: 8192.")
    ] = None,
    context_preview_length: Annotated[
        int | None, _setting("REPL_CONTEXT_PREVIEW_LENGTH", "Characters of the context shown. Default: 500.")
    ] = None,
    rlm_max_depth: Annotated[
        int | None,
        typer.Option(
            "--rlm-max-depth", "--max-depth", envvar="REPL_RLM_MAX_DEPTH", help="Default: 1, which starts no children."
        ),
    ] = None,
    rlm_max_iterations: Annotated[
        int | None, _setting("REPL_RLM_MAX_ITERATIONS", "Model turns per child. Default: the episode's steps.")
    ] = None,
    max_llm_calls: flags.MaxLlmCalls = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_cost_usd: flags.MaxCostUsd = None,
    max_children_total: flags.MaxChildrenTotal = None,
    max_batch_workers: flags.MaxBatchWorkers = None,
    per_child_timeout_s: flags.ChildTimeout = None,
    step_timeout_s: flags.StepTimeout = None,
    memory_limit_mb: flags.MemoryLimit = None,
    isolation: flags.Isolation = None,
    readable_paths: flags.ReadablePaths = None,
) -> None:
    """Serve the REPL environment to OpenEnv clients. Limits hold for each episode, and no client can raise them."""
    from rlmenv.cli.failures import say
    from rlmenv.env.wire import is_loopback
    from rlmenv.errors import ConfigError
    from rlmenv.server import Server, create_repl_app, listen

    if not (is_loopback(host) or token or no_auth):
        raise ConfigError(
            f"Anyone who can reach {host} could run code here. Set --token (or RLMENV_TOKEN), or pass --no-auth."
        )
    if model:
        os.environ["LLM_MODEL"] = model  # It is also what a client's token alone selects.
    sub_model = _operators_model(model, base_url, price, context_window, max_tokens)
    app = create_repl_app(
        **flags.given(
            token=token,
            no_auth=no_auth,
            allowed_hosts=[name.strip() for names in allow_host or () for name in names.split(",")],
            allowed_origins=allow_origin,
            max_sessions=max_sessions,
            idle_timeout_s=idle_timeout,
            context_cache_mb=context_cache_mb,
            tasks=tasks,
            files=files,
            sub_model=sub_model,
            allowed_models=allow_model,
            max_iterations=max_iterations,
            max_output_length=max_output_length,
            context_preview_length=context_preview_length,
            rlm_max_depth=rlm_max_depth,
            rlm_max_iterations=rlm_max_iterations,
            max_llm_calls=max_llm_calls,
            max_total_tokens=max_total_tokens,
            max_cost_usd=max_cost_usd,
            max_children_total=max_children_total,
            max_batch_workers=max_batch_workers,
            per_child_timeout_s=per_child_timeout_s,
            step_timeout_s=step_timeout_s,
            memory_limit_mb=memory_limit_mb,
            isolation=isolation,
            readable_paths=tuple(readable_paths) if readable_paths else None,
        )
    )
    server = Server(app, drain_timeout)
    with listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"Serving on {url} (playground: /web).")
        say(f"Sub-calls go to {sub_model.model}." if sub_model else _NO_MODEL)
        if sub_model and max_cost_usd is not None and sub_model.price is None:
            say(_NO_PRICE)
        server.run([listener])


def _operators_model(
    spec: str | None, base_url: str | None, price: str | None, context_window: int | None, max_tokens: int | None
) -> Any:
    """With no model named, HF_TOKEN alone means the default hosted one."""
    from rlmenv.cli.models import ModelFlags
    from rlmenv.env.models import DEFAULT_HOSTED_MODEL
    from rlmenv.llm.address import HUGGING_FACE
    from rlmenv.llm.factory import provider_of

    if not base_url and not provider_of(spec or ""):
        if HUGGING_FACE.configured_key() is None:
            return None
        spec = f"hf:{spec or DEFAULT_HOSTED_MODEL}"
    named = ModelFlags(spec, base_url=base_url, price=price, context_window=context_window, max_tokens=max_tokens)
    return named.runner_options()["llm_chat_fn"]
