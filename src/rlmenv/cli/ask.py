"""`rlmenv ask`: its arguments."""

from typing import Annotated

import typer

from rlmenv.cli import flags


def ask(
    question: Annotated[str, typer.Argument(help="What you want to know.", show_default=False)] = "",
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs. Default: standard input.")] = None,
    model: flags.Model = None,
    sub_model: flags.SubModel = None,
    base_url: flags.BaseUrl = None,
    expect: Annotated[str | None, typer.Option(help="The right answer, to get a reward.")] = None,
    schema: Annotated[str | None, typer.Option(help="A JSON Schema for the answer: a file, or the JSON.")] = None,
    interactive: Annotated[bool, typer.Option("--interactive", "-i", help="Take follow-up questions.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Record the run in this new file.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="TRACE", help="Go on with a recorded run. It needs no question or paths.")
    ] = None,
    as_json: flags.Json = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    encoding: Annotated[str | None, typer.Option(help="The input's text encoding. Default: detected.")] = None,
    html: Annotated[str | None, typer.Option(help="Read HTML as text or source. Default: auto.")] = None,
    max_bytes: Annotated[int | None, typer.Option(help="The largest input, decompressed. Default: 1 GiB.")] = None,
    timeout_s: flags.Timeout = None,
    max_iterations: flags.MaxIterations = None,
    max_depth: flags.MaxDepth = None,
    max_llm_calls: flags.MaxLlmCalls = None,
    max_total_tokens: flags.MaxTotalTokens = None,
    max_cost_usd: flags.MaxCostUsd = None,
    max_children_total: flags.MaxChildrenTotal = None,
    max_batch_workers: flags.MaxBatchWorkers = None,
    per_child_timeout_s: flags.ChildTimeout = None,
    max_tokens: flags.MaxTokens = None,
    price: flags.Price = None,
    sub_price: flags.SubPrice = None,
    context_window: flags.ContextWindow = None,
    sub_context_window: flags.SubContextWindow = None,
    step_timeout_s: flags.StepTimeout = None,
    memory_limit_mb: flags.MemoryLimit = None,
    isolation: flags.Isolation = None,
    readable_paths: flags.ReadablePaths = None,
) -> None:
    """Answer a question about files of any size. The answer goes to stdout, and progress to stderr."""
    from rlmenv.cli.asking import Request, run_request
    from rlmenv.cli.models import ModelFlags

    request = Request(
        question=question,
        paths=paths or [],
        expect=expect,
        schema=schema,
        interactive=interactive,
        trace=trace,
        resume=resume,
        as_json=as_json,
        quiet=quiet,
        loading=flags.given(encoding=encoding, html=html, max_bytes=max_bytes),
        timeout_s=timeout_s,
        models=ModelFlags(model, sub_model, base_url, price, sub_price, context_window, sub_context_window, max_tokens),
        limits=flags.given(
            max_iterations=max_iterations,
            max_depth=max_depth,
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
        ),
    )
    raise typer.Exit(run_request(request))
