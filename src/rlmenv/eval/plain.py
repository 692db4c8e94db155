"""The baseline: one call, with as much of the context as fits in the prompt, and no REPL."""

import asyncio
import time
from contextlib import ExitStack
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.episode.context import as_text
from rlmenv.episode.guest.markers import find_markers
from rlmenv.errors import BudgetExceededError, ContextWindowError, describe
from rlmenv.eval.engine import recording_of
from rlmenv.rlm.calls import Call, call_model
from rlmenv.rlm.conversation import Setup
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics import Score
from rlmenv.tasks import TaskSpec
from rlmenv.trace.events import Event, Purpose, RunFinished, RunStarted
from rlmenv.trace.writer import TraceFile
from rlmenv.types import Message, REPLAction, REPLObservation, StopReason

_MOST_CHARACTERS_PER_TOKEN = 5
_CHARACTERS_FOR_UNKNOWN_WINDOW = 4_000_000
_SHRINK = 0.75
_ASSUMED_REPLY_TOKENS = 1024
_ASK_FOR_MARKER = "You may reason first. End with FINAL(your answer), in the form that the task asks for."
_ASK_FOR_ANSWER = "Reply with the answer alone."


class PlainRun:
    """It has the budget, rubric and trace of any run. `shown` is how much of the context's start the model saw."""

    def __init__(self, setup: Setup, task: TaskSpec, context: Any, truncate_to: int | None) -> None:
        self._setup = setup
        self._task = task
        self._context = context
        self._text = as_text(context)
        self._sinks = list(setup.sinks)
        self._scope = Scope.root(setup.options, setup.model, emit=self._emit)
        window = setup.model.window
        most = window * _MOST_CHARACTERS_PER_TOKEN if window else _CHARACTERS_FOR_UNKNOWN_WINDOW
        self.shown = min(len(self._text), truncate_to or most)

    async def finish(self, trace: TraceFile | None, timeout_s: float | None) -> RLMRunResult:
        setup, scope, task = self._setup, self._scope, self._task
        with ExitStack() as stack:
            if trace is not None:
                writer = await in_thread(recording_of(setup).open, trace, self._context, scope.id)
                stack.callback(writer.close)
                self._sinks.insert(0, writer)
            started = time.monotonic()
            self._emit(
                RunStarted(
                    id=scope.id,
                    parent=None,
                    depth=0,
                    model=setup.model.label,
                    task_prompt=task.task_prompt,
                    context_type=type(self._context).__name__,
                    context_length=len(self._text),
                    expected_answer=task.expected_answer,
                )
            )
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    answer, reason, problem = await self._answer()
                    score = await self._score(answer, reason)
            except Exception as error:
                if isinstance(error, TimeoutError) and deadline.expired():
                    return self._report(started, None, StopReason.TIMEOUT, f"run timeout after {timeout_s:g} s")
                self._report(started, None, StopReason.ERROR, describe(error))
                raise
            return self._report(started, answer, reason, problem, score)

    async def _answer(self) -> tuple[str | None, StopReason, str | None]:
        attempt = 0
        while True:
            attempt += 1
            self._fit_window()
            turn = f"{self._scope.id}.t{attempt}"
            call = Call(turn, self._scope.id, Purpose.TURN, self._setup.model, self._prompt())
            try:
                reply = await call_model(self._scope, call)
            except BudgetExceededError as error:
                return None, StopReason.BUDGET, describe(error)
            except ContextWindowError as error:
                if not self.shown:
                    return None, StopReason.CONTEXT_WINDOW, describe(error)
                self.shown = int(self.shown * _SHRINK)  # The window was unknown, or our count was low.
                continue
            if answer := _answer_in(reply.text):
                return answer, StopReason.FINAL, None
            return None, StopReason.MAX_ITERATIONS, "The reply was empty."

    def _fit_window(self) -> None:
        client, window = self._setup.model.client, self._setup.model.window
        if window is None:
            return
        room = window - min(client.max_tokens or _ASSUMED_REPLY_TOKENS, window // 4)
        while self.shown and (tokens := client.count_tokens(self._prompt())) > room:
            self.shown = int(self.shown * min(0.98, room / tokens))

    def _prompt(self) -> list[Message]:
        cut = len(self._text) - self.shown
        parts = [
            self._text[: self.shown] + (f"\n[The last {cut:,} characters were cut off.]" if cut else ""),
            f"Task: {self._task.task_prompt}",
            _ASK_FOR_ANSWER if self._setup.model.client.small else _ASK_FOR_MARKER,
        ]
        return [{"role": "user", "content": "\n\n".join(parts)}]

    async def _score(self, answer: str | None, reason: StopReason) -> Score:
        rubric = self._setup.rubric.clone()
        rubric.reset()
        rubric.set_expected(self._task.expected_answer)
        facts = {"task_prompt": self._task.task_prompt, "final_answer": answer, "stop_reason": reason.value}
        observation = REPLObservation(
            context_length=len(self._text), iteration=1, done=True, reward=0.0, metadata=facts | {"scores": {}}
        )
        return await rubric.evaluate(REPLAction() if answer is None else REPLAction.submitting(answer), observation)

    def _report(
        self, started: float, answer: str | None, reason: StopReason, problem: str | None, score: Score | None = None
    ) -> RLMRunResult:
        usage, reward = self._scope.account.usage, score.value if score else None
        self._emit(
            RunFinished(
                id=self._scope.id,
                parent=None,
                depth=0,
                final_answer=answer,
                stop_reason=reason,
                iterations=1,
                usage=usage,
                duration_s=time.monotonic() - started,
                reward=reward,
                score=score.to_dict() if score else None,
                error=problem,
            )
        )
        return RLMRunResult(answer, [], 1, 0, [], reason, usage, reward, answer, score, problem)

    def _emit(self, event: Event) -> None:
        for sink in self._sinks:
            sink(event)


def _answer_in(reply: str) -> str:
    """The last marker's value without its quotes, or else the whole reply."""
    markers = list(find_markers(reply))
    if not markers:
        return reply.strip()
    value = markers[-1].value.strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" and value[0] not in value[1:-1]
    return value[1:-1] if quoted else value
