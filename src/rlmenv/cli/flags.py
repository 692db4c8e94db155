"""The flags that several subcommands share, and the helpers that declare them.

A flag has the name of the option that it sets. One that is not given is `None` and is not passed on, so the library's
default applies, or the recorded value on a resume. Its help reads that default from the library.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from rlmenv.cli.models import EMBEDDED_MODEL_TURNS, ModelFlags
from rlmenv.options import flatten_options
from rlmenv.rlm.scope import RunOptions

DEFAULTS = flatten_options(RunOptions())

# Flags that are passed on together, by the names of their parameters.
MODELS = tuple(field.name for field in dataclasses.fields(ModelFlags))
SANDBOX = ("step_timeout_s", "memory_limit_mb", "isolation", "readable_paths")
TREE_LIMITS = (
    "max_llm_calls",
    "max_total_tokens",
    "max_cost_usd",
    "max_children_total",
    "max_batch_workers",
    "per_child_timeout_s",
)
RUN_LIMITS = ("max_iterations", "max_depth", *TREE_LIMITS, *SANDBOX)


def subcommand() -> typer.Typer:
    """Create the `app` of a subcommand's module."""
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def option(text: str, default: object, *names: str, **settings: Any) -> Any:
    """Declare a flag whose help is `text`, followed by the default that applies when it is left out."""
    return typer.Option(*names, help=f"{text} Default: {default}.", **settings)


def default_of(function: Callable[..., Any], parameter: str) -> Any:
    """Return the default of one of a function's parameters."""
    return inspect.signature(function).parameters[parameter].default


def given(arguments: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named flags that the user set. `arguments` is the subcommand's `locals()`."""
    return {name: arguments[name] for name in names if arguments[name] is not None}


Model = Annotated[
    str | None,
    option(
        "openai:NAME, anthropic:NAME, hf:NAME, local:ID_OR_FOLDER, or a bare name with --base-url.",
        "a small local model",
        envvar="RLMENV_MODEL",
    ),
]
SubModel = Annotated[str | None, option("The model for sub-calls and children.", "--model")]
BaseUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, such as http://localhost:8000/v1.")]
Price = Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars per million input and output tokens.")]
SubPrice = Annotated[str | None, typer.Option(metavar="IN,OUT", help="The same for --sub-model.")]
ContextWindow = Annotated[int | None, typer.Option(help="The model's window in tokens, if its server does not say.")]
SubContextWindow = Annotated[int | None, typer.Option(help="The same for --sub-model.")]
MaxTokens = Annotated[int | None, typer.Option(help="The longest reply, in tokens.")]

MaxIterations = Annotated[
    int | None,
    option("Model turns per run.", f"{DEFAULTS['max_iterations']}, or {EMBEDDED_MODEL_TURNS} with no --model"),
]
MaxDepth = Annotated[int | None, option("Levels of recursion; 1 starts no children.", DEFAULTS["max_depth"])]
MaxLlmCalls = Annotated[int | None, option("Model calls in the whole tree.", DEFAULTS["max_llm_calls"])]
MaxTotalTokens = Annotated[int | None, option("Tokens in the whole tree.", DEFAULTS["max_total_tokens"])]
MaxCostUsd = Annotated[float | None, typer.Option(help="Dollars for the whole tree. Needs a known price.")]
MaxChildrenTotal = Annotated[int | None, option("Child runs in the whole tree.", DEFAULTS["max_children_total"])]
MaxBatchWorkers = Annotated[int | None, option("Model calls in flight at once.", DEFAULTS["max_batch_workers"])]
Timeout = Annotated[float | None, typer.Option("--timeout", "--timeout-s", help="Seconds for each question.")]
ChildTimeout = Annotated[float | None, typer.Option(help="Seconds for each child run.")]

StepTimeout = Annotated[
    float | None, option("Seconds for each cell.", DEFAULTS["step_timeout_s"], "--step-timeout", "--step-timeout-s")
]
MemoryLimit = Annotated[int | None, option("Megabytes that a REPL may allocate.", DEFAULTS["memory_limit_mb"])]
Isolation = Annotated[str | None, option("auto, strict or none.", DEFAULTS["isolation"])]
ReadablePaths = Annotated[list[Path] | None, typer.Option("--allow-read", help="A folder that code may read.")]

RubricSpec = Annotated[
    str | None,
    typer.Option(
        "--rubric",
        metavar="FILE.py:NAME",
        help="Score every episode with this rubric or reward function. MODULE:NAME and a built-in's name work too.",
    ),
]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
