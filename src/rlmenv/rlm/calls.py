"""The only place where a model is called: check, reserve, send, charge, report."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rlmenv.budget import Claim, Ledger
from rlmenv.concurrency import Limiter
from rlmenv.errors import (
    NO_TEXT,
    ConfigError,
    ContextWindowError,
    FailureKind,
    ModelTimeoutError,
    NoReplyError,
    describe,
)
from rlmenv.failures import kind_of
from rlmenv.llm.base import Reply, billed_for
from rlmenv.llm.hosted import HostedClient, room_for_reply
from rlmenv.llm.images import Image, cannot_see, count_image_tokens, image_token_ceiling
from rlmenv.llm.reasoning import ThinkingReader
from rlmenv.llm.user_errors import diagnosing
from rlmenv.rlm.cache import ReplyCache
from rlmenv.rlm.models import Model
from rlmenv.trace.events import CallFinished, CallStarted, EventSink, Purpose, lineage, without_attempt
from rlmenv.types import Message, Price, Usage

_LEAST_REPLY_TOKENS = 128
_ASSUMED_REPLY_TOKENS = 256
_FULL_AT = 0.8
_FREE = Price(0.0, 0.0)
_MAY_BE_BILLED = (FailureKind.CANCELLED, FailureKind.REFUSED, FailureKind.NO_REPLY)


@dataclass(frozen=True, slots=True)
class ModelCall:
    """One request to a model.

    Attributes:
        kept_messages: How many of `messages` are the run's previous exchange, which took `kept_tokens`.
        stop: Texts after which the reply may end.
        for_root: Whether the root itself makes it, and so may use what the ledger keeps back for one.
        spare_calls: How many calls it must leave in the budget.
        forced: Whether it demands an answer from a run whose turns have run out.
        images: The pictures that go with the first user message.
    """

    id: str
    parent: str
    purpose: Purpose
    model: Model
    messages: Sequence[Message]
    kept_messages: int = 0
    kept_tokens: int = 0
    stop: Sequence[str] = ()
    for_root: bool = False
    spare_calls: int = 0
    forced: bool = False
    images: Sequence[Image] = ()

    def count_tokens(self) -> int:
        """Count the prompt: by the provider's figure for what it has seen, and by ours for the rest."""
        return self.kept_tokens + self.model.client.count_tokens(self.messages[self.kept_messages :])

    def estimate_tokens(self) -> int:
        """Count the whole prompt by our own figure, with its images."""
        return self.model.client.count_tokens(self.messages) + count_image_tokens(self.images)


SENDING: ContextVar[ModelCall] = ContextVar("sending")
"""The call that a client is answering. A client is given only messages, and training must know whose they are."""


class Estimates:
    """The prices and reply lengths that a tree has seen. They bound a call for which nobody stated them.

    Attributes:
        slowest_s: The longest that any one call has taken.
    """

    def __init__(self) -> None:
        self.first_call = Limiter(1)
        self.slowest_s = 0.0
        self._prices: dict[tuple[int, str], Price] = {}
        self._longest: dict[tuple[int, str], int] = {}

    def learn(self, model: Model, reply: Reply) -> None:
        """Take account of one reply."""
        if reply.cost_usd == 0 and not (reply.input_tokens or reply.output_tokens):
            return  # A trace records a cached reply so, and that shows nothing of the model.
        key = _key(model)
        self._longest[key] = max(self.longest_reply(model), reply.output_tokens)
        if reply.cost_usd is not None and model.price is None:
            # Neither rate can be higher than if its tokens alone had run up the whole cost.
            rates = [reply.cost_usd * 1e6 / max(1, tokens) for tokens in (reply.input_tokens, reply.output_tokens)]
            known = self._prices.get(key) or Price(*rates)
            self._prices[key] = Price(min(known.input, rates[0]) or rates[0], min(known.output, rates[1]) or rates[1])

    def price(self, model: Model) -> Price | None:
        """Give the model's price, or else the highest that its replies allow."""
        return model.price or self._prices.get(_key(model))

    def has_answered(self, model: Model) -> bool:
        """Say whether the model has ever replied in this tree."""
        return _key(model) in self._longest

    def longest_reply(self, model: Model) -> int:
        """Give the tokens to reserve for a reply that its client cannot bound."""
        return self._longest.get(_key(model), _ASSUMED_REPLY_TOKENS)


@dataclass(frozen=True)
class ModelCaller:
    """The sender of a tree's model calls. It keeps them within the budget, and within the bound on calls in flight.

    A subclass may wrap `call`, `leaves_room` and `report_start`.
    """

    ledger: Ledger
    in_flight: Limiter
    timeout_s: float
    emit: EventSink
    estimates: Estimates = field(default_factory=Estimates)
    thinking: dict[tuple[int, str], ThinkingReader] = field(default_factory=lambda: defaultdict(ThinkingReader))
    cache: ReplyCache | None = None

    async def call(self, call: ModelCall) -> Reply:
        """Get the model's reply, without its thinking."""
        return await (self._pay(call) if self.cache is None else self._find_or_pay(self.cache, call))

    async def _find_or_pay(self, cache: ReplyCache, call: ModelCall) -> Reply:
        await cache.prepare()
        is_plain = call.purpose is Purpose.SUBCALL
        if (sample := cache.open.get(without_attempt(call.id) if is_plain else call.parent)) is None:
            return await self._pay(call)  # The root's turns belong to no sub-call.
        # A plain call's attempts share one key, so that the reply of the right type replaces those before it.
        key = cache.key(sample, call.model.name, () if is_plain else call.messages, call.stop)
        is_retry = is_plain and len(call.messages) > 1
        if is_retry or (reply := await cache.get(sample, key)) is None:
            reply = sample.fresh[key] = await self._pay(call)
            return reply
        self.report_free(call, reply.text, cached=True)
        return reply

    async def _pay(self, call: ModelCall) -> Reply:
        if call.images and not (isinstance(client := call.model.client, HostedClient) and client.takes_images):
            raise cannot_see(f"The model {call.model.label!r}")
        if call.spare_calls:
            self.ledger.require_calls(1 + call.spare_calls)
        await call.model.client.prepare()
        _require_fit(call)
        self.require_price(call.model)
        if self._lacks_price(call.model):
            async with self.estimates.first_call:  # Until a reply has shown the price, no call can be reserved.
                if self._lacks_price(call.model):
                    self.require_price(call.model)
                    reply = await self._reserve_and_send(call)
                    self.require_price(call.model)
                    return reply
        return await self._reserve_and_send(call)

    def reader_of(self, model: Model) -> ThinkingReader:
        """Give the reader that takes the thinking out of this model's replies."""
        return self.thinking[_key(model)]

    def leaves_room(self, turn: ModelCall) -> bool:
        """Say whether a turn's prompt leaves its window enough room for a reply and for more history."""
        if (window := turn.model.window) is None:
            return True
        reply_room = min(turn.model.client.max_tokens or window, window // 4)
        return turn.count_tokens() <= min(_FULL_AT * window, window - reply_room)

    def keep_for_root(self, turn: ModelCall) -> None:
        """Keep back enough of the budget for this turn, so that sub-calls cannot leave the root unable to answer."""
        self.ledger.keep_for_root(self._claim(turn))

    def require_price(self, model: Model) -> None:
        """Under a cost cap, raise unless `model` has a price or its first reply may yet bring one."""
        may_learn = model.client.may_report_cost and not (model.named_in_run or self.estimates.has_answered(model))
        if self._lacks_price(model) and not may_learn:
            raise ConfigError(
                f"max_cost_usd needs a price for the model {model.label!r}, and none is known. State dollars "
                "per million input and output tokens: price=(IN, OUT) or --price IN,OUT (sub_price, --sub-price)."
            )

    def may_be_unusable(self, model: Model) -> bool:
        """Say whether a failure may come of a cell's choice of `model`: a made-up name, or one with no price."""
        is_unproven = model.is_guess and not self.estimates.has_answered(model)
        return is_unproven or (model.named_in_run and self._lacks_price(model))

    def _lacks_price(self, model: Model) -> bool:
        return self.ledger.budget.max_cost_usd is not None and self.estimates.price(model) is None

    def _claim(self, call: ModelCall) -> Claim:
        """The most that `call` can use."""
        client = call.model.client
        input_tokens = call.kept_tokens + client.token_ceiling(call.messages[call.kept_messages :])
        input_tokens += image_token_ceiling(call.images, call.model.label)
        longest = client.max_tokens or self.estimates.longest_reply(call.model)
        least = min(longest, _LEAST_REPLY_TOKENS) if client.max_tokens else longest
        price = self.estimates.price(call.model) if self.ledger.budget.max_cost_usd is not None else None
        return Claim(input_tokens, longest, least, price.at_most(input_tokens) if price else _FREE)

    async def _reserve_and_send(self, call: ModelCall) -> Reply:
        async with self.in_flight:
            reservation = await self.ledger.reserve(self._claim(call), for_root=call.for_root)
            started = time.monotonic()
            used, reply, problem, failure = Usage(calls=1), Reply("", 0, 0), None, None
            try:
                self.report_start(call)
                reply = await self._send(call, reservation.output_tokens)
                self.estimates.learn(call.model, reply)
                used = self._usage(call.model, reply)
                return reply
            except (Exception, asyncio.CancelledError) as error:
                failure = kind_of(error)
                problem = "The call was cancelled." if failure is FailureKind.CANCELLED else describe(error)
                if (billed := billed_for(error)) is not None:
                    used = self._usage(call.model, billed)
                # The model may have read the prompt, if we stopped waiting or if it withheld its reply.
                elif failure in _MAY_BE_BILLED or isinstance(error, ModelTimeoutError):
                    used = self._usage(call.model, Reply("", call.estimate_tokens(), 0))
                raise
            finally:
                duration_s = time.monotonic() - started
                self.estimates.slowest_s = max(self.estimates.slowest_s, duration_s)
                self.ledger.charge(used, lineage(call.id))
                self.ledger.release(reservation)
                said = {"text": reply.text, "reasoning": reply.reasoning, "truncated": reply.truncated}
                self._report_end(call, used, duration_s, **said, error=problem, failure=failure)

    def report_free(self, call: ModelCall, text: str, *, cached: bool = False) -> None:
        """Emit both events for a call that was answered with `text` and never sent."""
        self.report_start(call)
        self._report_end(call, Usage(), 0.0, text=text, cached=cached)

    def _report_end(self, call: ModelCall, used: Usage, duration_s: float, **outcome: Any) -> None:
        self.emit(
            CallFinished(
                id=call.id, parent=call.parent, purpose=call.purpose, usage=used, duration_s=duration_s, **outcome
            )
        )

    def report_start(self, call: ModelCall) -> None:
        """Emit the event for a call that is about to be sent, with the part of its prompt that is new."""
        self.emit(
            CallStarted(
                id=call.id,
                parent=call.parent,
                purpose=call.purpose,
                model=call.model.label,
                kept_messages=call.kept_messages,
                new_messages=list(call.messages[call.kept_messages :]),
                images=tuple(image.info for image in call.images),
            )
        )

    async def _send(self, call: ModelCall, max_tokens: int) -> Reply:
        client, limit = call.model.client, self.timeout_s
        if isinstance(client, HostedClient) and call.model.window:  # The client may not know this window.
            max_tokens = min(max_tokens, room_for_reply(call.model.window, call.estimate_tokens()))
        bound = max_tokens if client.max_tokens and max_tokens < client.max_tokens else None
        prompts = [message["content"] for message in call.messages if message["content"]] or [""]
        images = {"images": call.images} if call.images else {}  # Only a hosted client has this keyword.
        sending = SENDING.set(call)
        try:
            async with asyncio.timeout(limit) as deadline, diagnosing(prompts, call.model.name):
                reply = await client.chat(
                    call.messages, model=call.model.name, max_tokens=bound, stop=call.stop, **images
                )
        except Exception as error:
            if isinstance(error, TimeoutError) and deadline.expired():
                raise ModelTimeoutError(f"{call.model.label} did not reply in {limit:g} s (call_timeout_s).") from None
            is_too_long = kind_of(error) is FailureKind.CONTEXT_WINDOW and not isinstance(error, ContextWindowError)
            if is_too_long and call.purpose is not Purpose.SUBCALL:  # The loop shortens its history on this type.
                raise ContextWindowError(describe(error)) from error
            raise
        finally:
            SENDING.reset(sending)
        _require_text(call, reply)
        # The code in a turn is run, so there a thought must never pass for a reply.
        is_risky = call.purpose is Purpose.TURN and (not isinstance(client, HostedClient) or client.may_open_thought)
        return self.reader_of(call.model).read(reply, if_in_doubt=is_risky)

    def _usage(self, model: Model, reply: Reply) -> Usage:
        return Usage(1, reply.input_tokens, reply.output_tokens, reply.cost_at(self.estimates.price(model)))


def _require_fit(call: ModelCall) -> None:
    if (window := call.model.window) is not None and (size := call.estimate_tokens()) >= window:
        raise ContextWindowError(
            f"The prompt has about {size:,} tokens, and the window of {call.model.label} holds {window:,}. "
            f"It was not sent. {'Send fewer images at once' if call.images else 'Split the text into smaller pieces'}."
        )


def _require_text(call: ModelCall, reply: object) -> None:
    """A reply with no text at all is an outage. An empty one is not, since a prompt can ask for that."""
    if not (isinstance(reply, Reply) and isinstance(reply.text, str)):
        found = type(reply.text if isinstance(reply, Reply) else reply).__name__
        raise NoReplyError(f"{call.model.label} must give a Reply that holds text, not a {found}.")
    # The root is the policy, so its silence is its own. Thinking or the token limit explains any model's.
    if reply.text is NO_TEXT and not (call.for_root or reply.reasoning or reply.truncated):
        raise NoReplyError(f"{call.model.label} returned no text at all. An empty reply must be an empty string.")


def _key(model: Model) -> tuple[int, str]:
    return id(model.client), model.label
