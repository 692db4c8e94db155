"""The one sub-call handler. It admits each call, has it answered, and gives the cell a result or an error."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

from rlmenv.concurrency import Limiter, gather_or_cancel, in_thread
from rlmenv.episode.episode import Task
from rlmenv.episode.subcalls import Subcall, TruncatedReply
from rlmenv.errors import (
    BudgetExceededError,
    FailureKind,
    ModelError,
    ModelTimeoutError,
    NoReplyError,
    SubcallError,
    WrongAnswerTypeError,
    describe,
)
from rlmenv.failures import Failure, Outages
from rlmenv.llm.base import Reply
from rlmenv.llm.function import Callback
from rlmenv.llm.images import cannot_see
from rlmenv.llm.reasoning import is_blank, split_reasoning
from rlmenv.llm.user_errors import diagnose, diagnosing
from rlmenv.rlm.calls import ModelCall
from rlmenv.rlm.messages import task_held_in_context
from rlmenv.rlm.models import Model
from rlmenv.rlm.run import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.trace.events import PREVIEW_CHARACTERS, Purpose
from rlmenv.types import Message

RunChild: TypeAlias = Callable[[Scope, Task], Awaitable[RLMRunResult]]
_Ask: TypeAlias = Callable[[Subcall, Model], Awaitable[Any]]

_TYPED_ATTEMPTS = 3
_DOWN = (FailureKind.MODEL_ACCESS, FailureKind.MODEL_UNAVAILABLE)


@dataclass(frozen=True)
class WaitingCell:
    """The cell that a callback is running for: its tree's outages, and the `time.monotonic` at which it gives up."""

    outages: Outages
    deadline: float


WAITING_CELL: ContextVar[WaitingCell | None] = ContextVar("waiting_cell", default=None)
"""A callback passes on only text, so a backend that it calls learns from this whom it is working for."""


@dataclass(frozen=True)
class Callbacks:
    """A user's function for one prompt and their function for many. Either stands in for the other."""

    single: Callback | None = None
    batch: Callback | None = None

    @classmethod
    def of(cls, **functions: Any) -> Self:
        """Check the two functions. The keywords are the names of their options, the single one first."""
        return cls(*(None if function is None else Callback(function, name) for name, function in functions.items()))

    def __bool__(self) -> bool:
        return bool(self.single or self.batch)


@dataclass(frozen=True)
class _Answerer:
    """A function that answers prompts, with a value, a `SubcallError` or an exception for each.

    Attributes:
        takes_batch: Whether it gets a whole batch at once, and not one call at a time.
        starts_children: Whether the limits on children apply.
        is_metered: Whether it charges the ledger and the child quota itself. A user's function cannot.
        takes_model: Whether it is told the name of the model that the cell chose.
    """

    answer: Callable[[Sequence[Subcall], Model], Awaitable[list[Any]]]
    takes_batch: bool = False
    starts_children: bool = False
    is_metered: bool = True
    takes_model: bool = True


class SubcallDispatcher:
    """The `SubcallHandler` of every run, environment and backend.

    Args:
        scope: The run whose cells make the calls.
        run_child: What plays a child. With `None`, the scope has no model and the callbacks answer everything.
        plain: A user's functions for `llm_query`.
        recursive: A user's functions for `rlm_query`.
        needs_sub_model: Whether a sub-model that has never worked ends the run. That is a wrong key or address, and a
            root that went on without it could only guess.
    """

    def __init__(
        self,
        scope: Scope,
        run_child: RunChild | None,
        plain: Callbacks | None = None,
        recursive: Callbacks | None = None,
        *,
        needs_sub_model: bool = False,
    ) -> None:
        self._scope = scope
        self._run_child = run_child
        self._plain = plain or Callbacks()
        self._recursive = recursive or Callbacks()
        self._needs_sub_model = needs_sub_model
        # Not the tree's own bound: a callback may call back into the tree and wait for it.
        self._callbacks_in_flight = Limiter(scope.caller.in_flight.limit)

    async def __call__(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        if not calls:
            return []
        try:
            model = self._scope.sub_model.choose(calls[0].model)
        except ModelError as error:
            return [Failure.of(error, cell_named_model=True).as_reply()] * len(calls)
        answerer = self._answerer_for(calls[0], batched)
        admitted, refusal = self._admit(calls, answerer, batched)
        results: list[Any] = [refusal] * len(calls)
        size = max(1, admitted) if answerer.takes_batch else 1
        starts = iter(range(0, admitted, size))

        async def work() -> None:
            for start in starts:
                results[start : start + size] = await self._answer(calls[start : start + size], answerer, model)

        # Twice the bound, so that children busy in their own cells leave no model slot idle.
        await gather_or_cancel(work() for _ in range(min(admitted, 2 * self._scope.caller.in_flight.limit)))
        return results

    def _answerer_for(self, call: Subcall, batched: bool) -> _Answerer:
        if call.recursive and self._recursive:
            return self._through(self._recursive, batched, starts_children=True)
        if self._run_child is None:
            return self._through(self._plain or self._recursive, batched)
        if call.recursive and self._scope.may_recurse:
            return _Answerer(partial(self._with_cache, self._ask_child), starts_children=True)
        if self._plain and batched:  # The model takes single prompts even so, because it can meter them.
            return self._through(self._plain, batched)
        return _Answerer(partial(self._with_cache, self._ask_model))

    def _through(self, callbacks: Callbacks, batched: bool, *, starts_children: bool = False) -> _Answerer:
        callback = (callbacks.batch or callbacks.single) if batched else (callbacks.single or callbacks.batch)
        assert callback is not None
        takes_batch = callback is callbacks.batch

        async def answer(calls: Sequence[Subcall], model: Model) -> list[Any]:
            return await self._ask_callback(callback, calls, takes_batch)

        return _Answerer(answer, takes_batch, starts_children, is_metered=False, takes_model=callback.takes_model)

    def _admit(self, calls: Sequence[Subcall], answerer: _Answerer, batched: bool) -> tuple[int, SubcallError | None]:
        """Give the number of leading calls that the limits allow, and the error for the rest."""
        scope = self._scope
        per_batch = scope.options.max_children_per_batch if answerer.starts_children and batched else None
        for count, call in enumerate(calls):
            if count == per_batch:
                message = f"max_children_per_batch exceeded: a batch may start {count} children."
                return count, SubcallError(message, kind=FailureKind.BATCH_LIMIT)
            if not answerer.is_metered:
                try:
                    if answerer.starts_children:
                        scope.children.take(call.id)
                    scope.ledger.count_call()
                except BudgetExceededError as error:
                    return count, Failure.of(error).as_reply()
        return len(calls), None

    async def _answer(self, calls: Sequence[Subcall], answerer: _Answerer, model: Model) -> list[Any]:
        try:
            replies = await answerer.answer(calls, model)
        except Exception as error:
            replies = [error] * len(calls)
            await asyncio.sleep(0)  # A refusal never waits, and a huge batch of them must not hold the loop.
        is_named = self._may_be_unusable(calls[0].model, answerer, model)
        results = [self._result(call, reply, model, is_named) for call, reply in zip(calls, replies, strict=True)]
        outage = self._scope.outages.first  # It may have come in a child or a backend, which then hid it.
        if self._scope.stops_at_outage and outage is not None and outage.exception is not None:
            raise outage.exception
        return results

    def _may_be_unusable(self, name: str | None, answerer: _Answerer, model: Model) -> bool:
        """Whether the cell's choice of a model may be why its call failed."""
        if answerer.is_metered:
            return model is not self._scope.sub_model and self._scope.caller.may_be_unusable(model)
        # A user's function gets whatever name the cell wrote, even that of our own model.
        return name is not None and answerer.takes_model and not model.offers(name)

    def _result(self, call: Subcall, reply: Any, model: Model, is_named: bool) -> Any:
        """Give what the cell gets for one reply, or raise if a failure must end the run."""
        scope = self._scope
        if not isinstance(reply, Exception | SubcallError):
            return type(reply)(reply[: scope.options.result_truncation_limit]) if call.answer_type is None else reply
        failure = Failure.of(reply, cell_named_model=is_named)
        scope.outages.note(failure)
        if failure.exception is not None and self._needs_sub_model and self._is_unusable(model, failure):
            raise failure.exception
        return failure.as_reply()

    def _is_unusable(self, model: Model, failure: Failure) -> bool:
        never_worked = failure.kind in _DOWN and not self._scope.caller.estimates.has_answered(model)
        return model is self._scope.sub_model and (never_worked or failure.kind is FailureKind.CONFIG)

    async def _with_cache(self, ask: _Ask, calls: Sequence[Subcall], model: Model) -> list[Any]:
        """Have one call answered. If there is a cache, it keeps the replies of a call that succeeds."""
        [call], cache = calls, self._scope.caller.cache
        if cache is None:
            return [await ask(call, model)]
        with cache.sample(call.id, call.key or call.content_key()) as sample:
            result = await ask(call, model)
            if sample.fresh and await _has_succeeded(call, result):
                await cache.keep(sample)
        return [result]

    async def _ask_model(self, call: Subcall, model: Model) -> Any:
        """Send one prompt to the model. A reply of the wrong type is sent back with the reason."""
        messages: list[Message] = [{"role": "user", "content": call.as_plain_prompt()}]
        for attempt in range(1, _TYPED_ATTEMPTS + 1):
            call_id = call.id if attempt == 1 else f"{call.id}.a{attempt}"
            request = ModelCall(call_id, call.parent, Purpose.SUBCALL, model, messages, images=call.images)
            reply = await self._scope.caller.call(request)
            if is_blank(reply):
                raise _no_reply(model.label, reply)
            value = await _read(call, TruncatedReply(reply.text) if reply.truncated else str(reply.text))
            if not isinstance(value, WrongAnswerTypeError):
                break
            retry = [{"role": "assistant", "content": reply.text}, {"role": "user", "content": str(value)}]
            messages = messages + retry
        return value

    async def _ask_child(self, call: Subcall, model: Model) -> Any:
        """Play one prompt as a child run."""
        scope = self._scope
        if call.id not in scope.children.started:  # A child counts once, however often it is played.
            if scope.caller.cache is None:  # With one, the child may need no call at all.
                scope.ledger.require_subcall()
            scope.children.take(call.id)
        has_context = call.context is not None
        task = Task(
            context=call.context if has_context else call.prompt,
            prompt=call.prompt if has_context else task_held_in_context(call.prompt),
            answer_type=call.answer_type,
            preview=call.prompt[:PREVIEW_CHARACTERS],
        )
        assert self._run_child is not None
        result = await self._run_child(scope.child(call.id, call.parent, model), task)
        if result.final_answer is not None:
            return result.output
        return result.exception or SubcallError(result.error or "The child gave no answer.", kind=result.failure)

    async def _ask_callback(self, callback: Callback, calls: Sequence[Subcall], takes_batch: bool) -> list[Any]:
        """Send one prompt, or a batch, to a user's function."""
        if any(call.images for call in calls):
            raise cannot_see(f"The function {callback.option}")
        keyword = "contexts" if takes_batch else "context"
        apart = keyword in callback.keywords and any(call.context is not None for call in calls)
        prompts = [call.as_plain_prompt(with_context=not apart) for call in calls]
        contexts = [call.context for call in calls]
        keywords = {keyword: contexts if takes_batch else contexts[0]} if apart else {}
        model = calls[0].model or self._scope.sub_model.name
        limit = self._scope.options.episode.call_timeout_s * len(calls)
        async with self._callbacks_in_flight, self._waiting_for(callback, limit), diagnosing(prompts, model):
            returned = await callback(prompts if takes_batch else prompts[0], model, **keywords)
            replies = await _replies_in(returned, len(calls)) if takes_batch else [returned]
        if len(replies) != len(calls):
            raise NoReplyError(f"{callback.option} returned {len(replies)} replies for {len(calls)} prompts.")
        if callback in (self._plain.single, self._plain.batch):  # These stand for a model, and the others for a child.
            replies = [_without_thinking(callback.option, reply) for reply in replies]
        return [await _read_returned(callback, *each) for each in zip(calls, prompts, replies, strict=True)]

    @contextlib.asynccontextmanager
    async def _waiting_for(self, callback: Callback, limit_s: float) -> AsyncIterator[None]:
        waiting = WAITING_CELL.set(WaitingCell(self._scope.outages, time.monotonic() + limit_s))
        try:
            async with asyncio.timeout(limit_s) as deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ModelTimeoutError(f"{callback.option} did not reply in {limit_s:g} s (call_timeout_s).") from None
        finally:
            WAITING_CELL.reset(waiting)


async def _has_succeeded(call: Subcall, result: Any) -> bool:
    if isinstance(result, Exception | SubcallError):
        return False
    if call.answer_type is not None:
        return True
    # A child that passes on a failed sub-call's result has only its text.
    is_answer = bool(result.strip()) and not (call.recursive and result.startswith(SubcallError("")))
    return is_answer and (call.is_usable is None or await in_thread(call.is_usable, result))


def _no_reply(name: str, reply: Reply) -> ModelError:
    """A prompt can bring this about, so it is no outage."""
    if not reply.truncated:
        return ModelError(f"{name} wrote only reasoning, and no reply.")
    advice = " Its thinking filled max_tokens: ask for less in one prompt." if reply.reasoning else ""
    return ModelError(f"{name} reached its token limit before it wrote any reply.{advice}")


def _without_thinking(name: str, returned: Any) -> Any:
    if not isinstance(returned, str) or isinstance(returned, SubcallError):
        return returned
    reasoning, text = split_reasoning(str.__str__(returned))
    reply = Reply(text, 0, 0, reasoning=reasoning)
    return Failure.of(_no_reply(name, reply)).as_reply() if is_blank(reply) else text


async def _replies_in(returned: object, count: int) -> list[Any]:
    """What a batch function returned, as a list. One error stands for every prompt."""
    if isinstance(returned, SubcallError | Exception):
        return [returned] * count
    if isinstance(returned, str | bytes | Mapping) or not isinstance(returned, Iterable):
        return [returned]
    return returned if isinstance(returned, list) else await in_thread(list, returned)  # A generator may block.


async def _read_returned(callback: Callback, call: Subcall, prompt: str, reply: object) -> Any:
    if isinstance(reply, SubcallError | Exception):
        if error := reply if isinstance(reply, Exception) else reply.outage:
            await diagnose(error, [prompt], call.model)
        return reply
    if not isinstance(reply, str):
        return NoReplyError(f"{callback.option} must return text, not a {type(reply).__name__}.")
    return await _read(call, str.__str__(reply))  # Plain text, even from an enum.


async def _read(call: Subcall, text: str) -> Any:
    """Give a reply as the cell asked for it: the text, a typed value, or the `WrongAnswerTypeError`."""
    if call.answer_type is None:
        return text
    try:
        return (await in_thread(call.answer_type.parse, text)).value
    except WrongAnswerTypeError as error:
        return error
    except Exception as error:  # The cell wrote the schema and asked for the reply, so this is no outage.
        return WrongAnswerTypeError(f"The reply cannot be checked against output_type: {describe(error)}")
