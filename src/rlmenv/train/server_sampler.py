"""A `TokenSampler` for a policy that vLLM, SGLang or llama.cpp serves. `engines` has their wire formats."""

import asyncio
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rlmenv.concurrency import Limiter
from rlmenv.errors import ContextWindowError, ModelError
from rlmenv.llm.apis.base import as_object, as_objects
from rlmenv.llm.endpoints import Address, Provider
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.llm.listings import read_entry
from rlmenv.options import Count, CountOrZero, Text, check
from rlmenv.train.engines import SAMPLE, Engine, TokenRequest
from rlmenv.train.types import Sample, Sampling

Result = TypeVar("Result")

# In a chat these may be the prompt's doing. A policy cannot bring them about with ids alone, so here they are outages.
_REFUSALS = (Cause.REFUSED, Cause.WITHHELD, Cause.BAD_OUTPUT, Cause.ACCOUNT_LIMIT)


class ServerSampler:
    """A sampler that posts token ids to an inference server, and gets back ids with their log-probabilities.

    It can be pickled, and used from any event loop. Nothing is sent until `prepare` or the first `sample`.

    Args:
        base_url: The server's address, with or without `/v1`.
        model: The name of the model or of a LoRA adapter. By default it is the first that the server lists.
        engine: `"vllm"`, `"sglang"` or `"llamacpp"`. By default the server's listing decides, or else it is vLLM.
        temperature: What the logits are divided by. At 0 the likeliest token is taken.
        top_p: The share of the probability from which tokens are sampled.
        top_k: How many of the likeliest tokens may be sampled, or 0 for all.
        min_p: The least probability of a sampled token, as a share of the likeliest one's.
        repetition_penalty: The penalty on tokens that are in the prompt or the reply already, or 1 for none.
        extra_body: Further fields for each request, in the engine's own format.
        api_key: The server's key. None is taken from the environment.
        timeout_s: The bound on each request, with the time that it spends in the server's queue.
        max_retries: Further attempts after a passing failure.

    Attributes:
        window: The tokens that a prompt and its reply share, once `prepare` has run and if the server tells.
    """

    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        *,
        engine: Engine | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        extra_body: Mapping[str, Any] | None = None,
        api_key: str | None = None,
        timeout_s: float = 600.0,
        max_retries: int = 4,
    ) -> None:
        check("base_url", base_url, Text)
        check("model", model, Text | None)
        check("engine", engine, Engine | None)
        check("max_retries", max_retries, CountOrZero)
        self.base_url = base_url
        self.model = model
        self.engine = engine
        self.sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty)
        self.window: int | None = None
        self._is_adapter = False
        self._is_prepared = False
        self._server = _Server(_Connection(base_url, model, api_key, timeout_s, max_retries, extra_body))

    def __repr__(self) -> str:
        return f"ServerSampler({self.model!r} at {self._server.address})"

    async def prepare(self) -> None:
        """Learn the engine, the model and the window from the server's listing. Only the first call asks."""
        if self._is_prepared:
            return
        models = await self._server.list_models()
        by_name = {str(entry.get("id")): entry for entry in models}
        # llama.cpp and SGLang answer to any name, and an adapter has the window of its base model.
        entry = by_name.get(str(self.model)) or next(iter(models), {})
        base = by_name.get(str(entry.get("parent")), entry)
        self.engine = self.engine or next((name for name in SAMPLE if name == entry.get("owned_by")), "vllm")
        self.model = self.model or entry.get("id")
        self.window = self._server.context_window = self.window or read_entry(base).context_window
        self._server.model = self.model or self._server.model
        self._is_adapter = base is not entry
        self._is_prepared = True

    async def sample(self, prompt_ids: list[int], *, max_tokens: int, stop: Sequence[str] = ()) -> Sample:
        """Sample up to `max_tokens` ids, or as many as the window has room for.

        Raises:
            ContextWindowError: The prompt leaves no room for a reply.
            ModelError: The server failed. The error's kind is an outage.
        """
        check("max_tokens", max_tokens, Count)
        await self.prepare()
        if self.window is not None:
            max_tokens = min(max_tokens, self.window - len(prompt_ids))
            if max_tokens < 1:
                raise ContextWindowError(
                    f"A prompt of {len(prompt_ids):,} tokens leaves no room in the window of {self.window:,} that "
                    f"{self._server.address} has. Send less text, or start the server with a larger window."
                )
        extra = dict(self._server.request_options.extra_body or {})
        request = TokenRequest(prompt_ids, max_tokens, list(stop), self.sampling, self.model, self._is_adapter, extra)
        return await self._server.sample(self.engine or "vllm", request)


@dataclass(frozen=True)
class _Connection:
    """What a `_Server` is made from, and all of it that is pickled."""

    base_url: str
    model: str | None
    api_key: str | None
    timeout_s: float
    max_retries: int
    extra_body: Mapping[str, Any] | None


class _Server(HostedClient):
    """The connections, the waits between retries and the errors of a hosted client, for routes that are not a chat."""

    _provider = Provider("server", url="", key_variable="", url_variable="")
    _sdk_name = "openai"
    _sdk_class = "AsyncOpenAI"

    def __init__(self, connection: _Connection) -> None:
        super().__init__(
            connection.base_url,
            None,
            connection.model or "its model",
            connection.api_key,
            timeout_s=connection.timeout_s,
            max_retries=connection.max_retries,
            extra_body=connection.extra_body,
        )
        self.address = str(self._address)
        self._connection = connection
        self._models: list[dict[str, Any]] | None = None
        self._listing_error: ModelError | None = None
        self._listing = Limiter(1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Server, (self._connection,), {"model": self.model, "context_window": self.context_window}

    def _base_address(self, address: Address) -> Address:
        return replace(address, path=address.path.removesuffix("/v1"))

    def _key_advice(self, model: str) -> str:
        return "Pass the key that the server was started with as `api_key`."

    async def list_models(self) -> list[dict[str, Any]]:
        """Give the entries of `/v1/models`. Calls that come together share one request, and its failure."""
        earlier_error = self._listing_error
        async with self._listing:
            if self._models is None:
                if self._listing_error is not None and self._listing_error is not earlier_error:
                    raise self._listing_error
                try:
                    self._models = await self._with_retries(self._fetch_models)
                except ModelError as error:
                    self._listing_error = error
                    raise
            return self._models

    async def sample(self, engine: Engine, request: TokenRequest) -> Sample:
        """Send one request in `engine`'s format."""
        return await self._with_retries(functools.partial(self._sample_what_fits, engine, request))

    async def _fetch_models(self) -> list[dict[str, Any]]:
        try:
            return as_objects(as_object(await self._fetch(f"{self.address}/v1/models")).get("data"))
        except AttemptError as failure:
            if failure.cause is Cause.NOT_FOUND:  # A plain server may offer nothing but completions.
                return []
            failure.should_retry = True if failure.cause is Cause.TIMEOUT else failure.should_retry
            raise

    async def _sample_what_fits(self, engine: Engine, request: TokenRequest) -> Sample:
        """A server may have less room than it lists, or list none. If it refuses the reply's limit, that is halved."""
        while True:
            try:
                return await SAMPLE[engine](self._post, request)
            except AttemptError as failure:
                if not (shorter := failure.shorter_limit(request.max_tokens)):
                    raise
                request = replace(request, max_tokens=shorter)

    async def _post(self, route: str, body: dict[str, Any]) -> object:
        try:
            return await self._fetch(self.address + route, body)
        except AttemptError as failure:
            # Calls that each fit the window can still fill a cache that they share, which is no fault of the policy.
            if failure.cause is Cause.WINDOW and (failure.status or 0) >= 500 and self.context_window:
                failure.cause = Cause.BUSY
                failure.advice = "Give the server a larger cache, or send it fewer calls at a time."
            raise

    async def _with_retries(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        call = self._request([], None, 1)  # The client's waits and errors take the model's name from a request.
        for retries in itertools.count():
            try:
                result = await attempt()
                break
            except AttemptError as failure:
                if failure.cause in _REFUSALS:
                    failure.cause, failure.advice = Cause.SETUP, "Check `engine`, the settings and the tokenizer."
                elif failure.cause is Cause.RATE_LIMIT:  # From one's own server, this means that its queue is full.
                    failure.cause = Cause.BUSY
                wait_s = self._wait_before_retry(failure, call, retries, time.monotonic())
                if wait_s is None:
                    raise self._error(failure, call) from None  # The cause holds the request, key and all.
            await asyncio.sleep(wait_s)
        self._reached = True
        return result
