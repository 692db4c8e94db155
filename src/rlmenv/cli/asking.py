"""`rlmenv ask`: read the input, put the questions, show the results."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from rlmenv.budget import Budget
from rlmenv.cli.failures import FAILED, report, say
from rlmenv.cli.live import LiveProgress
from rlmenv.cli.models import ModelFlags
from rlmenv.cli.progress import PlainProgress, Progress
from rlmenv.cli.results import show_result
from rlmenv.episode.schema import AnswerType
from rlmenv.errors import InputError, ModelError, SandboxError, describe
from rlmenv.inputs import load_context
from rlmenv.options import with_options
from rlmenv.rlm.conversation import Conversation
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.runner import LocalRLMRunner
from rlmenv.types import StopReason


@dataclass(frozen=True)
class Request:
    question: str
    paths: list[str]
    expect: str | None
    schema: str | None
    interactive: bool
    as_json: bool
    quiet: bool
    loading: dict[str, Any]
    timeout_s: float | None
    models: ModelFlags
    limits: dict[str, Any]


def run_request(request: Request) -> int:
    """Returns the exit status. Whatever can be checked without a model is checked first."""
    question, paths = request.question, request.paths
    if request.interactive and os.path.exists(question):
        question, paths = "", [question, *paths]
    budget = with_options(RunOptions(), request.limits).budget
    schema = _read_schema(request.schema)
    context = _read_context(request, paths)
    progress = Progress() if request.quiet else _progress_for(budget)
    runner = LocalRLMRunner(**request.models.runner_options() | request.limits, on_event=progress)

    with runner.conversation(context) as conversation:
        status = 0
        if question or not request.interactive:
            status = _ask(conversation, request, progress, question, schema, request.expect)
        for question in _follow_ups() if request.interactive else ():
            try:
                status = _ask(conversation, request, progress, question, schema, None)
            except KeyboardInterrupt:
                say("Stopped. Ask another question, or press Ctrl-D to leave.")
        return status


def _ask(
    conversation: Conversation, request: Request, progress: Progress, question: str, schema: Any, expect: str | None
) -> int:
    try:
        with progress:
            result = conversation.ask(question, timeout_s=request.timeout_s, expected_answer=expect, output_type=schema)
    except (ModelError, SandboxError) as error:
        report(error)
        if request.as_json:
            usage = progress.usage
            failed = RLMRunResult(None, [], 0, 0, stop_reason=StopReason.ERROR, usage=usage, error=describe(error))
            show_result(failed, as_json=True, quiet=True)
        return FAILED
    if result.final_answer is None:
        say(f"rlmenv: no answer. {result.error}")
    show_result(result, as_json=request.as_json, quiet=request.quiet, expected=expect)
    return FAILED if result.final_answer is None else 0


def _progress_for(budget: Budget) -> Progress:
    console = Console(stderr=True)
    return LiveProgress(console, budget) if sys.stderr.isatty() and console.is_interactive else PlainProgress()


def _read_context(request: Request, paths: list[str]) -> Any:
    if request.interactive and (not paths or "-" in paths):
        raise InputError("--interactive reads questions from standard input, so give the input as a path.")
    return load_context(*(paths or ["-"]), on_notice=say, **request.loading)


def _read_schema(source: str | None) -> dict[str, Any] | None:
    if source is None:
        return None
    text = source if source.lstrip().startswith("{") else load_context(source, on_notice=say)
    try:
        schema = json.loads(text) if isinstance(text, str) else None
    except ValueError as error:
        raise InputError(f"--schema is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InputError('--schema takes one JSON Schema object, such as {"type": "integer"}.')
    AnswerType(schema)
    return schema


def _follow_ups() -> Iterator[str]:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` line editing and history.
        say("Ask a question, or press Ctrl-D to leave.")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
        except EOFError:
            return
        if line in ("exit", "quit"):
            return
        if line:
            yield line
