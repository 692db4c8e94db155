"""A conversation: questions that share one REPL, one history and one trace. A single task is a conversation of one."""

import asyncio
import copy
import logging
import os
import platform
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any
from urllib.parse import parse_qsl

from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.citations import Citations
from rlmenv.episode.episode import Task
from rlmenv.episode.outputs import Delivery, out_folder
from rlmenv.episode.repl import ReplHandle
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import EpisodeError, InputError
from rlmenv.inputs.notices import reason_lines
from rlmenv.llm.request_options import RequestOptions, request_options_of
from rlmenv.options import Amount, check
from rlmenv.replay.header import Header, input_entries, recorded_task, settings_of
from rlmenv.replay.recording import Recording
from rlmenv.replay.resuming import restore_questions, with_recording
from rlmenv.replay.reusing import ReusingLoop, reusable_cells
from rlmenv.rlm.history import History
from rlmenv.rlm.loop import ReplLoop, model_subcalls
from rlmenv.rlm.models import Model
from rlmenv.rlm.run import RLMRunResult, Strategy, play, result_of_error
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rubrics import Rubric
from rlmenv.rubrics.judge_base import judge_clients
from rlmenv.runner.observers import EventCallbacks, Observer, child_traces_in
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.trace.credentials import Credentials, is_credential_header
from rlmenv.trace.events import Event, EventSink, Resumed
from rlmenv.trace.reader import Trace, as_trace, read_trace
from rlmenv.trace.writer import TraceFile, TraceWriter

_log = logging.getLogger("rlmenv")


@dataclass(frozen=True)
class Setup:
    """A runner's checked settings, from which each run gets its `Scope`.

    Attributes:
        callbacks: Users' callbacks, which run beside the run. `sinks` are ours, and run on its event loop.
        make_subcalls: What gives the root its sub-call handler.
        stops_at_outage: Whether a run ends at its first outage, and does not go on to an answer that earns nothing.
    """

    options: RunOptions
    model: Model
    sub_model: Model
    rubric: Rubric
    depth: int = 0
    callbacks: EventCallbacks = field(default_factory=EventCallbacks)
    sinks: tuple[EventSink, ...] = ()
    make_subcalls: Callable[[Scope], SubcallHandler] = model_subcalls
    strategy: Strategy = field(default_factory=ReplLoop)
    stops_at_outage: bool = False

    def credentials(self) -> Credentials:
        """Gather what nothing stored may hold: the keys, queries and headers of the models' and the judges' clients."""
        found, header_values = [], []
        for client in (self.model.client, self.sub_model.client, *judge_clients(self.rubric)):
            found += [value for name, value in vars(client).items() if name.endswith(("key", "token", "secret"))]
            found += [value for _, value in parse_qsl(str(getattr(client, "endpoint", "")).partition("?")[2])]
            options = request_options_of(client)
            keys = {name: value for name, value in (options.headers or {}).items() if is_credential_header(name)}
            found += RequestOptions(headers=keys).secrets()
            header_values += options.secrets()
        return Credentials((value for value in found if isinstance(value, str)), in_errors=header_values)


@dataclass(frozen=True)
class Reopened:
    """A trace to go on with. `metadata` replaces its own."""

    trace: Trace
    metadata: Mapping[str, Any] | None = None


async def play_for_reward(
    setup: Setup, task: Task, *, seed: int, trace: TraceFile | None = None, timeout_s: float | None = None
) -> RLMRunResult:
    """Play one task for an evaluation or a trainer, which want its reward and not its answer.

    An outage ends the run at once, and is in the result. Only one that would fail every other task too is raised.
    """
    try:
        with Conversation(replace(setup, stops_at_outage=True), task.context, seed, trace) as conversation:
            result = await conversation._play_new(task, timeout_s)
    except Exception as error:
        result = result_of_error(error)
    return unless_permanent(result)


def unless_permanent(result: RLMRunResult) -> RLMRunResult:
    """Give the result, or raise its failure if that would fail every other task too."""
    if result.exception is not None and result.failure is not None and result.failure.is_permanent:
        raise result.exception
    return result


class Conversation:
    """A series of questions on one context. Variables and history stay, and each question has the full budget.

    Get one from `LocalRLMRunner.conversation` or `LocalRLMRunner.reopen`, and close it or use it in a `with` block.
    """

    def __init__(
        self,
        setup: Setup,
        context: Any,
        seed: int | None = None,
        trace: TraceFile | Reopened | None = None,
        context_name: str | None = None,
        workspace: Workspace | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> None:
        self._context_name = context_name
        self._workspace = workspace
        self._out = out_folder(out)
        self._setup = setup
        self._context = context
        self._seed = secrets.randbits(48) if seed is None else seed
        self._target = trace
        self._writer: TraceWriter | None = None
        self._past = trace.trace if isinstance(trace, Reopened) else None
        self._recording = Recording(self._past.events if self._past else ())
        self._repl: ReplHandle | None = None
        self._history = History()
        self._busy = self._closed = False

    @property
    def trace_path(self) -> Path | None:
        """The file in which this conversation is being recorded, from its first question on."""
        return self._writer.path if self._writer else None

    def ask(
        self,
        question: str,
        *,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
        task_metadata: Mapping[str, Any] | None = None,
    ) -> RLMRunResult:
        """Answer the next question. With `output_type`, the result's `output` is a checked value of that type."""
        return run_blocking(
            self.ask_async(
                question,
                timeout_s=timeout_s,
                expected_answer=expected_answer,
                output_type=output_type,
                task_metadata=task_metadata,
            )
        )

    async def ask_async(
        self,
        question: str,
        *,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
        task_metadata: Mapping[str, Any] | None = None,
    ) -> RLMRunResult:
        """Answer the next question as `ask` does, for async callers."""
        self._require_idle()
        metadata = {} if task_metadata is None else task_metadata
        task = await self._checked_task(question, expected_answer, output_type, metadata=metadata)
        return _unless_failed(await self._play_new(task, timeout_s))

    def ask_like(
        self,
        trace: str | os.PathLike[str] | Trace,
        *,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
    ) -> RLMRunResult:
        """Ask a recorded run's last question. Its working code runs first, and the model answers from the output."""
        return run_blocking(
            self.ask_like_async(trace, timeout_s=timeout_s, expected_answer=expected_answer, output_type=output_type)
        )

    async def ask_like_async(
        self,
        trace: str | os.PathLike[str] | Trace,
        *,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
    ) -> RLMRunResult:
        """Ask a recorded question as `ask_like` does, for async callers."""
        self._require_idle()
        earlier = await in_thread(as_trace, trace)
        Header.of(earlier).require_tools(self._setup.options)
        last = earlier.questions[-1]
        output_type = last.output_schema if output_type is None else output_type
        task = await self._checked_task(last.task_prompt, expected_answer, output_type)
        loop = ReusingLoop(reusable_cells(earlier, self._workspace.inputs.key if self._workspace else None))
        return _unless_failed(await self._play(self._recording.new_id("q"), task, timeout_s, loop))

    def get_variable(self, name: str) -> Any:
        """Give a variable of the REPL, as lists, dicts and scalars. Raises `KeyError` if there is none of that name."""
        return run_blocking(self.get_variable_async(name))

    async def get_variable_async(self, name: str) -> Any:
        """Give a variable's value as `get_variable` does, for async callers."""
        self._require_idle()
        if self._repl is None:
            raise EpisodeError("This conversation has no variables yet. Ask a question first.")
        return await self._repl.read_variable(name)

    def resume(
        self, *, timeout_s: float | None = None, expected_answer: Any = None, output_type: Any = None
    ) -> RLMRunResult:
        """Go on with the last question of a reopened trace. The arguments replace what it recorded."""
        return run_blocking(
            self.resume_async(timeout_s=timeout_s, expected_answer=expected_answer, output_type=output_type)
        )

    async def resume_async(
        self, *, timeout_s: float | None = None, expected_answer: Any = None, output_type: Any = None
    ) -> RLMRunResult:
        """Go on with the last question as `resume` does, for async callers."""
        self._require_idle()
        if self._past is None or self._target is None or self._repl is not None:
            raise EpisodeError("Only a conversation fresh from runner.reopen(trace) can be resumed.")
        last = self._past.questions[-1]
        known = recorded_task(self._past, last)
        expected_answer = last.expected_answer if expected_answer is None else expected_answer
        output_type = last.output_schema if output_type is None else output_type
        task = await self._checked_task(
            last.task_prompt, expected_answer, output_type, metadata=known.metadata, id=known.id, metric=known.metric
        )
        result = _unless_failed(await self._play(last.id, task, timeout_s))
        whole = await in_thread(read_trace, self._past.path)
        return replace(result, child_traces=child_traces_in(whole.events, last.id))

    def fork(self) -> "Conversation":
        """Branch the conversation, with its variables, files and history. Nothing that it paid for is paid again.

        The branch has its own process, so it may outlive this conversation, and must be closed. It is not traced.
        """
        return run_blocking(self.fork_async())

    async def fork_async(self) -> "Conversation":
        """Branch the conversation as `fork` does, for async callers."""
        self._require_idle()
        branch = copy.copy(self)
        branch._target = branch._writer = None
        branch._history, branch._recording = self._history.branch(), copy.deepcopy(self._recording)
        self._busy = True
        try:
            branch._repl = self._repl and await self._repl.fork()
        finally:
            self._busy = False
        return branch

    def close(self) -> None:
        """End the REPL's process, and close the trace."""
        self._closed = True
        if self._writer is not None:
            self._writer.close()
        if self._repl is not None:
            self._repl.close()

    def __enter__(self) -> "Conversation":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

    def _require_idle(self) -> None:
        if self._closed or self._busy:
            state = "is closed" if self._closed else "is still answering a question"
            raise EpisodeError(f"This conversation {state}. Start another with runner.conversation(context).")

    async def _checked_task(self, question: str, expected_answer: Any, output_type: Any, **details: Any) -> Task:
        answer_type = None if output_type is None else AnswerType(output_type)
        task = Task(self._context, question, expected_answer, answer_type, context_name=self._context_name, **details)
        await self._require_secret_trace(task)
        return task

    async def _require_secret_trace(self, task: Task) -> None:
        """A trace holds the expected answer, so cells must not be able to read it."""
        if task.expected_answer is None or self._target is None:
            return
        path = Path(self._target.path if isinstance(self._target, TraceFile) else self._target.trace.path).expanduser()
        file = path / "*.jsonl" if path.is_dir() else path
        await in_thread(require_out_of_reach, self._setup.options.episode.sandbox, [file])

    async def _play_new(self, task: Task, timeout_s: float | None) -> RLMRunResult:
        if not (task.prompt or "").strip():
            raise InputError("The question is empty. Say what you want to know about the context.")
        return await self._play(self._recording.new_id("q"), task, timeout_s)

    async def _play(
        self, id: str, task: Task, timeout_s: float | None, strategy: Strategy | None = None
    ) -> RLMRunResult:
        check("timeout_s", timeout_s, Amount | None)
        setup, observer = self._setup, Observer(self._setup.callbacks)
        scope = self._scope(id, observer)
        self._busy = True
        try:
            self._repl = self._repl or await self._open(scope)
            result = await play(
                scope,
                self._repl,
                task,
                strategy or setup.strategy,
                setup.make_subcalls(scope),
                history=self._history,
                rubric=setup.rubric,
                timeout_s=timeout_s,
            )
        finally:
            self._busy = False
            if scope.workspace and scope.workspace.delivery:
                _warn_about_files(scope.workspace.delivery)
            if not (current := asyncio.current_task()) or not current.cancelling():
                await observer.flush()
        return replace(result, child_traces=observer.child_traces, trace_path=self.trace_path)

    def _scope(self, id: str, observer: Observer) -> Scope:
        setup = self._setup

        def emit(event: Event) -> None:
            if self._writer is not None:
                self._writer(event)
            for sink in setup.sinks:
                sink(event)
            observer(event)

        scope = Scope.root(
            setup.options,
            setup.model,
            setup.sub_model,
            emit=emit,
            id=id,
            depth=setup.depth,
            seed=self._seed,
            stops_at_outage=setup.stops_at_outage,
        )
        delivery = Delivery(self._out, setup.options.max_out_bytes)
        workspace = self._workspace and replace(self._workspace, delivery=delivery)
        scope = replace(scope, workspace=workspace, citations=Citations(self._context, self._context_name))
        return scope if self._target is None else with_recording(scope, self._recording)

    async def _open(self, scope: Scope) -> ReplHandle:
        """Start the REPL and the trace. A reopened trace's earlier questions are put back as they were."""
        runs_code = self._setup.strategy.runs_code
        repl = await ReplHandle.open(
            self._context, scope.options.episode, scope.seed, scope.workspace, runs_code=runs_code
        )
        try:
            if self._writer is None and self._target is not None:
                begin = partial(self._open_trace, self._target, scope)
                self._writer = begin() if self._trace_needs_only_a_header() else await in_thread(begin)
            if self._past is not None:
                citations = Citations(self._context, self._context_name)
                self._history = await restore_questions(self._past, scope.id, repl, citations)
        except BaseException:
            repl.close()
            raise
        return repl

    def _trace_needs_only_a_header(self) -> bool:
        """Say whether the trace begins with nothing to read, hash or store. A thread would then cost more than that."""
        target = self._target
        return isinstance(target, TraceFile) and bool(target.sha256 and target.source) and self._workspace is None

    def _open_trace(self, target: TraceFile | Reopened, scope: Scope) -> TraceWriter:
        """This blocks while a large context is hashed or stored."""
        settings, hidden = settings_of(scope, self._setup.rubric), self._setup.credentials()
        if isinstance(target, TraceFile):
            header = {"python": platform.python_version(), "seed": self._seed, **settings}
            header |= input_entries(self._workspace)
            return TraceWriter.create(target, self._context, header, hidden)
        writer = TraceWriter.reopen(target.trace, hidden)
        metadata = {} if target.metadata is None else {"metadata": dict(target.metadata)}
        try:
            writer(Resumed(id=scope.id, parent=None, settings=settings | metadata))
        except BaseException:
            writer.close()
            raise
        return writer


def _warn_about_files(delivery: Delivery) -> None:
    """These are warnings, since a run that raises has no result in which to say them."""
    if delivery.out is None and delivery.files:
        _log.warning("The run wrote files. No folder was named for them, so they are in %s.", delivery.folder)
    for line in reason_lines("Not delivered", delivery.undelivered):
        _log.warning("%s", line)


def _unless_failed(result: RLMRunResult) -> RLMRunResult:
    if result.exception is not None:
        raise result.exception
    return result
