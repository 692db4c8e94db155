"""`rlmenv ask` reads the input, asks the model one question or several, and shows the results."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from rlmenv.cli import flags
from rlmenv.cli.command import Command, with_flags
from rlmenv.cli.models import Flags, named_rubric, runner_options, with_time_for_requests
from rlmenv.cli.output import (
    FAILED,
    describe_usage,
    exit_status,
    print_json,
    print_text,
    say,
    say_error,
    with_flag_names,
)
from rlmenv.cli.progress import Progress, choose_progress
from rlmenv.cli.results import comment_on, result_record
from rlmenv.cli.resume import Resumption, new_trace, say_how_to_resume
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import ConfigError, InputError, ModelError, SandboxError, TraceWriteError
from rlmenv.inputs import Inputs, load_context, load_inputs
from rlmenv.replay.header import Header
from rlmenv.rlm.run import RLMRunResult, result_of_error
from rlmenv.runner.conversation import Conversation
from rlmenv.runner.runner import LocalRLMRunner
from rlmenv.text import one_line
from rlmenv.trace.reader import Trace
from rlmenv.types import Usage

_RUN_ERRORS = (ModelError, SandboxError, TraceWriteError, ConfigError)

app = flags.subcommand()


class _AskCommand(Command):
    def recorded(self, ctx: Any) -> dict[str, Any]:
        if ctx.params["resume"] is not None:
            return Resumption(ctx.params["resume"]).settled(ctx.params)
        if ctx.params["like"] is None:
            return {}
        settled = Resumption(ctx.params["like"]).settled(ctx.params)
        return {name: value for name, value in settled.items() if name not in flags.LOADING and name != "trace"}


@app.command(cls=_AskCommand)
@with_flags({"Reading the input": flags.LOADING, "Files out, and the cache": flags.WORK} | flags.RUN_SECTIONS)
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
    like: Annotated[
        str | None, typer.Option(metavar="TRACE", help="Ask a recorded run's question of PATHS, with its code.")
    ] = None,
    as_json: flags.Json = False,
    quiet: flags.Quiet = False,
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
        out=shared["out"],
        loading=flags.given(arguments, flags.LOADING),
        models=flags.given(arguments, flags.ALL_MODELS),
        limits=flags.given(arguments, [*flags.RUN_OPTIONS, *(flags.WORK.keys() - {"out"})]),
    )
    if like is not None and resume is not None:
        raise ConfigError("--resume goes on with a run, and --like starts a new one. Give only one of them.")
    with _cleaning_up_when_ended():
        if like is not None:
            raise typer.Exit(_repeat(request, like))
        raise typer.Exit(_start(request) if resume is None else _resume(request, resume))


@contextlib.contextmanager
def _cleaning_up_when_ended() -> Iterator[None]:
    """Make `kill` and a closed terminal exit in good order, so that files are delivered and temporary ones removed."""
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) is signal.SIG_DFL]
    try:
        for each in fatal:
            signal.signal(each, lambda number, frame: sys.exit(128 + number))
        yield
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


@dataclass(frozen=True)
class _Request:
    """The command's arguments. `loading` goes to `load_inputs`, and `limits` to the runner."""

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
    out: Path | None
    loading: dict[str, Any]
    models: dict[str, Any]
    limits: dict[str, Any]


def _start(request: _Request) -> int:
    """Run a new conversation, and return the exit status."""
    question, paths = request.question, request.paths
    if not question and not request.interactive:
        raise InputError('The question is empty. Write: rlmenv ask "QUESTION" PATH..., or rlmenv ask --resume TRACE')
    if request.interactive and os.path.exists(question):
        question, paths = "", [question, *paths]
    if not question and request.expect is not None:
        raise InputError("--expect is the answer to the first question, so give that question before the paths.")
    with _new_session(replace(request, paths=paths)) as session:
        status = session.answer(partial(session.conversation.ask, question), request.expect) if question else 0
        return session.take_follow_ups(status)


def _repeat(request: _Request, path: str) -> int:
    """Ask a trace's question of another input, with that run's code and settings, and return the exit status."""
    earlier = Resumption(path)
    paths = [request.question, *request.paths] if request.question else request.paths
    if paths and " " in paths[0] and not os.path.exists(paths[0]):
        raise InputError("--like asks the recorded question, so give only the new input: rlmenv ask --like TRACE PATH")
    limits, models = earlier.limits(request.limits), earlier.models(request.models)
    request = replace(request, paths=paths, limits=limits, models=models, loading=earlier.loading(request.loading))
    say(f"Asking {one_line(earlier.question.task_prompt)!r}, with the code of {path}.")
    with _new_session(request, earlier.trace) as session:
        ask = partial(session.conversation.ask_like, earlier.trace)
        return session.take_follow_ups(session.answer(ask, request.expect))


@contextlib.contextmanager
def _new_session(request: _Request, like: Trace | None = None) -> Iterator["_Session"]:
    """Read the input, and open a conversation on it. Whatever needs no model is checked first."""
    progress = choose_progress(request.limits, quiet=request.quiet)
    schema = _read_schema(request.schema)
    rubric = named_rubric(request.rubric, request.models)
    # What the command itself has written may lie in the folder that it is asked about.
    own = [request.out, request.limits.get("cache"), like and like.path, *request.loading.get("skip", ())]
    loading: dict[str, Any] = request.loading | {
        "skip": [os.path.abspath(os.path.expanduser(path)) for path in own if path]
    }
    trace = None
    if request.trace is not None:
        trace = new_trace(request.trace, request.paths, loading, request.models, request.rubric)
    if request.interactive and (not request.paths or "-" in request.paths):
        raise InputError("--interactive reads questions from standard input, so give the input as a path.")
    inputs = load_inputs(*(request.paths or ["-"]), on_notice=lambda line: say(with_flag_names(line)), **loading)
    runner = _runner(request.models, request.limits, rubric, progress)
    seed = None if like is None else Header.of(like).seed  # So that code which samples picks the same rows.
    with runner.conversation(inputs, trace=trace, seed=seed, out=request.out) as conversation:
        yield _Session(request, conversation, progress, schema, _account(inputs, request.limits))


def _account(inputs: Inputs, limits: dict[str, Any]) -> dict[str, Any]:
    return inputs.record() | {"allow_read": [os.path.abspath(path) for path in limits.get("readable_paths", ())]}


def _resume(request: _Request, path: str) -> int:
    """Go on with the conversation in a trace, and return the exit status."""
    resumption = Resumption(path)
    schema = _read_schema(request.schema)
    inputs = resumption.inputs([request.question, *request.paths] if request.question else request.paths)
    limits = resumption.limits(request.limits)
    resumption.say_what_is_left(limits)
    progress = choose_progress(limits, quiet=request.quiet)
    models = resumption.models(request.models)
    rubric = resumption.rubric(named_rubric(request.rubric, models))
    runner = _runner(models, limits, rubric, progress)

    with resumption.reopen(runner, inputs, models, request.rubric, request.trace, request.out) as conversation:
        session = _Session(request, conversation, progress, schema, _account(inputs, limits))
        expect = resumption.question.expected_answer if request.expect is None else request.expect
        return session.take_follow_ups(session.answer(conversation.resume, expect, resumption.spent))


@dataclass(frozen=True)
class _Session:
    """An open conversation, with the way in which its questions and results are shown. `account` is its input's."""

    request: _Request
    conversation: Conversation
    progress: Progress
    schema: dict[str, Any] | None
    account: dict[str, Any]

    def answer(self, ask: Callable[..., RLMRunResult], expect: Any, spent: Usage | None = None) -> int:
        """Run one question, show its result, and return its exit status."""
        request = self.request
        repeated = {"--rubric": request.rubric, "--out": request.out, "--cache": request.limits.get("cache")}
        try:
            with self.progress, contextlib.redirect_stdout(sys.stderr):  # A rubric may print.
                self.progress.usage += spent or Usage()
                result = ask(timeout_s=request.timeout_s, expected_answer=expect, output_type=self.schema)
        except Exception as error:
            if request.rubric is None and not isinstance(error, _RUN_ERRORS):  # A user's rubric may raise anything.
                raise
            say_error(error)
            if request.as_json:
                self._print_record(replace(result_of_error(error, self.progress.usage), files=self.progress.files))
            say_how_to_resume(self.conversation.trace_path, repeated)
            return exit_status(error)
        except KeyboardInterrupt:
            if not request.interactive:
                say_how_to_resume(self.conversation.trace_path, repeated)
            raise
        if result.final_answer is None:
            say(f"rlmenv: no answer. {with_flag_names(result.error or '')}")
            say_how_to_resume(result.trace_path, repeated, result.stop_reason)
        self._show(result, expect)
        return FAILED if result.final_answer is None else 0

    def take_follow_ups(self, status: int) -> int:
        """With `--interactive`, answer more questions. Return the exit status of the last one."""
        for question in _read_questions() if self.request.interactive else ():
            try:
                status = self.answer(partial(self.conversation.ask, question), None)
            except KeyboardInterrupt:
                say("Stopped. Ask another question, or press Ctrl-D to leave.")
        return status

    def _show(self, result: RLMRunResult, expected: object) -> None:
        if self.request.as_json:
            self._print_record(result)
        elif result.final_answer is not None:
            print_text(result.final_answer)
        comment_on(result, expected, has_rubric=self.request.rubric is not None)
        if not self.request.quiet and result.final_answer is not None:
            cached = f" Replies from the cache: {self.progress.cached:,}." if self.progress.cached else ""
            say(f"Turns: {result.iterations}. {describe_usage(result.usage)}{cached}")

    def _print_record(self, result: RLMRunResult) -> None:
        print_json(result_record(result) | {"cached_calls": self.progress.cached, "input": self.account})


def _runner(models: Flags, limits: dict[str, Any], rubric: Any, progress: Progress) -> LocalRLMRunner:
    options = with_time_for_requests(runner_options(models) | limits, models)
    return LocalRLMRunner(**options, rubric=rubric, on_event=progress)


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
