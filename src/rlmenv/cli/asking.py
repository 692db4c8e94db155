"""`rlmenv ask`: read the input, put the questions, show the results."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import Console

from rlmenv.cli.failures import FAILED, exit_status, report, say
from rlmenv.cli.live import LiveProgress
from rlmenv.cli.models import ModelFlags
from rlmenv.cli.progress import PlainProgress, Progress
from rlmenv.cli.results import show_result
from rlmenv.cli.resuming import Resumption, new_trace, say_how_to_resume
from rlmenv.episode.schema import AnswerType
from rlmenv.errors import ConfigError, InputError, ModelError, SandboxError, describe
from rlmenv.inputs import load_context
from rlmenv.options import with_options
from rlmenv.rlm.conversation import Conversation
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.runner import LocalRLMRunner
from rlmenv.trace.writer import TraceWriteError
from rlmenv.types import StopReason, Usage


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
    trace: str | None = None
    resume: str | None = None


def run_request(request: Request) -> int:
    """Returns the exit status. Whatever can be checked without a model is checked first."""
    return _start(request) if request.resume is None else _resume(request, request.resume)


def _start(request: Request) -> int:
    question, paths = request.question, request.paths
    if not question and not request.interactive:
        raise InputError('The question is empty. Write: rlmenv ask "QUESTION" PATH..., or rlmenv ask --resume TRACE')
    if request.interactive and os.path.exists(question):
        question, paths = "", [question, *paths]
    if not question and request.expect is not None:
        raise InputError("--expect is the answer to the first question, so give that question before the paths.")
    progress = _progress(request, request.limits)
    schema = _read_schema(request.schema)
    trace = None if request.trace is None else new_trace(request.trace, paths, request.loading, request.models)
    context = _read_context(request, paths)
    runner = LocalRLMRunner(**request.models.runner_options() | request.limits, on_event=progress)

    with runner.conversation(context, trace=trace) as conversation:
        session = _Session(request, conversation, progress, schema)
        status = session.put(partial(conversation.ask, question), request.expect) if question else 0
        return session.follow_up(status)


def _resume(request: Request, path: str) -> int:
    resumption = Resumption(path)
    schema = _read_schema(request.schema)
    context = resumption.context([request.question, *request.paths] if request.question else request.paths)
    limits = resumption.limits(request.limits)
    progress = _progress(request, limits)
    models = resumption.models(request.models)
    runner = LocalRLMRunner(**models.runner_options() | limits, on_event=progress)

    with resumption.reopen(runner, context, models, copy_to=request.trace) as conversation:
        session = _Session(request, conversation, progress, schema)
        expect = resumption.question.expected_answer if request.expect is None else request.expect
        return session.follow_up(session.put(conversation.resume, expect, resumption.spent))


@dataclass(frozen=True)
class _Session:
    request: Request
    conversation: Conversation
    progress: Progress
    schema: dict[str, Any] | None

    def put(self, ask: Callable[..., RLMRunResult], expect: Any, spent: Usage | None = None) -> int:
        """Get one question's result, and show it."""
        request = self.request
        try:
            with self.progress:
                self.progress.usage += spent or Usage()
                result = ask(timeout_s=request.timeout_s, expected_answer=expect, output_type=self.schema)
        except (ModelError, SandboxError, TraceWriteError, ConfigError) as error:
            report(error)
            if request.as_json:
                usage = self.progress.usage
                failed = RLMRunResult(None, [], 0, 0, stop_reason=StopReason.ERROR, usage=usage, error=describe(error))
                show_result(failed, as_json=True, quiet=True)
            say_how_to_resume(self.conversation.trace_path)
            return exit_status(error)
        except KeyboardInterrupt:
            if not request.interactive:
                say_how_to_resume(self.conversation.trace_path)
            raise
        if result.final_answer is None:
            say(f"rlmenv: no answer. {result.error}")
            say_how_to_resume(result.trace_path, result.stop_reason)
        show_result(result, as_json=request.as_json, quiet=request.quiet, expected=expect)
        return FAILED if result.final_answer is None else 0

    def follow_up(self, status: int) -> int:
        for question in _follow_ups() if self.request.interactive else ():
            try:
                status = self.put(partial(self.conversation.ask, question), None)
            except KeyboardInterrupt:
                say("Stopped. Ask another question, or press Ctrl-D to leave.")
        return status


def _progress(request: Request, limits: dict[str, Any]) -> Progress:
    budget = with_options(RunOptions(), limits).budget
    if request.quiet:
        return Progress()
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
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="replace")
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
