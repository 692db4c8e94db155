"""What every model behind an HTTP API has in common: keys, retries, adapting to refusals, and learning its limits."""

import asyncio
import contextlib
import json
import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from rlmenv.checks import require_amount, require_count
from rlmenv.concurrency import Limiter
from rlmenv.errors import ConfigError, ModelError
from rlmenv.llm.address import Address, Provider, choose_key
from rlmenv.llm.base import LLMClient, Reply, byte_ceiling, estimate_tokens
from rlmenv.llm.connections import Pool, import_sdk
from rlmenv.llm.failures import Failure, Kind
from rlmenv.llm.listing import ModelFacts, count, mapping
from rlmenv.llm.messages import alternate, fold_system
from rlmenv.llm.quirks import Quirks
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.types import Message, Price

_FIRST_BACKOFF_S = 0.5
_LONGEST_WAIT_S = 60.0
_RETRIES_BEFORE_FIRST_CONTACT = 1
_LISTING_TIMEOUT_S = 3.0
_SHORTEST_USEFUL_REPLY = 64
_SHORTEST_SECRET = 6
_PLAIN_HEADERS = ("accept", "content-type", "user-agent", "anthropic-version")
_NO_QUIRKS = Quirks()
_NO_KEY = "none"  # The SDKs insist on a key, and would otherwise look for one in the environment.

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # Leaves a seeded `random` as it is.


@dataclass(frozen=True, slots=True)
class Call:
    """One request, before a wire format words it. `extra` goes into the body as it is."""

    messages: list[Message]
    model: str
    max_tokens: int
    temperature: float | None
    extra: dict[str, Any]


class HostedClient(LLMClient):
    """A model reached through an official SDK. A subclass gives the wire format."""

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
        require_amount("temperature", temperature, allow_zero=True, optional=True)
        require_count("max_tokens", max_tokens)
        require_count("context_window", context_window, optional=True)
        require_amount("timeout_s", timeout_s)
        require_count("max_retries", max_retries, minimum=0)
        address = Address.parse(endpoint, port)
        self._address = replace(address, path=self._base_path(address.path))
        self._api_key = choose_key(api_key, address, self._provider)
        self.model = model
        self.system_prompt = system_prompt
        self.temperature = temperature
        self.max_tokens: int = max_tokens
        self.context_window = context_window
        self.price = price
        self.may_report_cost = not self._provider.runs(address)
        self.timeout_s = timeout_s
        self.max_retries = max_retries
        self._quirks: dict[str, Quirks] = {}
        self._reached = False
        self._prepared = False
        self._preparing = Limiter(1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r} at {self._address})"

    def _base_path(self, path: str) -> str:
        """The path that the SDK wants, from any way that people write it."""
        raise NotImplementedError

    def _request_body(self, call: Call, quirks: Quirks) -> dict[str, Any]:
        raise NotImplementedError

    def _read_reply(self, body: dict[str, Any], call: Call) -> Reply:
        """The reply as sent, with 0 for a missing count. Raises `Failure` if there is none."""
        raise NotImplementedError

    async def _look_up(self) -> ModelFacts:
        raise NotImplementedError

    async def prepare(self) -> None:
        """Import the SDK, and learn the window and the price if the endpoint lists them."""
        if self._prepared:
            return
        async with self._preparing:
            if self._prepared:
                return
            await self._sdk_client()
            with contextlib.suppress(Failure):  # If something is really wrong, the first call will say so.
                facts = await self._look_up()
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
        return (await self._answer(Call(messages, model, max_tokens, temperature, kwargs))).text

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
        return await self._answer(Call(turns, model or self.model, limit, self.temperature, {}))

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        return byte_ceiling(alternate(messages, self.system_prompt))

    async def _answer(self, call: Call) -> Reply:
        retries = 0
        while True:
            quirks = self._quirks.get(call.model, _NO_QUIRKS)
            try:
                return await self._attempt(call, quirks)
            except Failure as failure:
                if self._learn(failure, call, quirks):
                    continue
                if shorter := self._with_room_for_prompt(failure, call):
                    call = shorter
                    continue
                wait_s = self._wait_before_retry(failure, retries)
                if wait_s is None:
                    raise self._error(failure, call) from None  # The cause holds the request, key and all.
                _log.info("Retrying in %.1f s: %s", wait_s, self._error(failure, call))
            retries += 1
            await asyncio.sleep(wait_s)

    async def _attempt(self, call: Call, quirks: Quirks) -> Reply:
        if quirks != _NO_QUIRKS:
            call = replace(
                call,
                messages=call.messages if quirks.takes_system else fold_system(call.messages),
                max_tokens=min(call.max_tokens, quirks.longest_reply or call.max_tokens),
                temperature=call.temperature if quirks.takes_temperature else None,
            )
        request = self._request_body(call, quirks) | call.extra
        if call.temperature is not None:
            request["temperature"] = call.temperature
        body = mapping(await self._fetch(self._chat_path, request))
        if error := body.get("error"):  # Routers report an upstream failure under status 200.
            status = count(mapping(error).get("code")) or 502
            raise Failure.from_response(status if 400 <= status < 600 else 502, json.dumps(body), {})
        reply = self._read_reply(body, call)
        self._reached = True
        reasoning, text = (reply.reasoning, reply.text) if reply.reasoning else split_reasoning(reply.text)
        return replace(
            reply,
            text=text,
            reasoning=reasoning,
            input_tokens=reply.input_tokens or self.count_tokens(call.messages),
            output_tokens=reply.output_tokens or min(estimate_tokens(reply.reasoning + reply.text), call.max_tokens),
        )

    async def _fetch(self, path: str, request: dict[str, Any] | None = None) -> object:
        """POST `request`, or GET without one. The SDKs' untyped methods cost far less CPU than their typed ones."""
        client = await self._sdk_client()
        sdk, raw = import_sdk(self._sdk_name), import_sdk("httpx2").Response
        url = f"{self._address}{path}"  # A whole URL spares the SDK joining and parsing it twice more.
        timeout_s = self.timeout_s if request else min(self.timeout_s, _LISTING_TIMEOUT_S)
        await (await Pool.current()).take_turn()
        try:
            async with asyncio.timeout(timeout_s):
                sending = client.post(url, body=request, cast_to=raw) if request else client.get(url, cast_to=raw)
                response = await sending
        except TimeoutError:
            raise Failure(Kind.TIMEOUT, f"nothing after {timeout_s:g} s") from None
        except sdk.APIStatusError as error:
            raise Failure.from_response(error.status_code, error.response.text, error.response.headers) from None
        except sdk.APIConnectionError as error:
            raise Failure(Kind.UNREACHABLE, str(error.__cause__ or error)) from None
        try:
            return json.loads(response.content)
        except (ValueError, RecursionError):
            raise Failure(Kind.GARBLED, "the body is not JSON", response.status_code) from None

    async def _sdk_client(self) -> Any:
        return await (await Pool.current()).sdk_client(self, self._sdk_name, self._build_sdk_client)

    def _build_sdk_client(self, sdk: Any, http_client: Any) -> Any:
        client = getattr(sdk, self._sdk_class)(
            api_key=self._api_key or _NO_KEY,
            base_url=str(self._address),
            default_query=self._address.query,
            http_client=http_client,
            max_retries=0,  # Ours can tell a spent quota from a rate limit.
        )
        if self._provider.name == self._sdk_name and self._provider.is_home(self._address):
            return client
        # The SDKs take an organisation, a project and custom headers from the environment, whatever the base URL.
        own = {name.lower(): value for name, value in client.auth_headers.items()}
        others = (name for name in client.default_headers if name.lower() not in _PLAIN_HEADERS)
        return client.with_options(default_headers={name: own.get(name.lower(), sdk.Omit()) for name in others})

    def _learn(self, failure: Failure, call: Call, sent_with: Quirks) -> bool:
        """Remember what a refusal teaches, and say whether the call is worth sending again."""
        if failure.kind not in (Kind.REFUSED, Kind.WINDOW):
            return False
        # Calls in flight share one record: if another has changed it since, just try that.
        if self._quirks.get(call.model, sent_with) == sent_with:
            limit = min(call.max_tokens, sent_with.longest_reply or call.max_tokens)
            self._quirks[call.model] = sent_with.after(failure.detail, limit)
        return self._quirks[call.model] != sent_with

    def _with_room_for_prompt(self, failure: Failure, call: Call) -> Call | None:
        """Some servers refuse a prompt that fits, unless the longest reply fits too. They quote the reply's limit."""
        if failure.kind is not Kind.WINDOW or call.max_tokens // 2 < _SHORTEST_USEFUL_REPLY:
            return None
        quotes_limit = re.search(rf"\b{call.max_tokens}\b", failure.detail)
        return replace(call, max_tokens=call.max_tokens // 2) if quotes_limit else None

    def _wait_before_retry(self, failure: Failure, retries: int) -> float | None:
        """Seconds to wait, or `None` to give up. A time-out is not retried: the server may still bill for it."""
        if not failure.may_pass or retries >= self.max_retries:
            return None
        if failure.kind is not Kind.BUSY and not self._reached and retries >= _RETRIES_BEFORE_FIRST_CONTACT:
            return None  # An address that has never answered is more likely wrong than busy.
        if failure.retry_after_s is None:
            return float(min(_FIRST_BACKOFF_S * 2**retries, _LONGEST_WAIT_S) * _jitter.uniform(0.75, 1.25))
        return failure.retry_after_s * _jitter.uniform(1, 1.1) if failure.retry_after_s <= _LONGEST_WAIT_S else None

    def _error(self, failure: Failure, call: Call) -> ModelError:
        secrets = [self._api_key or "", *self._address.query.values()]
        return failure.to_error(
            endpoint=str(self._address),
            model=call.model,
            key_advice=self._key_advice(call.model),
            secrets=[secret for secret in secrets if len(secret) >= _SHORTEST_SECRET],
        )

    def _key_advice(self, model: str) -> str:
        variable = self._provider.key_variable
        if self._api_key:
            return f"Set {variable} to a key that may use {model!r}."
        spec = f"{self._provider.name}:{model}"
        return f"No key was sent. Pass `api_key`, or name the model {spec!r} to send {variable} to this address."
