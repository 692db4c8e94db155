"""Answer a cell's sub-calls with a user's own functions."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import Limiter, gather_or_cancel, in_thread
from rlmenv.episode.schema import WrongAnswerTypeError
from rlmenv.episode.subcalls import Subcall, SubcallHandler
from rlmenv.errors import BudgetExceededError, ModelError, SubcallError, describe
from rlmenv.llm.function import Callback
from rlmenv.rlm.scope import Scope
from rlmenv.trace.recall import BATCH_LIMIT


@dataclass(frozen=True)
class CallbackPair:
    """A function for one prompt and a function for many. Either stands in for the other."""

    single: Callback | None = None
    batch: Callback | None = None

    @classmethod
    def of(cls, **functions: Any) -> "CallbackPair":
        """From the two options, by name, the single one first."""
        return cls(*(None if function is None else Callback(function, name) for name, function in functions.items()))

    def __bool__(self) -> bool:
        return bool(self.single or self.batch)


class CallbackSubcalls:
    """A `SubcallHandler` that prefers the callbacks, and leaves to `engine` whatever has none."""

    def __init__(
        self, scope: Scope, plain: CallbackPair, recursive: CallbackPair, engine: SubcallHandler | None = None
    ) -> None:
        self._scope = scope
        self._plain = plain
        self._recursive = recursive
        self._engine = engine
        # Not the tree's own bound: a callback may call back into the tree and wait for it.
        self._in_flight = Limiter(scope.calls_in_flight.limit)

    async def __call__(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        recursive = calls[0].recursive
        children = recursive and bool(self._recursive)
        # The engine takes single prompts, which it can meter, and children, which a plain callback cannot run.
        suits_engine = not self._plain or not batched or (recursive and self._scope.may_recurse)
        if self._engine is not None and suits_engine and not children:
            return await self._engine(calls, batched=batched)

        pair = self._recursive if children else self._plain or self._recursive
        admitted, refusals = self._admit(calls, children=children, batched=batched)
        return (await self._ask_pair(pair, admitted, batched=batched) if admitted else []) + refusals

    async def _ask_pair(self, pair: CallbackPair, calls: list[Subcall], *, batched: bool) -> list[Any]:
        if pair.batch and (batched or not pair.single):
            return await self._ask(pair.batch, calls, many=True)
        assert pair.single is not None
        replies = await gather_or_cancel(self._ask(pair.single, [call], many=False) for call in calls)
        return [reply for (reply,) in replies]

    def _admit(self, calls: Sequence[Subcall], *, children: bool, batched: bool) -> tuple[list[Subcall], list[Any]]:
        """The leading calls that the limits allow, and an error for each of the rest."""
        scope = self._scope
        per_batch = scope.options.max_children_per_batch if children and batched else None
        for count in range(len(calls)):
            try:
                if count == per_batch:
                    raise BudgetExceededError(f"{BATCH_LIMIT}: a batch may start {count} children.")
                if children:
                    scope.children.take()
                scope.ledger.count_call()
            except BudgetExceededError as error:
                return list(calls[:count]), [SubcallError(describe(error))] * (len(calls) - count)
        return list(calls), []

    async def _ask(self, callback: Callback, calls: list[Subcall], *, many: bool) -> list[Any]:
        keyword = "contexts" if many else "context"
        apart = keyword in callback.keywords and any(call.context is not None for call in calls)
        prompts = [call.as_plain_prompt(with_context=not apart) for call in calls]
        contexts = [call.context for call in calls]
        keywords = {keyword: contexts if many else contexts[0]} if apart else {}
        limit = self._scope.options.episode.call_timeout_s * len(calls)
        deadline = asyncio.timeout(None)
        try:
            async with self._in_flight, deadline:
                deadline.reschedule(asyncio.get_running_loop().time() + limit)
                model = calls[0].model or self._scope.sub_model.name
                returned = await callback(prompts if many else prompts[0], model, **keywords)
            replies = list(returned) if many and not isinstance(returned, str) else [returned]
            if len(replies) != len(calls):
                raise ModelError(f"{callback.option} returned {len(replies)} replies for {len(calls)} prompts.")
        except Exception as error:
            outage = self._scope.outages.note(error, chose_model=calls[0].model is not None)
            late = f"{callback.option} did not reply in {limit:g} s (call_timeout_s)."
            return [SubcallError(late if deadline.expired() else describe(error), outage)] * len(calls)
        return [await self._read(call, reply, callback) for call, reply in zip(calls, replies, strict=True)]

    async def _read(self, call: Subcall, reply: object, callback: Callback) -> Any:
        if isinstance(reply, SubcallError):
            if reply.outage is not None:  # A backend met it in a tree of its own.
                self._scope.outages.note(reply.outage, chose_model=False)
            return reply
        if isinstance(reply, Exception):
            return SubcallError(describe(reply), self._scope.outages.note(reply, chose_model=call.model is not None))
        if not isinstance(reply, str | None):
            return SubcallError(f"{callback.option} must return text, not a {type(reply).__name__}.")
        if call.answer_type is None:
            return (reply or "")[: self._scope.options.result_truncation_limit]
        try:
            return (await in_thread(call.answer_type.parse, reply or "")).value
        except WrongAnswerTypeError as error:
            return SubcallError(str(error))
