"""The only place where a model is called: check, reserve, send, settle, report."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlmenv.budget import Claim
from rlmenv.errors import ConfigError, ContextWindowError, ModelError, ModelTimeoutError, describe
from rlmenv.llm.base import Reply
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.rlm.model import Model
from rlmenv.rlm.scope import Scope
from rlmenv.trace.events import CallFinished, CallStarted, Purpose
from rlmenv.types import Message, Price, Usage

_LEAST_REPLY_TOKENS = 128


@dataclass(frozen=True, slots=True)
class Call:
    """One request. Its first `kept_messages` are the run's previous exchange, which took `kept_tokens`.

    `kept_recorded` is false after a resume has rebuilt those messages, since they may then differ from the trace's.
    """

    id: str
    parent: str
    purpose: Purpose
    model: Model
    messages: Sequence[Message]
    kept_messages: int = 0
    kept_tokens: int = 0
    stop: Sequence[str] = ()
    kept_recorded: bool = True


async def call_model(scope: Scope, call: Call) -> Reply:
    """Send `call` within the tree's budget and its bound on calls in flight, unless a resumed trace has its reply."""
    if (paid := scope.recall.reply(call.id)) is not None:
        used = paid.usage
        reply = Reply(paid.text, used.input_tokens, used.output_tokens, used.cost_usd, paid.truncated, paid.reasoning)
        scope.rates.learn(call.model, reply)
        return reply
    await call.model.client.prepare()
    _check_window(call)
    require_price(scope, call.model)
    if scope.ledger.budget.max_cost_usd is not None and scope.rates.price(call.model) is None:
        async with scope.rates.first_call:  # Until a reply has shown the price, no call can be reserved.
            if scope.rates.price(call.model) is None:
                require_price(scope, call.model)
                reply = await _reserve_and_send(scope, call)
                require_price(scope, call.model)
                return reply
    return await _reserve_and_send(scope, call)


def require_price(scope: Scope, model: Model) -> None:
    """Under a cost cap, raise unless `model` has a price or its first reply may yet bring one."""
    if scope.ledger.budget.max_cost_usd is None or scope.rates.price(model) is not None:
        return
    if model.is_improvised or not model.client.may_report_cost or scope.rates.has_answered(model):
        raise ConfigError(
            f"max_cost_usd needs a price for the model {model.label!r}, and its provider gives none. State dollars "
            "per million input and output tokens: price=(IN, OUT) or --price IN,OUT (sub_price, --sub-price)."
        )


def claim_for(scope: Scope, call: Call) -> Claim:
    """The most that `call` can use."""
    client = call.model.client
    input_tokens = call.kept_tokens + client.token_ceiling(call.messages[call.kept_messages :])
    longest = client.max_tokens or scope.rates.longest_reply(call.model)
    least = min(longest, _LEAST_REPLY_TOKENS) if client.max_tokens else longest
    return Claim(input_tokens, longest, least, scope.rates.price(call.model) or Price(0.0, 0.0))


def _check_window(call: Call) -> None:
    if (window := call.model.window) is not None and (size := call.model.client.count_tokens(call.messages)) >= window:
        raise ContextWindowError(
            f"The prompt has about {size:,} tokens, and the window of {call.model.label} holds {window:,}. "
            "It was not sent. Split the text into smaller pieces."
        )


async def _reserve_and_send(scope: Scope, call: Call) -> Reply:
    async with scope.calls_in_flight:
        for_root = scope.parent is None and call.purpose is not Purpose.SUBCALL
        reservation = await scope.ledger.reserve(claim_for(scope, call), for_root=for_root)
        started = time.monotonic()
        used, reply, failure = Usage(calls=1), Reply("", 0, 0), None
        kept = call.kept_messages if call.kept_recorded else 0
        try:
            scope.emit(
                CallStarted(
                    id=call.id,
                    parent=call.parent,
                    purpose=call.purpose,
                    model=call.model.label,
                    kept_messages=kept,
                    new_messages=list(call.messages[kept:]),
                )
            )
            reply = await _send(scope, call, reservation.output_tokens)
            scope.rates.learn(call.model, reply)
            used = _usage(scope, call.model, reply)
            return reply
        except (Exception, asyncio.CancelledError) as error:
            failure = "The call was cancelled." if isinstance(error, asyncio.CancelledError) else describe(error)
            if _may_be_billed(error):
                used = _usage(scope, call.model, Reply("", call.model.client.count_tokens(call.messages), 0))
            raise
        finally:
            scope.ledger.settle(reservation, replace(used, cost_usd=used.cost_usd or 0.0))
            scope.account.charge(used)
            scope.emit(
                CallFinished(
                    id=call.id,
                    parent=call.parent,
                    purpose=call.purpose,
                    usage=used,
                    duration_s=time.monotonic() - started,
                    text=reply.text,
                    reasoning=reply.reasoning,
                    truncated=reply.truncated,
                    error=failure,
                )
            )


async def _send(scope: Scope, call: Call, max_tokens: int) -> Reply:
    client, limit = call.model.client, scope.options.episode.call_timeout_s
    bound = max_tokens if client.max_tokens and max_tokens < client.max_tokens else None
    try:
        async with asyncio.timeout(limit) as deadline:
            reply = await client.chat(call.messages, model=call.model.name, max_tokens=bound, stop=call.stop)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ModelTimeoutError(f"{call.model.label} did not reply in {limit:g} s (call_timeout_s).") from None
    reasoning, text = split_reasoning(reply.text)
    return reply if text == reply.text else replace(reply, text=text, reasoning=reply.reasoning or reasoning)


def _may_be_billed(error: BaseException) -> bool:
    """Whether the model may have read the prompt: we stopped waiting, or it withheld its reply."""
    return isinstance(error, asyncio.CancelledError | ModelTimeoutError) or type(error) is ModelError


def _usage(scope: Scope, model: Model, reply: Reply) -> Usage:
    cost = reply.cost_usd
    if cost is None and (price := scope.rates.price(model)) is not None:
        cost = price.cost(reply.input_tokens, reply.output_tokens)
    return Usage(1, reply.input_tokens, reply.output_tokens, cost)
