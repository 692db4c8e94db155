"""`rlmenv eval`: its arguments."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from rlmenv.cli import flags


class EvalCommand(TyperCommand):
    """Reads `--ray=ADDRESS` as `--ray ADDRESS`. Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--ray=") else [arg])]
        return super().parse_args(ctx, words)


def evaluate(
    tasks: Annotated[str, typer.Argument(help="A task file, or families such as 'needle,count?size=1MB&count=50'.")],
    address: Annotated[str | None, typer.Argument(help="After --ray: the cluster's address.")] = None,
    model: flags.Model = None,
    sub_model: flags.SubModel = None,
    base_url: flags.BaseUrl = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write or resume. Default: a new one in evals/.")
    ] = None,
    concurrency: Annotated[int | None, typer.Option(help="Episodes at once. Default: 8, or 1 if local.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run on a Ray cluster: --ray, or --ray ADDRESS.")] = False,
    as_json: flags.Json = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Run the methods plain, repl, depth1 and depth2.")] = False,
    methods: Annotated[str | None, typer.Option(help="Some of rlm, plain, repl and depthN. Default: rlm.")] = None,
    samples: Annotated[int | None, typer.Option(help="Episodes for each task and method. Default: 1.")] = None,
    retries: Annotated[int | None, typer.Option(help="Further tries after an outage. Default: 2.")] = None,
    truncate_to: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most context that plain shows. Default: all that fits.")
    ] = None,
    traces: Annotated[bool, typer.Option(help="Record each episode.")] = True,
    count: Annotated[int | None, typer.Option(help="How many tasks. Default: 100 of a family, all of a file.")] = None,
    sizes: Annotated[str | None, typer.Option("--size", "--sizes", help="A family's sizes, like 10KB,1MB.")] = None,
    split: Annotated[str | None, typer.Option(help="A family's train, test or unseen. Default: test.")] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds a family's tasks and each REPL. Default: 0.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Labelled texts, for the families labels and pairs.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option("--column", metavar="FIELD=COLUMN", help="The column that holds a field.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="Replaces each task's own, as exact or numeric.")] = None,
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
    """Run a model on many tasks, and report its rewards and costs. Each limit holds for one episode."""
    from rlmenv.cli.evaluating import Request, run_request
    from rlmenv.cli.models import ModelFlags

    request = Request(
        tasks=tasks,
        loading=flags.given(count=count, sizes=sizes, split=split, seed=seed, csv=csv, metric=metric),
        columns=columns or [],
        out=out,
        ray=ray,
        address=address,
        compare=compare,
        methods=methods,
        truncate_to=truncate_to,
        as_json=as_json,
        quiet=quiet,
        models=ModelFlags(model, sub_model, base_url, price, sub_price, context_window, sub_context_window, max_tokens),
        options=flags.given(
            concurrency=concurrency, samples=samples, retries=retries, seed=seed, traces=traces, timeout_s=timeout_s
        ),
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
