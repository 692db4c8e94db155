"""Flags that several subcommands share. One that is not given leaves the library's default."""

from pathlib import Path
from typing import Annotated, Any

import typer

Model = Annotated[
    str | None,
    typer.Option(
        envvar="RLMENV_MODEL",
        help="openai:NAME, anthropic:NAME, hf:NAME, local:ID_OR_FOLDER, or a bare name with --base-url. "
        "Default: a small local model.",
    ),
]
SubModel = Annotated[str | None, typer.Option(help="The model for sub-calls and children. Default: --model.")]
BaseUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, such as http://localhost:8000/v1.")]
Price = Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars per million input and output tokens.")]
SubPrice = Annotated[str | None, typer.Option(metavar="IN,OUT", help="The same for --sub-model.")]
ContextWindow = Annotated[int | None, typer.Option(help="The model's window in tokens, if its server does not say.")]
SubContextWindow = Annotated[int | None, typer.Option(help="The same for --sub-model.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest reply, in tokens.")]

MaxIterations = Annotated[int | None, typer.Option(help="Model turns per run. Default: 30, or 6 with no --model.")]
MaxDepth = Annotated[int | None, typer.Option(help="Levels of recursion; 1 starts no children. Default: 2.")]
MaxLlmCalls = Annotated[int | None, typer.Option(help="Model calls in the whole tree. Default: 2000.")]
MaxTotalTokens = Annotated[int | None, typer.Option(help="Tokens in the whole tree. Default: 20 million.")]
MaxCostUsd = Annotated[float | None, typer.Option(help="Dollars for the whole tree. Needs a known price.")]
MaxChildrenTotal = Annotated[int | None, typer.Option(help="Child runs in the whole tree. Default: 128.")]
MaxBatchWorkers = Annotated[int | None, typer.Option(help="Model calls in flight at once. Default: 8.")]
Timeout = Annotated[float | None, typer.Option("--timeout", "--timeout-s", help="Seconds for each question.")]
ChildTimeout = Annotated[float | None, typer.Option(help="Seconds for each child run.")]

StepTimeout = Annotated[
    float | None, typer.Option("--step-timeout", "--step-timeout-s", help="Seconds for each cell. Default: 30.")
]
MemoryLimit = Annotated[int | None, typer.Option(help="Megabytes that a REPL may allocate. Default: 2048.")]
Isolation = Annotated[str | None, typer.Option(help="auto, strict or none. Default: auto.")]
ReadablePaths = Annotated[list[Path] | None, typer.Option("--allow-read", help="A folder that code may read.")]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def given(**flags: Any) -> dict[str, Any]:
    """The flags that the user set."""
    return {name: value for name, value in flags.items() if value is not None}
