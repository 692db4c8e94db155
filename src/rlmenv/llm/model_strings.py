"""This module reads a model string, such as `openai:NAME`, into a client. No other code does."""

import re
from collections.abc import Mapping
from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.cloud_clients import BedrockClient, VertexClient
from rlmenv.llm.endpoints import ANTHROPIC, AZURE, BEDROCK, GEMINI, HUGGING_FACE, OPENAI, VERTEX, Provider, missing_key
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.hosted_apis import (
    AnthropicClient,
    AzureClient,
    GeminiClient,
    HuggingFaceClient,
    OpenAIClient,
    ResponsesClient,
)
from rlmenv.llm.local import LocalClient
from rlmenv.llm.quantized import QuantizedClient
from rlmenv.types import Price

_HOSTED: dict[str, tuple[Provider, type[HostedClient]]] = {
    OPENAI.name: (OPENAI, OpenAIClient),
    ANTHROPIC.name: (ANTHROPIC, AnthropicClient),
    HUGGING_FACE.name: (HUGGING_FACE, HuggingFaceClient),
    "responses": (OPENAI, ResponsesClient),
    AZURE.name: (AZURE, AzureClient),
    GEMINI.name: (GEMINI, GeminiClient),
    BEDROCK.name: (BEDROCK, BedrockClient),
    VERTEX.name: (VERTEX, VertexClient),
}
_IN_PROCESS = {"local": LocalClient, "quantized": QuantizedClient}
_PREFIXES = {*_HOSTED, *_IN_PROCESS}
_ISSUED_BY_OPENAI = re.compile(r"^sk-(proj|svcacct|admin)-|T3BlbkFJ")  # The last is "OpenAI" in base64.
_HOSTED_REPLY_TOKENS = 8192  # Room for a reasoning model to think and still write its code.
_FORMS = (
    f"Write {', '.join(f'{prefix}:NAME' for prefix in _HOSTED)}, local:HUB_ID_OR_FOLDER or "
    "quantized:HUB_ID_OR_FOLDER, or give a bare name with the base URL of an OpenAI-compatible server."
)


def create_llm_client(
    provider: str,
    model: str,
    api_key: str | None = None,
    *,
    system_prompt: str | None = None,
    temperature: float | None = 0.0,
    max_tokens: int = 4096,
    **options: Any,
) -> LLMClient:
    """Make a client for a provider, such as `"openai"`. The key is `api_key`, or else the provider's variable."""
    if provider.lower() not in _HOSTED:
        raise ConfigError(f"Unsupported provider {provider!r}. Choose one of: {', '.join(_HOSTED)}.")
    service, client = _HOSTED[provider.lower()]
    return client(service.configured_url(), None, model, api_key, system_prompt, temperature, max_tokens, **options)


def provider_of(spec: str) -> str:
    """Return a model string's prefix with its colon, or "" for a bare name."""
    prefix, colon, _ = spec.partition(":")
    return prefix + colon if colon and prefix in _PREFIXES else ""


def runs_in_process(spec: str) -> bool:
    """Return whether a model string names a model that runs here, and not at a server."""
    return provider_of(spec)[:-1] in _IN_PROCESS


def service_of(spec: str) -> str:
    """Return the prefix of the service that a model string names, which may have more than one API."""
    prefix = provider_of(spec)
    return f"{_HOSTED[prefix[:-1]][0].name}:" if prefix[:-1] in _HOSTED else prefix


def load_model(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    context_window: int | None = None,
    price: Price | tuple[float, float] | None = None,
    reasoning_effort: str | None = None,
    thinking: bool | None = None,
    top_p: float | None = None,
    extra_body: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
    max_retries: int | None = None,
) -> LLMClient:
    """Make the client for a model string. It checks the string and the key now, but loads and sends nothing.

    Args:
        spec: `PROVIDER:NAME`, such as `openai:NAME`, or `local:HUB_ID_OR_FOLDER`, or `quantized:HUB_ID_OR_FOLDER`, or
            a bare name with `base_url`.
        base_url: The server, if it is not the provider's own. A local model has no use for it.
        api_key: By default the named provider's variable, which then goes to `base_url` too. A bare name uses
            `OPENAI_API_KEY`, but never sends a key that OpenAI issued to another server.
        max_tokens: The longest reply: by default 8,192 tokens, or 512 for a local model.
        temperature: By default the server's own, or 0 for a local model.
        context_window: Tokens that prompt and reply share, if neither the endpoint nor genai-prices knows it.
        price: Dollars per million input and output tokens, if neither of those knows it.
        reasoning_effort: How long the model thinks, in its provider's own levels, such as "low".
        thinking: Whether the model thinks before it replies.
        top_p: The share of the probability from which tokens are sampled.
        extra_body: Further fields for each request's body.
        headers: Further HTTP headers. Their values are treated as secrets.
        timeout_s: The bound on each attempt: by default 600 seconds for a hosted model.
        max_retries: Further attempts after a passing failure. By default there are 4, and a rate limit is waited out.

    Raises:
        ConfigError: The string, the URL or an option is invalid, or a key or a package is missing.
    """
    spec = spec.strip()
    prefix, _, name = spec.partition(":")
    known = prefix in _PREFIXES
    if not (name if known else spec and base_url):
        raise ConfigError(f"{spec!r} does not name a model and where it runs. {_FORMS}")
    given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    given |= {"context_window": context_window, "price": price}
    given |= {"reasoning_effort": reasoning_effort, "thinking": thinking, "top_p": top_p, "extra_body": extra_body}
    given |= {"headers": headers, "timeout_s": timeout_s, "max_retries": max_retries}
    options = {option: value for option, value in given.items() if value is not None}
    if prefix in _IN_PROCESS:
        return _IN_PROCESS[prefix](name, **options)
    provider, client = _HOSTED[prefix if known else OPENAI.name]
    key = api_key or provider.configured_key()
    if not (known or api_key) and _ISSUED_BY_OPENAI.search(key or ""):
        key = None  # Other servers' keys borrow this variable. The client reads it again if the address is OpenAI's.
    if provider in (HUGGING_FACE, AZURE) and not (key or base_url):
        raise missing_key(provider)
    options = {"max_tokens": _HOSTED_REPLY_TOKENS, "temperature": None, **options}
    made = client(base_url or provider.configured_url(), None, name if known else spec, key, **options)
    if not known:
        made.catalog_id = None  # A name on the user's own server may be that of a model which others charge for.
    return made
