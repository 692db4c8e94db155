"""This module holds each provider's client: where its API is, which wire format it speaks, and how it lists models."""

import contextlib
import logging
from dataclasses import replace
from urllib.parse import quote

from rlmenv.errors import ConfigError, ContextWindowError, ModelError
from rlmenv.llm.apis import chat_completions, ollama, responses
from rlmenv.llm.apis.anthropic_messages import AnthropicMessages
from rlmenv.llm.apis.base import Api, ChatRequest, as_object
from rlmenv.llm.base import Reply
from rlmenv.llm.catalog import CatalogPrice
from rlmenv.llm.endpoints import ANTHROPIC, AZURE, GEMINI, HUGGING_FACE, OPENAI, Address
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.http_errors import AttemptError, RequestRules
from rlmenv.llm.listings import ModelFacts, read_entry, read_listing
from rlmenv.llm.request_options import RequestOptions, contradict

_log = logging.getLogger(__name__)


class OpenAIClient(HostedClient):
    """This client calls OpenAI or any compatible server, as in `OpenAIClient("http://localhost", 8000, "NAME")`."""

    _provider = OPENAI
    _sdk_name = "openai"
    _sdk_class = "AsyncOpenAI"
    _is_ollama = False
    _only_responses = False

    def _base_address(self, address: Address) -> Address:
        path = address.path.removesuffix(chat_completions.PATH).removesuffix(responses.PATH)
        return replace(address, path=path or "/v1")

    def _api(self, request: ChatRequest, rules: RequestRules) -> Api:
        has_template = request.options.thinking is not None and self._has_chat_template()
        if not has_template and contradict(request.options.thinking, request.options.reasoning_effort):
            self._warn_once(f"thinking and reasoning_effort contradict each other, so {self.model} does not think.")
        if self._is_ollama:
            if not (unknown := ollama.unknown_fields(request.extra)):
                return ollama.OllamaChat()
            self._warn_once(f"Ollama's own API has no {', '.join(unknown)}. {ollama.OTHER_API}")
        if self._only_responses or rules.needs_responses:
            return responses.Responses(has_template)
        return chat_completions.ChatCompletions(self._has_newer_limit_name() != rules.limit_renamed, has_template)

    async def _attempt(self, request: ChatRequest, rules: RequestRules) -> Reply:
        if request.images and self._is_ollama and not self._states[request.model].can_see:
            details = ollama.model_details_url(self._base_url)
            ollama.require_vision(await self._fetch(details, {"model": request.model}, [request.model]))
            self._states[request.model].can_see = True
        return await super()._attempt(request, rules)

    def _has_newer_limit_name(self) -> bool:
        return OPENAI.owns(self._address)

    def _has_chat_template(self) -> bool:
        """Any server may have one but Ollama, and OpenAI itself or through a proxy."""
        if self._is_ollama or OPENAI.owns(self._address):
            return False
        price = self.catalog_facts(self.model).price
        return not (isinstance(price, CatalogPrice) and price.provider == OPENAI.catalog_id)

    async def _fetch_facts(self) -> ModelFacts:
        listing = await self._fetch(f"{self._address}/models")
        facts = read_listing(listing, self.model)
        if facts == ModelFacts() and ollama.may_serve(listing, self.model):
            return await self._ollama_facts()
        return facts

    async def _ollama_facts(self) -> ModelFacts:
        """Ollama tells a model's window only once it is loaded, which a chat with no messages does."""
        running = ollama.running_models_url(self._base_url)
        if "models" not in as_object(await self._fetch(running)):
            return ModelFacts()
        api, extra = ollama.OllamaChat(), self.request_options.extra_body or {}
        loading = ChatRequest([], self.model, 1, None, RequestOptions(), {"options": extra.get("options", {})})
        with contextlib.suppress(AttemptError):
            self._is_ollama = "done" in as_object(await self._fetch(api.url(self._base_url), api.write(loading)))
        window = ollama.window_in(await self._fetch(running), self.model)
        if window and window < (self.context_window or ollama.DEFAULT_WINDOW + 1):
            _log.warning("Ollama gives %s a window of only %s tokens. %s", self.model, f"{window:,}", ollama.ADVICE)
            self.context_window = window
        return ModelFacts(window, self_hosted=True)

    def _error(self, failure: AttemptError, request: ChatRequest) -> ModelError:
        error = super()._error(failure, request)
        if self._is_ollama and isinstance(error, ContextWindowError):
            return super()._error(replace(failure, advice=f"Send less text. {ollama.ADVICE}"), request)
        return error


class ResponsesClient(OpenAIClient):
    """This client calls the Responses API from the start. `OpenAIClient` does so once a model has refused the other."""

    _only_responses = True


class HuggingFaceClient(OpenAIClient):
    """This client calls Hugging Face Inference Providers."""

    _provider = HUGGING_FACE


class GeminiClient(OpenAIClient):
    """This client calls Gemini, through Google's OpenAI-compatible API."""

    _provider = GEMINI

    def _has_chat_template(self) -> bool:
        return False


class AzureClient(OpenAIClient):
    """This client calls a deployment on Azure, through the v1 API, which needs no API version."""

    _provider = AZURE

    def _base_address(self, address: Address) -> Address:
        """The portal gives both the resource's address and a deployment's whole URL."""
        query = {name: value for name, value in address.query.items() if name != "api-version"}
        return Address(address.origin, f"{address.path.partition('/openai')[0].removesuffix('/v1')}/openai/v1", query)

    def _default_endpoint(self) -> str:
        raise ConfigError(f"Set {AZURE.url_variable} or a base URL to your resource: https://NAME.openai.azure.com.")

    def _has_newer_limit_name(self) -> bool:
        return True

    def _has_chat_template(self) -> bool:
        return False


class AnthropicClient(HostedClient):
    """This client calls Anthropic, as in `AnthropicClient("https://api.anthropic.com", None, "NAME")`."""

    _provider = ANTHROPIC
    _sdk_name = "anthropic"
    _sdk_class = "AsyncAnthropic"

    def _base_address(self, address: Address) -> Address:
        return replace(address, path=address.path.removesuffix("/messages").removesuffix("/v1"))

    def _api(self, request: ChatRequest, rules: RequestRules) -> Api:
        is_flat = request.model == self.model and not isinstance(self.price, CatalogPrice)
        return AnthropicMessages(self.price if is_flat else None)

    def _has_chat_template(self) -> bool:
        return "claude" not in self.model  # vLLM and SGLang offer this API too.

    async def _fetch_facts(self) -> ModelFacts:
        return read_entry(as_object(await self._fetch(f"{self._address}/v1/models/{quote(self.model, safe='')}")))
