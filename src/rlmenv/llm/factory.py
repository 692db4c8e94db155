"""From a model string to a client."""

from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.llm.address import missing_key
from rlmenv.llm.anthropic import AnthropicClient
from rlmenv.llm.base import LLMClient
from rlmenv.llm.embedded import EmbeddedChoice, embedded_model
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.local import LocalClient
from rlmenv.llm.openai import HuggingFaceClient, OpenAIClient
from rlmenv.types import Price

__all__ = ["EmbeddedChoice", "create_llm_client", "embedded_model", "load_model"]

_HOSTED: dict[str, type[HostedClient]] = {"openai": OpenAIClient, "anthropic": AnthropicClient, "hf": HuggingFaceClient}
_HOSTED_REPLY_TOKENS = 8192  # Room for a reasoning model to think and still write its code.
_FORMS = (
    "Write openai:NAME, anthropic:NAME, hf:NAME or local:HUB_ID_OR_FOLDER, "
    "or give a bare name with the base URL of an OpenAI-compatible server."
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
    """A client for `"openai"`, `"anthropic"` or `"hf"`. Without `api_key`, the provider's variable must hold one."""
    client = _HOSTED.get(provider.lower())
    if client is None:
        raise ConfigError(f"Unsupported provider {provider!r}. Choose one of: {', '.join(_HOSTED)}.")
    url = client.provider.configured_url()
    return client(url, None, model, api_key, system_prompt, temperature, max_tokens, **options)


def load_model(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    context_window: int | None = None,
    price: Price | None = None,
) -> LLMClient:
    """The client for a model string. It checks the string and the key now, but loads and sends nothing.

    Naming a provider, or giving a bare name a base URL, allows that provider's key from the environment (OpenAI's,
    for a bare name) to go to `base_url`. A local model has no use for `base_url` or `api_key`.
    """
    spec = spec.strip()
    prefix, _, name = spec.partition(":")
    known = prefix in _HOSTED or prefix == "local"
    if not (name if known else spec and base_url):
        raise ConfigError(f"{spec!r} does not name a model and where it runs. {_FORMS}")
    given = {"max_tokens": max_tokens, "temperature": temperature, "context_window": context_window, "price": price}
    options: dict[str, Any] = {option: value for option, value in given.items() if value is not None}
    if prefix == "local":
        return LocalClient(name, **options)
    client = _HOSTED.get(prefix, OpenAIClient)
    key = api_key or client.provider.configured_key()
    if client is HuggingFaceClient and not (key or base_url):
        raise missing_key(client.provider)
    options = {"max_tokens": _HOSTED_REPLY_TOKENS, "temperature": None, **options}
    return client(base_url or client.provider.configured_url(), None, name if known else spec, key, **options)
