"""Questions that share one REPL and one history."""

import asyncio
import platform
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any
from urllib.parse import parse_qsl

from rlmenv.checks import require_amount
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.episode.schema import AnswerType
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.task import Task
from rlmenv.errors import EpisodeError, InputError
from rlmenv.options import flatten_options
from rlmenv.rlm.loop import Run, Workspace
from rlmenv.rlm.model import Model
from rlmenv.rlm.observers import Observer, Watchers
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics import Rubric
from rlmenv.trace.events import Event, EventSink
from rlmenv.trace.recall import Recall
from rlmenv.trace.writer import TraceFile, TraceWriter


@dataclass(frozen=True)
class Setup:
    """All that a runner hands to its conversations. `sinks` run on the event loop; `watchers` are users' code."""

    options: RunOptions
    model: Model
    sub_model: Model | None
    rubric: Rubric
    depth: int
    watchers: Watchers
    sinks: tuple[EventSink, ...] = ()
    make_subcalls: Callable[[Scope], SubcallHandler] | None = None

    def settings(self) -> dict[str, Any]:
        """What a trace records of this."""
        options = flatten_options(self.options)
        return {
            "python": platform.python_version(),
            "model": self.model.label,
            "sub_model": (self.sub_model or self.model).label,
            "rubric": type(self.rubric).__name__,
            "tools": {tool.name: tool.description for tool in options.pop("tools")},
            "options": options,
        }

    def secrets(self) -> list[str]:
        """What a trace must never hold: the clients' keys, and the query values of their addresses."""
        found = []
        for client in (model.client for model in (self.model, self.sub_model) if model):
            found += [value for name, value in vars(client).items() if name.endswith(("key", "token", "secret"))]
            found += [value for _, value in parse_qsl(str(getattr(client, "endpoint", "")).partition("?")[2])]
        return [value for value in found if isinstance(value, str)]


class Conversation:
    """Follow-up questions on one context. Variables and history stay; each question has the full budget."""

    def __init__(self, setup: Setup, context: Any, seed: int | None = None, trace: TraceFile | None = None) -> None:
        self._setup = setup
        self._context = context
        self._seed = secrets.randbits(48) if seed is None else seed
        self._target = trace
        self._writer: TraceWriter | None = None
        self._recall = Recall(None if trace is None else ())
        self._workspace: Workspace | None = None
        self._questions = 0
        self._busy = self._closed = False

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
        if self._closed or self._busy:
            state = "is closed" if self._closed else "is still answering a question"
            raise EpisodeError(f"This conversation {state}. Start another with runner.conversation(context).")
        require_amount("timeout_s", timeout_s, optional=True)
        task = Task(self._context, question, expected_answer, None if output_type is None else AnswerType(output_type))
        if not (question or "").strip():
            raise InputError("The question is empty. Say what you want to know about the context.")
        observer = Observer(self._setup.watchers)
        self._busy = True
        try:
            result = await self._answer(task, observer, timeout_s)
        finally:
            self._busy = False
            if not (current := asyncio.current_task()) or not current.cancelling():
                await observer.flush()
        return replace(result, child_traces=observer.child_traces, trace_path=self._writer and self._writer.path)

    async def _answer(self, task: Task, observer: Observer, timeout_s: float | None) -> RLMRunResult:
        setup = self._setup

        def emit(event: Event) -> None:
            if self._writer is not None:
                self._writer(event)
            for sink in setup.sinks:
                sink(event)
            observer(event)

        self._questions += 1
        scope = Scope.root(
            setup.options,
            setup.model,
            setup.sub_model,
            emit=emit,
            id=f"q{self._questions}",
            depth=setup.depth,
            seed=self._seed,
            recall=self._recall,
        )
        if self._workspace is None:
            self._workspace = await Workspace.open(self._context, scope)
        if self._writer is None and self._target is not None:
            settings = setup.settings() | {"seed": self._seed}
            self._writer = await in_thread(TraceWriter.create, self._target, self._context, settings, setup.secrets())
        return await Run(scope, self._workspace, task, setup.rubric, setup.make_subcalls).finish(timeout_s)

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
