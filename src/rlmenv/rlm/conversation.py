"""Questions that share one REPL and one history."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any

from rlmenv.checks import require_amount
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.schema import AnswerType
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.task import Task
from rlmenv.errors import EpisodeError, InputError
from rlmenv.rlm.loop import Run, Workspace
from rlmenv.rlm.model import Model
from rlmenv.rlm.observers import Observer, Watchers, child_traces_in
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.recording import Recording, Reopened
from rlmenv.rlm.rerun import Rerun
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics import Rubric
from rlmenv.trace.events import Event, EventSink
from rlmenv.trace.reader import read_trace
from rlmenv.trace.recall import Recall
from rlmenv.trace.steps import turns_of
from rlmenv.trace.writer import TraceFile, TraceWriter


@dataclass(frozen=True)
class Setup:
    """All that a runner hands to its conversations. `sinks` run on the event loop; `watchers` are users' code."""

    options: RunOptions
    model: Model
    sub_model: Model
    rubric: Rubric
    depth: int
    watchers: Watchers
    sinks: tuple[EventSink, ...]
    make_subcalls: Callable[[Scope], SubcallHandler]


class Conversation:
    """Follow-up questions on one context. Variables and history stay; each question has the full budget.

    Get one from `LocalRLMRunner.conversation` or `LocalRLMRunner.reopen`, and close it or use it in a `with` block.
    """

    def __init__(
        self, setup: Setup, context: Any, seed: int | None = None, trace: TraceFile | Reopened | None = None
    ) -> None:
        self._setup = setup
        self._context = context
        self._seed = secrets.randbits(48) if seed is None else seed
        self._target = trace
        self._writer: TraceWriter | None = None
        self._past = trace.trace if isinstance(trace, Reopened) else None
        self._recall = Recall() if trace is None else Recall(self._past.events if self._past else ())
        self._workspace: Workspace | None = None
        self._questions = self._recall.last_number("q")
        self._busy = self._closed = False

    @property
    def trace_path(self) -> Path | None:
        """The file in which this conversation is being recorded, from its first question on."""
        return self._writer.path if self._writer else None

    def ask(
        self, question: str, *, timeout_s: float | None = None, expected_answer: Any = None, output_type: Any = None
    ) -> RLMRunResult:
        """Answer the next question. With `output_type`, the result's `output` is a checked value of that type."""
        return run_blocking(
            self.ask_async(question, timeout_s=timeout_s, expected_answer=expected_answer, output_type=output_type)
        )

    async def ask_async(
        self, question: str, *, timeout_s: float | None = None, expected_answer: Any = None, output_type: Any = None
    ) -> RLMRunResult:
        """`ask`, for async callers."""
        self._require_idle()
        task = Task(self._context, question, expected_answer, None if output_type is None else AnswerType(output_type))
        if not (question or "").strip():
            raise InputError("The question is empty. Say what you want to know about the context.")
        self._questions += 1
        return await self._put(f"q{self._questions}", task, timeout_s)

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
        """`resume`, for async callers."""
        self._require_idle()
        if self._past is None or self._workspace is not None:
            raise EpisodeError("Only a conversation fresh from runner.reopen(trace) can be resumed.")
        last = self._past.questions[-1]
        expected_answer = last.expected_answer if expected_answer is None else expected_answer
        output_type = last.output_schema if output_type is None else output_type
        answer_type = None if output_type is None else AnswerType(output_type)
        result = await self._put(
            last.id, Task(self._context, last.task_prompt, expected_answer, answer_type), timeout_s
        )
        whole = await in_thread(read_trace, self._past.path)
        return replace(result, child_traces=child_traces_in(whole.events, last.id))

    def _require_idle(self) -> None:
        if self._closed or self._busy:
            state = "is closed" if self._closed else "is still answering a question"
            raise EpisodeError(f"This conversation {state}. Start another with runner.conversation(context).")

    async def _put(self, id: str, task: Task, timeout_s: float | None) -> RLMRunResult:
        require_amount("timeout_s", timeout_s, optional=True)
        setup = self._setup
        observer = Observer(setup.watchers)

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
            recall=self._recall,
        )
        self._busy = True
        try:
            self._workspace = self._workspace or await self._open(scope)
            result = await Run(scope, self._workspace, task, setup.rubric, setup.make_subcalls).finish(timeout_s)
        finally:
            self._busy = False
            if not (current := asyncio.current_task()) or not current.cancelling():
                await observer.flush()
        return replace(result, child_traces=observer.child_traces, trace_path=self.trace_path)

    async def _open(self, scope: Scope) -> Workspace:
        """Start the REPL and the trace. A reopened trace's earlier questions are put back as they were."""
        workspace = await Workspace.open(self._context, scope)
        try:
            if self._writer is None and self._target is not None:
                recording = Recording(scope.options, scope.model, scope.sub_model, self._setup.rubric, self._seed)
                self._writer = await in_thread(recording.open, self._target, self._context, scope.id)
            if self._past and (earlier := [run for run in self._past.questions if run.id != scope.id]):
                rerun = Rerun(self._past.events)
                for run in earlier:
                    await rerun.run(run, workspace.cells)
                    workspace.history.restore(turns_of(run.id, self._past.events))
        except BaseException:
            workspace.cells.close()
            raise
        return workspace

    def close(self) -> None:
        """End the REPL's process, and close the trace."""
        self._closed = True
        if self._writer is not None:
            self._writer.close()
        if self._workspace is not None:
            self._workspace.cells.close()

    def __enter__(self) -> "Conversation":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()
