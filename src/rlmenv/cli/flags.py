"""The flags that several subcommands share, in the groups in which they take them, and the helpers that declare them.

A flag has the name of the option that it sets. One that is not given is `None` and is not passed on, so the library's
default applies, or the recorded value on a resume. Its help reads that default from the library.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from rlmenv.cli.models import EMBEDDED_MODEL_TURNS, JUDGE, SUB, flag_name
from rlmenv.cli.output import say
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import load_context
from rlmenv.inputs.notices import show_size
from rlmenv.llm.hosted import HostedClient
from rlmenv.options import flatten_options
from rlmenv.rlm.scope import RunOptions
from rlmenv.tasks import parse_size

Group: TypeAlias = dict[str, tuple[Any, Any]]
"""The type and the `typer.Option` of each flag, by the name of its parameter."""

DEFAULTS = flatten_options(RunOptions())
SIZE = "SIZE"
MIB = 2**20


def subcommand() -> typer.Typer:
    """Create the `app` of a subcommand's module."""
    return typer.Typer(add_completion=False, rich_markup_mode=None)


def option(text: str, default: object, *names: str, **settings: Any) -> Any:
    """Declare a flag whose help is `text`, followed by the default that applies when it is left out."""
    return _flag(f"{text} Default: {default}.", *names, **settings)


def size_option(text: str, default: object, *, unit: int = 1, **settings: Any) -> Any:
    """Declare a flag that takes a size such as 2GB, or a bare number. Its value counts in `unit` bytes."""
    shown = show_size(default * unit) if isinstance(default, int) and default * unit >= MIB else default
    return option(text, shown, parser=lambda size: _read_size(size, unit), metavar=SIZE, **settings)


def default_of(function: Callable[..., Any], parameter: str) -> Any:
    """Return the default of one of a function's parameters."""
    return inspect.signature(function).parameters[parameter].default


def given(arguments: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named flags that the user set. `arguments` are the subcommand's."""
    return {name: arguments[name] for name in names if arguments[name] is not None}


def _flag(text: str | None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, **settings)


def _read_size(size: str | int, unit: int) -> int:
    """A bare number already counts in `unit` bytes. Any other size is rounded up to them."""
    with contextlib.suppress(ValueError):
        return int(size)  # Its range is for the option to check.
    try:
        amount = parse_size(size)
    except ConfigError:
        raise typer.BadParameter("write a whole number, or a size such as 64k, 500MB or 1.5GiB.") from None
    return -(-amount // unit) if str(size).strip()[-1].isalpha() else amount


def _request_flags(role: str) -> Group:
    """The flags that shape one role's requests. Only the root's have help, since the others' would repeat it."""

    def flag(text: str, *names: str, **settings: Any) -> Any:
        return _flag(None if role else text, *names, **settings)

    timeout, thinking = flag_name(f"{role}request_timeout"), flag_name(f"{role}thinking")
    switch = [f"{thinking}/--no-{thinking[2:]}", *([f" /{flag_name(f'{role}no_thinking')}"] if role else [])]
    seconds = default_of(HostedClient, "timeout_s")
    header_help = "An HTTP header, in which ${NAME} is read from the environment. It can be repeated."
    group = {
        "max_tokens": (int, flag("The longest reply, in tokens, thinking included.")),
        "reasoning_effort": (str, flag("How long the model thinks, such as low or high.", metavar="LEVEL")),
        "thinking": (bool, flag("Switch the model's thinking on or off.", *switch)),
        "temperature": (float, flag("Default: the server's own, or 0 for a local model.")),
        "top_p": (float, flag("The share of the probability that is sampled from.")),
        "extra_body": (str, flag("Further fields for each request's body.", metavar="JSON")),
        "headers": (list[str], flag(header_help, flag_name(f"{role}header"), metavar="'NAME: VALUE'")),
        "request_timeout_s": (float, flag(f"Seconds for each request. Default: {seconds:g}.", timeout)),
        "max_retries": (int, flag("Further tries of a failed request. Default: a few, and more at a rate limit.")),
    }
    return {role + name: declared for name, declared in group.items()}


def _read_prompt(path: str | None) -> str | None:
    if path is None:
        return None
    text = None if path == "-" or os.path.isdir(path) else load_context(path, html="source", on_notice=say)
    if not isinstance(text, str):
        raise InputError(f"A system prompt is one text file, and {path!r} is not. Name the file that holds it.")
    return text.strip()


# Models

_MODEL_HELP = (
    "PROVIDER:NAME, with openai, responses, azure, anthropic, bedrock, vertex, gemini or hf; local:ID_OR_FOLDER; "
    "quantized:ID_OR_FOLDER; or a bare name with --base-url."
)
MODEL_NAME: Group = {"model": (str, option(_MODEL_HELP, "a small local model", envvar="RLMENV_MODEL"))}
ENDPOINT: Group = {
    "base_url": (str, _flag("An OpenAI-compatible server, such as http://localhost:8000/v1.")),
    "price": (str, _flag("Dollars per million input and output tokens, for an unknown model.", metavar="IN,OUT")),
    "context_window": (int, _flag("The window in tokens, for an unknown model whose server does not say.")),
}
REQUESTS = _request_flags("")
PROMPT: Group = {
    "system_prompt": (str, _flag("Replaces the prompt that explains the REPL.", metavar="FILE", callback=_read_prompt))
}
SUB_PROMPT: Group = {
    "sub_system_prompt": (str, _flag("A system prompt for llm_query.", metavar="FILE", callback=_read_prompt))
}
SUB_MODEL: Group = {
    "sub_model": (str, option("The model for sub-calls and children.", "--model")),
    **SUB_PROMPT,
    "sub_price": (str, _flag(None, metavar="IN,OUT")),
    "sub_context_window": (int, _flag(None)),
    **_request_flags(SUB),
}
JUDGES = _request_flags(JUDGE)

# Limits

_TURNS = f"{DEFAULTS['max_iterations']}, or {EMBEDDED_MODEL_TURNS} with no --model"
TREE_LIMITS: Group = {
    "max_llm_calls": (int, option("Model calls in the whole tree.", DEFAULTS["max_llm_calls"])),
    "max_total_tokens": (int, option("Tokens in the whole tree.", DEFAULTS["max_total_tokens"])),
    "max_cost_usd": (float, _flag("Dollars for the whole tree. An unknown model needs --price too.")),
    "max_children_total": (int, option("Child runs in the whole tree.", DEFAULTS["max_children_total"])),
    "max_batch_workers": (int, option("Model calls in flight at once.", DEFAULTS["max_batch_workers"])),
    "per_child_timeout_s": (float, _flag("Seconds for each child run.")),
}
RUN_LIMITS: Group = {
    "max_iterations": (int, option("Model turns per run.", _TURNS)),
    "max_depth": (int, option("Levels of recursion; 1 starts no children.", DEFAULTS["max_depth"])),
    **TREE_LIMITS,
}
TIMEOUT: Group = {"timeout_s": (float, _flag("Seconds for each question.", "--timeout", "--timeout-s"))}
SANDBOX: Group = {
    "step_timeout_s": (
        float,
        option("Seconds for each cell.", DEFAULTS["step_timeout_s"], "--step-timeout", "--step-timeout-s"),
    ),
    "memory_limit_mb": (
        int,
        size_option("What a REPL may allocate. A bare number is MiB.", DEFAULTS["memory_limit_mb"], unit=MIB),
    ),
    "disk_limit_mb": (
        int,
        size_option("What a REPL may write. A bare number is MiB.", DEFAULTS["disk_limit_mb"], unit=MIB),
    ),
    "max_output_length": (int, size_option("Characters kept of a cell's output.", DEFAULTS["max_output_length"])),
    "isolation": (str, option("auto, strict or none.", DEFAULTS["isolation"])),
    "readable_paths": (list[Path], _flag("A folder that code may read.", "--allow-read")),
}

# Files in and out

LOADING: Group = {
    "encoding": (str, option("The input's text encoding.", "detected")),
    "html": (str, option("Read HTML as text or source.", default_of(load_context, "html"))),
    "max_bytes": (int, size_option("The largest input, decompressed.", "a third of the memory for one text")),
    "exclude": (list[str], _flag("Leave out what matches, as in .gitignore. It can be repeated.", metavar="PATTERN")),
}
WORK: Group = {
    "out": (Path, option("Where the files that the run writes under output/ go.", "a temporary folder", metavar="DIR")),
    "max_out_bytes": (int, size_option("The most that those files may hold.", DEFAULTS["max_out_bytes"])),
    "cache": (Path, _flag("Keep sub-calls' replies here, across runs.", metavar="DIR")),
    "cache_max_bytes": (int, size_option("The most that the cache keeps.", DEFAULTS["cache_max_bytes"])),
}

# What `ask` and `eval` pass on together: to the runner as it is, and to `models.py`.

RUN_OPTIONS = PROMPT | RUN_LIMITS | SANDBOX
ALL_MODELS = MODEL_NAME | ENDPOINT | REQUESTS | SUB_MODEL | JUDGES

# The sections of `--help`, for `with_flags`.

JUDGE_SECTION = {"The rubric's judges, if it names their models (see `rlmenv ask --help`)": JUDGES}
SANDBOX_SECTION = {"Sandbox": SANDBOX}
RUN_SECTIONS = {
    "Model": MODEL_NAME | ENDPOINT | REQUESTS | PROMPT,
    "Sub-calls (each flag is like the model's, and by default follows it)": SUB_MODEL,
    "The rubric's judges, if it names their models (each flag is like the model's)": JUDGES,
    "Limits": TIMEOUT | RUN_LIMITS,
    **SANDBOX_SECTION,
}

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
