"""This module holds what all hosted clients share: sending a request, retrying it, and rewording it when refused."""

import asyncio
import contextlib
import datetime
import json
import logging
import random
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.errors import ConfigError, ModelError
from rlmenv.llm import catalog
from rlmenv.llm.apis.base import Api, ChatRequest, as_count, as_object, merged
from rlmenv.llm.base import LLMClient, Reply, byte_ceiling, estimate_tokens
from rlmenv.llm.connections import LARGEST_BODY_BYTES, Pool, import_sdk
from rlmenv.llm.endpoints import Address, Provider, choose_key
from rlmenv.llm.error_bodies import ServerText
from rlmenv.llm.http_errors import LONGEST_WAIT_S, AttemptError, Cause, RequestRules
from rlmenv.llm.images import Image, count_image_tokens
from rlmenv.llm.listings import ModelFacts
from rlmenv.llm.messages import alternate, fold_system
from rlmenv.llm.rate_limits import MOST_REFUSALS, Throttle
from rlmenv.llm.reasoning import ThinkingReader
from rlmenv.llm.request_options import RequestOptions
from rlmenv.options import Amount, AmountOrZero, Count, CountOrZero, check
from rlmenv.types import Message, Price

FIRST_BACKOFF_S = 0.5
_LONGEST_BACKOFF = 60  # As a multiple of the first.
_RETRIES = 4
_RETRIES_BEFORE_FIRST_CONTACT = 1
_RETRIES_OF_BAD_OUTPUT = 2  # Each one is a whole generation.
_LISTING_TIMEOUT_S = 3.0
_SHORTEST_USEFUL_REPLY = 64
_TEMPLATE_TOKENS = 64
_SHUTDOWN_NOTICE = datetime.timedelta(days=90)
_PLAIN_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version")
_SCHEMA_OPTION = re.compile(r"response_format|json_schema|output_config")
_NO_KEY = "none"  # The SDKs insist on a key, and would otherwise look for one in the environment.

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # Leaves a seeded `random` as it is.


@dataclass
class _ModelState:
    """What a client has learned of one model at its endpoint."""

    rules: RequestRules = field(default_factory=RequestRules)
    throttle: Throttle = field(default_factory=Throttle)
    thinking: ThinkingReader = field(default_factory=ThinkingReader)
    has_answered: bool = False
    can_see: bool = False


class HostedClient(LLMClient):
    """A hosted client calls a model through its provider's official SDK. A subclass gives the API's format."""

    _provider: ClassVar[Provider]
    _sdk_name: ClassVar[str]
    _sdk_class: ClassVar[str]

    def __init__(
        self,
        endpoint: str,
        port: int | None,
        model: str,
        api_key: str | None = None,
        system_prompt: str | None = None,
        temperature: float | None = 0.0,
        max_tokens: int = 256,
        *,
        context_window: int | None = None,
        price: Price | tuple[float, float] | None = None,
        timeout_s: float = 600.0,
        max_retries: int | None = None,
        reasoning_effort: str | None = None,
        thinking: bool | None = None,
        top_p: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Check the options. Nothing is sent until the first call.

        Args:
            endpoint: A scheme and host or, with `port=None`, a whole base URL.
            port: The server's port, unless `endpoint` has it.
            model: The model's name at that endpoint.
            api_key: By default the provider's variable, but only at the provider's own or configured address.
            system_prompt: For conversations that bring none.
            temperature: `None` leaves the choice to the server.
            max_tokens: The longest reply.
            context_window: Overrides what the endpoint or the catalog gives.
            price: Overrides what the endpoint or the catalog gives.
            timeout_s: The bound on each attempt.
            max_retries: Further attempts after a passing failure. By default there are 4, and a rate limit is waited
                out instead.
            reasoning_effort: How long the model thinks, in its provider's own levels, such as "low".
            thinking: Whether the model thinks before it replies.
            top_p: The share of the probability from which tokens are sampled.
            extra_body: Further fields for each request's body.
            headers: Further HTTP headers. Their values are treated as secrets.
        """
        super().__init__(endpoint or self._default_endpoint(), port)
        if not isinstance(model, str) or not model.strip():
            raise ConfigError(f"model must be a model's name, not {model!r}.")
        check("temperature", temperature, AmountOrZero | None)
        check("max_tokens", max_tokens, Count)
        check("context_window", context_window, Count | None)
        check("timeout_s", timeout_s, Amount)
        check("max_retries", max_retries, CountOrZero | None)
        self._address = address = self._base_address(Address.parse(self.endpoint, port))
        self._api_key = choose_key(api_key, address, self._provider)
        self.model = model
        self.system_prompt = system_prompt
        self.temperature = temperature
        self.max_tokens: int = max_tokens
        self.context_window = context_window
        self.price = Price.of(price)
        self.may_report_cost = not self._provider.owns(address)
        self.timeout_s = timeout_s
        self.max_retries = max_retries
        self.request_options = RequestOptions(reasoning_effort, thinking, top_p, extra_body, headers)
        self.catalog_id = self._provider.catalog_id
        self._states: dict[str, _ModelState] = defaultdict(_ModelState)
        self._warned: set[str] = set()
        self._takes_schema = True
        self._reached = False
        self._prepared = False
        self._preparing = Limiter(1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r} at {self._address})"

    def _default_endpoint(self) -> str:
        """The address to use if none is given or configured."""
        return ""

    def _base_address(self, address: Address) -> Address:
        """The address that the SDK wants, from any way that people write it."""
        raise NotImplementedError

    def _api(self, request: ChatRequest, rules: RequestRules) -> Api:
        raise NotImplementedError

    def _has_chat_template(self) -> bool:
        raise NotImplementedError

    async def _fetch_facts(self) -> ModelFacts:
        raise NotImplementedError

    @property
    def may_open_thought(self) -> bool:
        """This is true if a chat template may open a thought in the prompt, so that a reply begins inside it."""
        return self.request_options.thinking is not False and self._has_chat_template()

    @property
    def takes_images(self) -> bool:
        """This is true unless a subclass has a `chat` of its own, which could lose them."""
        return type(self).chat is HostedClient.chat

    async def prepare(self) -> None:
        """Import the SDK, and learn the window and the price from the endpoint's listing or from the catalog."""
        if self._prepared:
            return
        async with self._preparing:
            if self._prepared:
                return
            await self._sdk_client()
            listed = ModelFacts()
            with contextlib.suppress(AttemptError):  # If something is really wrong, the first call will say so.
                listed = await self._fetch_facts()
            if listed.self_hosted:
                self.may_report_cost, self.catalog_id = False, None
            known = await in_thread(self.catalog_facts, self.model)
            self.context_window = self.context_window or listed.context_window or known.context_window
            self.price = self.price or listed.price or known.price
            self.small = self.small or listed.small
            if listed.shutdown and listed.shutdown <= datetime.date.today() + _SHUTDOWN_NOTICE:
                self._warn_once(f"{self.model} has a shutdown date of {listed.shutdown}. Choose a newer model.")
            self._prepared = True

    def catalog_facts(self, model: str) -> ModelFacts:
        """Give what genai-prices knows of a model at this endpoint. It is quick once the client is prepared."""
        return catalog.look_up(model, str(self._address), self.catalog_id, self.request_options.extra_body or {})

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        """Answer one prompt. `model`, `max_tokens` and `temperature` override ours; other options are passed on."""
        model, max_tokens = kwargs.pop("model", None), kwargs.pop("max_tokens", None) or self.max_tokens
        request = self._request([{"role": "user", "content": prompt}], model, max_tokens)
        temperature = kwargs.pop("temperature", self.temperature)
        return (await self._send(replace(request, temperature=temperature, extra=merged(request.extra, kwargs)))).text

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        images: Sequence[Image] = (),
    ) -> Reply:
        request = self._request(messages, model, min(max_tokens or self.max_tokens, self.max_tokens))
        return await self._send(replace(request, images=images))

    async def chat_as_json(self, messages: Sequence[Message], schema: dict[str, Any]) -> Reply:
        """Do as `chat` does, and ask the server to hold the reply to a JSON Schema.

        A server that rejects the schema is asked without it, now and from then on. Another may ignore it. So the reply
        can still be any text.
        """
        request = self._request(messages, None, self.max_tokens)
        return await self._send(replace(request, schema=schema if self._takes_schema else None))

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        return byte_ceiling(alternate(messages, self.system_prompt))

    def _request(self, messages: Sequence[Message], model: str | None, max_tokens: int) -> ChatRequest:
        turns, model, options = alternate(messages, self.system_prompt), model or self.model, self.request_options
        if self.context_window and model == self.model:
            max_tokens = min(max_tokens, room_for_reply(self.context_window, self.count_tokens(turns)))
        return ChatRequest(turns, model, max_tokens, self.temperature, options, options.extra_body or {})

    async def _send(self, request: ChatRequest) -> Reply:
        """Try the call until it succeeds. Rewording a refused request does not count as a retry."""
        state, retries, refusals, dropped_schema = self._states[request.model], 0, 0, False
        while True:
            async with state.throttle:
                rules, sent_at = state.rules, time.monotonic()
                request = _within(rules, request)
                try:
                    reply = await self._attempt(request, rules)
                except AttemptError as error:
                    failure = error.with_images() if request.images else error
                    if self._learn_rules(failure, request, rules):
                        continue
                    if (shorter := failure.shorter_limit(request.max_tokens)) >= _SHORTEST_USEFUL_REPLY:
                        if failure.cause is Cause.ACCOUNT_LIMIT:
                            self._warn_once(f"Replies of {self.model} are shortened to fit the account's rate limit.")
                        request = replace(request, max_tokens=shorter)
                        continue
                    if request.schema is not None and _may_reject_schema(failure, request):
                        request, dropped_schema = replace(request, schema=None), True
                        continue
                    refusals += failure.cause is Cause.RATE_LIMIT
                    wait_s = self._wait_before_retry(failure, request, retries, sent_at)
                    if wait_s is None or refusals >= MOST_REFUSALS:
                        raise self._error(failure, request) from None  # The cause holds the request, key and all.
                    _log.info("Retrying: %s", self._error(failure, request))
                    # Waiting out a rate limit leaves the default retries whole.
                    retries += failure.cause is not Cause.RATE_LIMIT or self.max_retries is not None
                else:
                    state.throttle.note_success()
                    state.has_answered = self._reached = True
                    if dropped_schema:  # Only now is it clear that the schema was refused, and not the prompt.
                        self._takes_schema = False
                    return reply
            await asyncio.sleep(wait_s)

    async def _attempt(self, request: ChatRequest, rules: RequestRules) -> Reply:
        api = self._api(request, rules)
        body = as_object(await self._fetch(api.url(self._base_url), api.write(request), request.texts))
        if error := body.get("error"):  # Routers, and the Responses API, report a failure under status 200.
            code = as_object(error).get("code")
            status = 429 if code == "rate_limit_exceeded" else as_count(code)
            text = json.dumps({"error": error})
            raise AttemptError.from_response(status if 400 <= status < 600 else 502, text, {}, request.texts)
        reply = api.read(body, request)
        written = reply.output_tokens or min(estimate_tokens(reply.reasoning + reply.text), request.max_tokens)
        if not reply.reasoning:
            reply = self._states[request.model].thinking.read(reply)
        if reply.reasoning and request.options.thinking is False:
            self._warn_once(f"{self.model} thinks although thinking is off. Try a low reasoning_effort instead.")
        sent = reply.input_tokens or self._count(request)
        return replace(reply, input_tokens=sent, output_tokens=written)

    def _count(self, request: ChatRequest) -> int:
        return self.count_tokens(request.messages) + count_image_tokens(request.images)

    @property
    def _base_url(self) -> str:
        return str(self._address)  # A whole URL spares the SDK joining and parsing it twice more.

    async def _fetch(self, url: str, payload: dict[str, Any] | None = None, sent: Sequence[str] = ()) -> object:
        """POST `payload`, or GET without one. The SDKs' untyped methods cost far less CPU than their typed ones."""
        client = await self._sdk_client()
        sdk, how = import_sdk(self._sdk_name), {"cast_to": import_sdk("httpx2").Response}
        if headers := self.request_options.headers:
            how["options"] = {"headers": headers}
        timeout_s = self.timeout_s if payload else min(self.timeout_s, _LISTING_TIMEOUT_S)
        await (await Pool.current()).pace()
        try:
            async with asyncio.timeout(timeout_s):
                response = await (client.post(url, body=payload, **how) if payload else client.get(url, **how))
        except TimeoutError:
            raise AttemptError(Cause.TIMEOUT, f"nothing after {timeout_s:g} s") from None
        except sdk.APIStatusError as error:
            refusal = error.response
            raise AttemptError.from_response(error.status_code, refusal.text, refusal.headers, sent) from None
        except sdk.APIConnectionError as error:
            raise AttemptError(Cause.UNREACHABLE, str(error.__cause__ or error)) from None
        if len(response.content) > LARGEST_BODY_BYTES:
            raise AttemptError(Cause.OVERSIZED, f"over {LARGEST_BODY_BYTES // 2**20} MB", response.status_code)
        try:
            return json.loads(response.content)
        except (ValueError, RecursionError):
            raise AttemptError(Cause.GARBLED, "the body is not JSON", response.status_code) from None

    async def _sdk_client(self) -> Any:
        return await (await Pool.current()).sdk_client(self, self._sdk_name, self._build_sdk_client)

    def _build_sdk_client(self, sdk: Any, http_client: Any) -> Any:
        client = getattr(sdk, self._sdk_class)(
            api_key=self._api_key or _NO_KEY,
            base_url=str(self._address),
            default_query=self._address.query,
            http_client=http_client,
            max_retries=0,  # We retry ourselves: the SDKs cannot tell a spent quota from a rate limit.
        )
        if self._provider.name == self._sdk_name and self._provider.is_home(self._address):
            return client
        return self._without_environment_headers(sdk, client)

    def _without_environment_headers(self, sdk: Any, client: Any) -> Any:
        """The SDKs take an organisation, a project and custom headers from the environment, whatever the base URL."""
        own = {name.lower(): value for name, value in client.auth_headers.items()}
        others = (name for name in client.default_headers if name.lower() not in _PLAIN_HEADERS)
        return client.with_options(default_headers={name: own.get(name.lower(), sdk.Omit()) for name in others})

    def _learn_rules(self, failure: AttemptError, request: ChatRequest, sent_with: RequestRules) -> bool:
        """Remember what a refusal teaches, and say whether the call is worth sending again."""
        if failure.cause not in (Cause.REFUSED, Cause.WINDOW, Cause.NOT_FOUND):
            return False
        state = self._states[request.model]
        if state.rules == sent_with:  # Calls in flight share one record: if another has changed it, just try that.
            state.rules = sent_with.after(failure.detail, request.max_tokens, request.texts)
            if request.temperature is not None and not state.rules.takes_temperature:
                self._warn_once(f"{request.model!r:.100} refuses a temperature, so it samples at its own.")
            if state.rules.longest_reply != sent_with.longest_reply:
                self._warn_once(f"{request.model!r:.100} allows replies of only {state.rules.longest_reply:,} tokens.")
        return state.rules != sent_with

    def _wait_before_retry(
        self, failure: AttemptError, request: ChatRequest, retries: int, sent_at: float
    ) -> float | None:
        """Seconds to wait, or `None` to give up. A time-out is not retried: the server may still bill for it."""
        asked_s, most = failure.retry_after_s, _RETRIES if self.max_retries is None else self.max_retries
        if not failure.is_transient or (asked_s or 0) > LONGEST_WAIT_S:
            return None
        if failure.cause is Cause.RATE_LIMIT and (self.max_retries is None or retries < most):
            throttle = self._states[request.model].throttle
            pause_s = max(asked_s or 0, _backoff_s(throttle.pauses)) * _jitter.uniform(1, 1.1)
            return 0.0 if throttle.note_refusal(f"{request.model!r:.100}", sent_at, pause_s) else None
        if failure.cause is Cause.BAD_OUTPUT:
            most = min(most, _RETRIES_OF_BAD_OUTPUT)
        elif failure.cause is not Cause.BUSY and not self._reached:
            most = min(most, _RETRIES_BEFORE_FIRST_CONTACT)  # Such an address is more likely wrong than busy.
        if retries >= most:
            return None
        return (
            _backoff_s(retries) * _jitter.uniform(0.75, 1.25) if asked_s is None else asked_s * _jitter.uniform(1, 1.1)
        )

    def _error(self, failure: AttemptError, request: ChatRequest) -> ModelError:
        # Every call has the same options, so they are not at fault once the model has answered one.
        fields = {} if self._states[request.model].has_answered else self.request_options.by_field()
        if rejected := failure.rejected_field(fields, request.texts):
            failure = replace(failure, cause=Cause.SETUP, advice=f"Change {fields[rejected]}, or leave it out.")
        elif failure.has_limit_below(self._count(request)):
            failure = replace(failure, cause=Cause.ACCOUNT_LIMIT)
        elif request.images and failure.status == 500 and failure.cause is Cause.BUSY:
            failure = replace(failure, cause=Cause.IMAGE)  # A damaged image, which a policy can send, crashes decoders.
        secrets = [self._api_key or "", *self._address.query.values(), *self.request_options.secrets()]
        return failure.to_error(
            endpoint=str(self._address),
            model=request.model,
            key_advice=self._key_advice(request.model),
            secrets=secrets,
        )

    def _key_advice(self, model: str) -> str:
        variable = self._provider.key_variable
        if self._api_key:
            return f"Set {variable} to a key that may use {model!r}."
        spec = f"{self._provider.name}:{model}"
        return f"No key was sent. Pass `api_key`, or name the model {spec!r} to send {variable} to this address."

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def room_for_reply(window: int, prompt_tokens: int) -> int:
    """Give the reply what the prompt leaves of the window. Our count is an estimate, so up to half stays spare."""
    room = window - prompt_tokens
    return max(room - _TEMPLATE_TOKENS - prompt_tokens // 8, room // 2, _SHORTEST_USEFUL_REPLY)


def _within(rules: RequestRules, request: ChatRequest) -> ChatRequest:
    return replace(
        request,
        messages=request.messages if rules.takes_system else fold_system(request.messages),
        max_tokens=min(request.max_tokens, rules.longest_reply or request.max_tokens),
        temperature=request.temperature if rules.takes_temperature else None,
    )


def _backoff_s(earlier_waits: int) -> float:
    return FIRST_BACKOFF_S * min(1 << earlier_waits, _LONGEST_BACKOFF)


def _may_reject_schema(failure: AttemptError, request: ChatRequest) -> bool:
    """Servers word this in many ways, and a few report it as a fault of their own."""
    if failure.cause is Cause.BUSY:
        return ServerText(failure.detail, request.texts).says(_SCHEMA_OPTION) is not None
    return failure.cause in (Cause.REFUSED, Cause.NOT_FOUND)
