"""This module holds what all hosted clients share: sending a request, retrying it, and rewording it when refused."""

import asyncio
import contextlib
import json
import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rlmenv.concurrency import Limiter
from rlmenv.errors import ConfigError, ModelError
from rlmenv.llm.base import LLMClient, Reply, byte_ceiling, estimate_tokens
from rlmenv.llm.connections import Pool, import_sdk
from rlmenv.llm.endpoints import Address, Provider, choose_key
from rlmenv.llm.error_bodies import ServerText
from rlmenv.llm.http_errors import AttemptError, Cause, RequestRules
from rlmenv.llm.messages import alternate, fold_system
from rlmenv.llm.reasoning import ThinkingReader
from rlmenv.llm.request_options import RequestOptions
from rlmenv.options import Amount, AmountOrZero, Count, CountOrZero, check
from rlmenv.types import Message, Price

FIRST_BACKOFF_S = 0.5
_LONGEST_WAIT_S = 60.0
_RETRIES_BEFORE_FIRST_CONTACT = 1
_LISTING_TIMEOUT_S = 3.0
_SHORTEST_USEFUL_REPLY = 64
_SHORTEST_SECRET = 6
_PLAIN_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version")
_DEFAULT_RULES = RequestRules()
_SCHEMA_OPTION = re.compile(r"response_format|json_schema|output_config")
_NO_KEY = "none"  # The SDKs insist on a key, and would otherwise look for one in the environment.

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # Leaves a seeded `random` as it is.


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A request holds one call before it is put into an API's format. `extra` goes into the body as it is."""

    messages: list[Message]
    model: str
    max_tokens: int
    temperature: float | None
    extra: dict[str, Any]
    schema: dict[str, Any] | None = None  # The JSON Schema that the reply should follow.

    @property
    def texts(self) -> list[str]:
        """These are the texts that a policy may have written, and that a server may echo in an error."""
        return [*(message["content"] for message in self.messages), self.model]


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """These are the facts that an endpoint's model listing gives about one model."""

    context_window: int | None = None
    price: Price | None = None
    small: bool = False
    self_hosted: bool = False


class HostedClient(LLMClient):
    """A hosted client calls a model through its provider's official SDK. A subclass gives the API's format."""

    _provider: ClassVar[Provider]
    _sdk_name: ClassVar[str]
    _sdk_class: ClassVar[str]
    _chat_path: ClassVar[str]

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
        price: Price | None = None,
        timeout_s: float = 600.0,
        max_retries: int = 4,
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
            context_window: Overrides what the endpoint lists.
            price: Overrides what the endpoint lists.
            timeout_s: The bound on each attempt.
            max_retries: Further attempts after a rate limit, a server error or a lost connection.
        """
        super().__init__(endpoint, port)
        if not isinstance(model, str) or not model.strip():
            raise ConfigError(f"model must be a model's name, not {model!r}.")
        check("temperature", temperature, AmountOrZero | None)
        check("max_tokens", max_tokens, Count)
        check("context_window", context_window, Count | None)
        check("timeout_s", timeout_s, Amount)
        check("max_retries", max_retries, CountOrZero)
        address = Address.parse(endpoint, port)
        self._address = replace(address, path=self._base_path(address.path))
        self._api_key = choose_key(api_key, address, self._provider)
        self.model = model
        self.system_prompt = system_prompt
        self.temperature = temperature
        self.max_tokens: int = max_tokens
        self.context_window = context_window
        self.price = price
        self.may_report_cost = not self._provider.owns(address)
        self.timeout_s = timeout_s
        self.max_retries = max_retries
        self.request_options = RequestOptions(reasoning_effort, thinking, top_p, extra_body, headers)
        self._rules: dict[str, RequestRules] = {}
        self._thinking: dict[str, ThinkingReader] = defaultdict(ThinkingReader)
        self._takes_schema = True
        self._reached = False
        self._prepared = False
        self._preparing = Limiter(1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r} at {self._address})"

    def _base_path(self, path: str) -> str:
        """The path that the SDK wants, from any way that people write it."""
        raise NotImplementedError

    def _request_body(self, request: ChatRequest, rules: RequestRules) -> dict[str, Any]:
        raise NotImplementedError

    def _read_reply(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        """The reply as sent, with 0 for a missing count. Raises `AttemptError` if there is none."""
        raise NotImplementedError

    async def _fetch_facts(self) -> ModelFacts:
        raise NotImplementedError

    async def prepare(self) -> None:
        """Import the SDK, and learn the window and the price if the endpoint lists them."""
        if self._prepared:
            return
        async with self._preparing:
            if self._prepared:
                return
            await self._sdk_client()
            with contextlib.suppress(AttemptError):  # If something is really wrong, the first call will say so.
                facts = await self._fetch_facts()
                self.context_window = self.context_window or facts.context_window
                self.price = self.price or facts.price
                self.small = self.small or facts.small
                self.may_report_cost = self.may_report_cost and not facts.self_hosted
            self._prepared = True

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        """Answer one prompt. `model`, `max_tokens` and `temperature` override ours; other options are passed on."""
        messages = alternate([{"role": "user", "content": prompt}], self.system_prompt)
        model, max_tokens = kwargs.pop("model", None) or self.model, kwargs.pop("max_tokens", None) or self.max_tokens
        temperature = kwargs.pop("temperature", self.temperature)
        return (await self._send(ChatRequest(messages, model, max_tokens, temperature, kwargs))).text

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        limit = min(max_tokens or self.max_tokens, self.max_tokens)
        turns = alternate(messages, self.system_prompt)
        return await self._send(ChatRequest(turns, model or self.model, limit, self.temperature, {}))

    async def chat_as_json(self, messages: Sequence[Message], schema: dict[str, Any]) -> Reply:
        """Do as `chat` does, and ask the server to hold the reply to a JSON Schema.

        A server that rejects the schema is asked without it, now and from then on. Another may ignore it. So the reply
        can still be any text.
        """
        turns, wanted = alternate(messages, self.system_prompt), schema if self._takes_schema else None
        return await self._send(ChatRequest(turns, self.model, self.max_tokens, self.temperature, {}, wanted))

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        return byte_ceiling(alternate(messages, self.system_prompt))

    async def _send(self, request: ChatRequest) -> Reply:
        """Try the call until it succeeds. Rewording a refused request does not count as a retry."""
        retries, dropped_schema = 0, False
        while True:
            rules = self._rules.get(request.model, _DEFAULT_RULES)
            try:
                reply = await self._attempt(request, rules)
                if dropped_schema:  # Only now is it clear that the schema was refused, and not the prompt.
                    self._takes_schema = False
                return reply
            except AttemptError as failure:
                if self._learn_rules(failure, request, rules):
                    continue
                if shorter := self._with_room_for_prompt(failure, request):
                    request = shorter
                    continue
                if request.schema is not None and _may_reject_schema(failure, request):
                    request, dropped_schema = replace(request, schema=None), True
                    continue
                wait_s = self._wait_before_retry(failure, retries)
                if wait_s is None:
                    raise self._error(failure, request) from None  # The cause holds the request, key and all.
                _log.info("Retrying in %.1f s: %s", wait_s, self._error(failure, request))
            retries += 1
            await asyncio.sleep(wait_s)

    async def _attempt(self, request: ChatRequest, rules: RequestRules) -> Reply:
        if rules != _DEFAULT_RULES:
            request = replace(
                request,
                messages=request.messages if rules.takes_system else fold_system(request.messages),
                max_tokens=min(request.max_tokens, rules.longest_reply or request.max_tokens),
                temperature=request.temperature if rules.takes_temperature else None,
            )
        payload = self._request_body(request, rules) | request.extra
        if request.temperature is not None:
            payload["temperature"] = request.temperature
        body = as_object(await self._fetch(self._chat_path, payload, request.texts))
        if error := body.get("error"):  # Routers report an upstream failure under status 200.
            status = as_count(as_object(error).get("code")) or 502
            raise AttemptError.from_response(
                status if 400 <= status < 600 else 502, json.dumps(body), {}, request.texts
            )
        reply = self._read_reply(body, request)
        self._reached = True
        return replace(
            reply if reply.reasoning else self._thinking[request.model].read(reply),
            input_tokens=reply.input_tokens or self.count_tokens(request.messages),
            output_tokens=reply.output_tokens or min(estimate_tokens(reply.reasoning + reply.text), request.max_tokens),
        )

    async def _fetch(self, path: str, payload: dict[str, Any] | None = None, sent: Sequence[str] = ()) -> object:
        """POST `payload`, or GET without one. The SDKs' untyped methods cost far less CPU than their typed ones."""
        client = await self._sdk_client()
        sdk, raw = import_sdk(self._sdk_name), import_sdk("httpx2").Response
        url = f"{self._address}{path}"  # A whole URL spares the SDK joining and parsing it twice more.
        timeout_s = self.timeout_s if payload else min(self.timeout_s, _LISTING_TIMEOUT_S)
        await (await Pool.current()).pace()
        try:
            async with asyncio.timeout(timeout_s):
                sending = client.post(url, body=payload, cast_to=raw) if payload else client.get(url, cast_to=raw)
                response = await sending
        except TimeoutError:
            raise AttemptError(Cause.TIMEOUT, f"nothing after {timeout_s:g} s") from None
        except sdk.APIStatusError as error:
            refusal = error.response
            raise AttemptError.from_response(error.status_code, refusal.text, refusal.headers, sent) from None
        except sdk.APIConnectionError as error:
            raise AttemptError(Cause.UNREACHABLE, str(error.__cause__ or error)) from None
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
        # The SDKs take an organisation, a project and custom headers from the environment, whatever the base URL.
        own = {name.lower(): value for name, value in client.auth_headers.items()}
        others = (name for name in client.default_headers if name.lower() not in _PLAIN_HEADERS)
        return client.with_options(default_headers={name: own.get(name.lower(), sdk.Omit()) for name in others})

    def _learn_rules(self, failure: AttemptError, request: ChatRequest, sent_with: RequestRules) -> bool:
        """Remember what a refusal teaches, and say whether the call is worth sending again."""
        if failure.cause not in (Cause.REFUSED, Cause.WINDOW):
            return False
        # Calls in flight share one record: if another has changed it since, just try that.
        if self._rules.get(request.model, sent_with) == sent_with:
            limit = min(request.max_tokens, sent_with.longest_reply or request.max_tokens)
            self._rules[request.model] = sent_with.after(failure.detail, limit, request.texts)
        return self._rules[request.model] != sent_with

    def _with_room_for_prompt(self, failure: AttemptError, request: ChatRequest) -> ChatRequest | None:
        """Some servers refuse a prompt that fits, unless the longest reply fits too. They quote the reply's limit."""
        if failure.cause is not Cause.WINDOW or request.max_tokens // 2 < _SHORTEST_USEFUL_REPLY:
            return None
        quotes_limit = re.search(rf"\b{request.max_tokens}\b", failure.detail)
        return replace(request, max_tokens=request.max_tokens // 2) if quotes_limit else None

    def _wait_before_retry(self, failure: AttemptError, retries: int) -> float | None:
        """Seconds to wait, or `None` to give up. A time-out is not retried: the server may still bill for it."""
        if not failure.is_transient or retries >= self.max_retries:
            return None
        if failure.cause is not Cause.BUSY and not self._reached and retries >= _RETRIES_BEFORE_FIRST_CONTACT:
            return None  # An address that has never answered is more likely wrong than busy.
        if failure.retry_after_s is None:
            return float(min(FIRST_BACKOFF_S * 2**retries, _LONGEST_WAIT_S) * _jitter.uniform(0.75, 1.25))
        return failure.retry_after_s * _jitter.uniform(1, 1.1) if failure.retry_after_s <= _LONGEST_WAIT_S else None

    def _error(self, failure: AttemptError, request: ChatRequest) -> ModelError:
        secrets = [self._api_key or "", *self._address.query.values()]
        return failure.to_error(
            endpoint=str(self._address),
            model=request.model,
            key_advice=self._key_advice(request.model),
            secrets=[secret for secret in secrets if len(secret) >= _SHORTEST_SECRET],
        )

    def _key_advice(self, model: str) -> str:
        variable = self._provider.key_variable
        if self._api_key:
            return f"Set {variable} to a key that may use {model!r}."
        spec = f"{self._provider.name}:{model}"
        return f"No key was sent. Pass `api_key`, or name the model {spec!r} to send {variable} to this address."


def _may_reject_schema(failure: AttemptError, request: ChatRequest) -> bool:
    """Servers word this in many ways, and a few report it as a fault of their own."""
    if failure.cause is Cause.BUSY:
        return ServerText(failure.detail, request.texts).says(_SCHEMA_OPTION) is not None
    return failure.cause in (Cause.REFUSED, Cause.NOT_FOUND)


# Every server has its own fields, and any may be missing or of another type. These readers accept all of that.


def as_object(value: object) -> dict[str, Any]:
    """Return `value` if it is a JSON object, else an empty one."""
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    """Return the JSON objects in `value`, if it is a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    """Return `value` if it is a whole number above zero."""
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else None


def as_amount(value: Any) -> float | None:
    """Return `value` as a finite number of at least zero, if it is one or spells one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and number >= 0 else None
