"""Answer a cell's sub-calls with model calls and child runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from rlmenv.concurrency import gather_or_cancel, in_thread
from rlmenv.episode.schema import WrongAnswerTypeError
from rlmenv.episode.subcalls import CutReply, Subcall
from rlmenv.episode.task import Task
from rlmenv.errors import ConfigError, ModelAccessError, ModelError, ModelUnavailableError, SubcallError, describe
from rlmenv.rlm.calls import Call, call_model
from rlmenv.rlm.messages import task_held_in_context
from rlmenv.rlm.model import Model
from rlmenv.rlm.result import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.trace.events import Purpose
from rlmenv.trace.recall import BATCH_LIMIT
from rlmenv.types import Message, StopReason

RunChild: TypeAlias = Callable[[Scope, Task], Awaitable[RLMRunResult]]

_TYPED_ATTEMPTS = 3


class Subcalls:
    """The engine's `SubcallHandler`. With `strict`, a sub-model that has never worked ends the run.

    That is a wrong key or address rather than an outage, and a root that went on without it could only guess.
    """

    def __init__(self, scope: Scope, run_child: RunChild, *, strict: bool = False) -> None:
        self._scope = scope
        self._run_child = run_child
        self._strict = strict

    async def __call__(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        scope = self._scope
        limit = scope.options.max_children_per_batch if batched and scope.may_recurse else None
        admitted = calls if limit is None or not calls or not calls[0].recursive else calls[:limit]
        refusal = SubcallError(f"{BATCH_LIMIT}: a batch may start {limit} children.")
        results: list[Any] = [refusal] * len(calls)
        queue = enumerate(admitted)

        async def work() -> None:
            for index, call in queue:
                results[index] = await self._answer(call)

        # Twice the bound, so that children busy in their own cells leave no model slot idle.
        await gather_or_cancel(work() for _ in range(min(len(admitted), 2 * scope.calls_in_flight.limit)))
        return results

    async def _answer(self, call: Subcall) -> Any:
        scope = self._scope
        model = scope.sub_model.named(call.model)
        try:
            result = await (self._child if call.recursive and scope.may_recurse else self._plain)(call, model)
        except Exception as error:
            is_down = isinstance(error, ModelAccessError | ModelUnavailableError)
            never_worked = isinstance(error, ConfigError) or (is_down and not scope.rates.has_answered(model))
            if self._strict and never_worked and model is scope.sub_model:
                raise
            outage = scope.outages.note(error, chose_model=model is not scope.sub_model)
            await asyncio.sleep(0)  # A refusal never waits, and a huge batch of them must not hold the loop.
            return SubcallError(describe(error), outage)
        if call.answer_type is None and not isinstance(result, SubcallError):
            return type(result)(result[: scope.options.result_truncation_limit])
        return result

    async def _plain(self, call: Subcall, model: Model) -> Any:
        messages: list[Message] = [{"role": "user", "content": call.as_plain_prompt()}]
        for attempt in range(1, _TYPED_ATTEMPTS + 1):
            call_id = call.id if attempt == 1 else f"{call.id}.a{attempt}"
            reply = await call_model(self._scope, Call(call_id, call.parent, Purpose.SUBCALL, model, messages))
            if reply.truncated and not reply.text.strip():
                raise ModelError(f"{model.label} reached its token limit before it wrote any reply.")
            if call.answer_type is None:
                return CutReply(reply.text) if reply.truncated else str(reply.text)
            try:
                return (await in_thread(call.answer_type.parse, reply.text)).value
            except WrongAnswerTypeError as error:
                refusal = str(error)
            retry = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": refusal}]
            messages = messages + retry
        return SubcallError(refusal)

    async def _child(self, call: Subcall, model: Model) -> Any:
        scope = self._scope
        if call.id not in scope.recall.runs:  # One that a resume takes up again has been counted.
            scope.ledger.require_call()
            scope.children.take()
        if call.context is None:
            task = Task(call.prompt, task_held_in_context(call.prompt), answer_type=call.answer_type)
        else:
            task = Task(call.context, call.prompt, answer_type=call.answer_type)
        result = await self._run_child(scope.child(call.id, call.parent, model), task)
        if result.stop_reason in (StopReason.FINAL, StopReason.FORCED):
            return result.output
        return SubcallError(result.error or "The child gave no answer.")
