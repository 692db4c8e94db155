"""`rlmenv ask` reads the input, asks the model one question or several, and shows the results."""

import contextlib
import json
import os
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import typer

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.flags import default_of, option
from rlmenv.cli.models import Flags, load_shaped_reward, runner_options, with_time_for_requests
from rlmenv.cli.output import FAILED, describe_usage, exit_status, print_json, print_text, say, say_error, usage_record
from rlmenv.cli.progress import Progress, choose_progress
from rlmenv.cli.resume import Resumption, new_trace, say_how_to_resume
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import ConfigError, InputError, ModelError, SandboxError, TraceWriteError
from rlmenv.inputs import load_context
from rlmenv.inputs.sources import name_of
from rlmenv.rlm.run import RLMRunResult, result_of_error
from rlmenv.rubrics import Rubric, as_rubric
from rlmenv.runner.conversation import Conversation
from rlmenv.runner.runner import LocalRLMRunner
from rlmenv.text import one_line
from rlmenv.types import StopReason, Usage

_RUN_ERRORS = (ModelError, SandboxError, TraceWriteError, ConfigError)

app = flags.subcommand()


class _AskCommand(Command):
    def recorded(self, ctx: Any) -> dict[str, Any]:
        return {} if ctx.params["resume"] is None else Resumption(ctx.params["resume"]).settled(ctx.params)


@app.command(cls=_AskCommand)
@with_flags(flags.RUN_SECTIONS)
def ask(
    question: Annotated[str, typer.Argument(help="What you want to know.", show_default=False)] = "",
    paths: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs. Default: standard input.")] = None,
    expect: Annotated[str | None, typer.Option(help="The right answer, to get a reward.")] = None,
    rubric: flags.RubricSpec = None,
    schema: Annotated[str | None, typer.Option(help="A JSON Schema for the answer: a file, or the JSON.")] = None,
    interactive: Annotated[bool, typer.Option("--interactive", "-i", help="Take follow-up questions.")] = False,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Record the run in this new file.")] = None,
    resume: Annotated[
        str | None, typer.Option(metavar="TRACE", help="Go on with a recorded run. It needs no question or paths.")
    ] = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
    encoding: Annotated[str | None, option("The input's text encoding.", "detected")] = None,
    html: Annotated[str | None, option("Read HTML as text or source.", default_of(load_context, "html"))] = None,
    max_bytes: Annotated[
        int | None, option("The largest input, decompressed.", default_of(load_context, "max_bytes"))
    ] = None,
    **shared: Any,
) -> None:
    """Answer a question about files of any size. The answer goes to stdout, and progress to stderr."""
    arguments = locals() | shared
    request = _Request(
        question=question,
        paths=paths or [],
        expect=expect,
        rubric=rubric,
        schema=schema,
        interactive=interactive,
        trace=trace,
        as_json=as_json,
        quiet=quiet,
        timeout_s=shared["timeout_s"],
        loading=flags.given(arguments, ("encoding", "html", "max_bytes")),
        models=flags.given(arguments, flags.ALL_MODELS),
        limits=flags.given(arguments, flags.RUN_OPTIONS),
    )
    raise typer.Exit(_start(request) if resume is None else _resume(request, resume))


@dataclass(frozen=True)
class _Request:
    """The command's arguments. `loading` goes to `load_context`, and `limits` to the runner."""

    question: str
    paths: list[str]
    expect: str | None
    rubric: str | None
    schema: str | None
    interactive: bool
    trace: str | None
    as_json: bool
    quiet: bool
    timeout_s: float | None
    loading: dict[str, Any]
    models: dict[str, Any]
    limits: dict[str, Any]


def _start(request: _Request) -> int:
    """Run a new conversation, and return the exit status. Whatever needs no model is checked first."""
    question, paths = request.question, request.paths
    if not question and not request.interactive:
        raise InputError('The question is empty. Write: rlmenv ask "QUESTION" PATH..., or rlmenv ask --resume TRACE')
    if request.interactive and os.path.exists(question):
        question, paths = "", [question, *paths]
    if not question and request.expect is not None:
        raise InputError("--expect is the answer to the first question, so give that question before the paths.")
    progress = choose_progress(request.limits, quiet=request.quiet)
    schema = _read_schema(request.schema)
    rubric = _load_rubric(request.rubric, request.models)
    trace = None
    if request.trace is not None:
        trace = new_trace(request.trace, paths, request.loading, request.models, request.rubric)
    context = _read_context(request, paths)
    runner = _runner(request.models, request.limits, rubric, progress)

    with runner.conversation(context, trace=trace, context_name=name_of(paths)) as conversation:
        session = _Session(request, conversation, progress, schema)
        status = session.answer(partial(conversation.ask, question), request.expect) if question else 0
        return session.take_follow_ups(status)


def _resume(request: _Request, path: str) -> int:
    """Go on with the conversation in a trace, and return the exit status."""
    resumption = Resumption(path)
    schema = _read_schema(request.schema)
    context = resumption.context([request.question, *request.paths] if request.question else request.paths)
    limits = resumption.limits(request.limits)
    progress = choose_progress(limits, quiet=request.quiet)
    models = resumption.models(request.models)
    rubric = resumption.rubric(_load_rubric(request.rubric, models))
    runner = _runner(models, limits, rubric, progress)

    with resumption.reopen(runner, context, models, request.rubric, copy_to=request.trace) as conversation:
        session = _Session(request, conversation, progress, schema)
        expect = resumption.question.expected_answer if request.expect is None else request.expect
        return session.take_follow_ups(session.answer(conversation.resume, expect, resumption.spent))


@dataclass(frozen=True)
class _Session:
    """An open conversation, with the way in which its questions and results are shown."""

    request: _Request
    conversation: Conversation
    progress: Progress
    schema: dict[str, Any] | None

    def answer(self, ask: Callable[..., RLMRunResult], expect: Any, spent: Usage | None = None) -> int:
        """Run one question, show its result, and return its exit status."""
        request = self.request
        try:
            with self.progress, contextlib.redirect_stdout(sys.stderr):  # A rubric may print.
                self.progress.usage += spent or Usage()
                result = ask(timeout_s=request.timeout_s, expected_answer=expect, output_type=self.schema)
        except Exception as error:
            if request.rubric is None and not isinstance(error, _RUN_ERRORS):  # A user's rubric may raise anything.
                raise
            say_error(error)
            if request.as_json:
                print_json(_result_record(result_of_error(error, self.progress.usage)))
            say_how_to_resume(self.conversation.trace_path, rubric=request.rubric)
            return exit_status(error)
        except KeyboardInterrupt:
            if not request.interactive:
                say_how_to_resume(self.conversation.trace_path, rubric=request.rubric)
            raise
        if result.final_answer is None:
            say(f"rlmenv: no answer. {result.error}")
            say_how_to_resume(result.trace_path, result.stop_reason, request.rubric)
        _show_result(result, request, expect)
        return FAILED if result.final_answer is None else 0

    def take_follow_ups(self, status: int) -> int:
        """With `--interactive`, answer more questions. Return the exit status of the last one."""
        for question in _read_questions() if self.request.interactive else ():
            try:
                status = self.answer(partial(self.conversation.ask, question), None)
            except KeyboardInterrupt:
                say("Stopped. Ask another question, or press Ctrl-D to leave.")
        return status


def _show_result(result: RLMRunResult, request: _Request, expected: object) -> None:
    if request.as_json:
        print_json(_result_record(result))
    elif result.final_answer is not None:
        print_text(result.final_answer)
    if result.stop_reason is StopReason.FORCED:
        say("The model ran out of turns, and was asked for its best guess.")
    if result.outage is not None:
        lacks = "may rest on missing replies" if expected is None and request.rubric is None else "has no reward"
        say(f"The run met an outage, so it {lacks}: {result.outage}")
    if result.reward is not None and (expected is not None or request.rubric is not None):
        say(f"Reward: {result.reward:g}" + ("" if expected is None else f" (expected {one_line(str(expected))})"))
    if request.rubric is not None:
        _explain_reward(result, expected)
    if not request.quiet and result.final_answer is not None:
        say(f"Turns: {result.iterations}. {describe_usage(result.usage)}")


def _explain_reward(result: RLMRunResult, expected: object) -> None:
    if result.score is not None:
        if result.reward is None and result.outage is None:
            say("The rubric gave no score." + (" It may need --expect." if expected is None else ""))
        say(textwrap.indent(str(result.score), "  "))
    if result.total_reward not in (None, result.reward):
        say(f"Sum of all steps' rewards: {result.total_reward:g}")
    if result.judge_usage.calls:
        say(f"The rubric's judges: {describe_usage(result.judge_usage)}")


def _result_record(result: RLMRunResult) -> dict[str, Any]:
    return {
        "final_answer": result.final_answer,
        "output": result.output,
        "stop_reason": result.stop_reason,
        "usage": usage_record(result.usage),
        "reward": result.reward,
        "total_reward": result.total_reward,
        "scores": {name: part.value for name, part in result.score.walk()} if result.score else {},
        "judge_usage": usage_record(result.judge_usage),
        "iterations": result.iterations,
        "error": result.error,
        "outage": result.outage,
        "failure": result.failure,
    }


def _runner(models: Flags, limits: dict[str, Any], rubric: Any, progress: Progress) -> LocalRLMRunner:
    options = with_time_for_requests(runner_options(models) | limits, models)
    return LocalRLMRunner(**options, rubric=rubric, on_event=progress)


def _load_rubric(spec: str | None, models: Flags) -> Rubric | None:
    with contextlib.redirect_stdout(sys.stderr):
        return None if spec is None else as_rubric(load_shaped_reward(spec, models))


def _read_context(request: _Request, paths: list[str]) -> Any:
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
    AnswerType(schema)  # Refuses an invalid schema before the input is read.
    return schema


def _read_questions() -> Iterator[str]:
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
