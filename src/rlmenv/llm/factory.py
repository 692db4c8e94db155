"""From a model string to a client."""

from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.embedded import EmbeddedChoice, embedded_model
from rlmenv.llm.local import LocalClient
from rlmenv.types import Price

__all__ = ["EmbeddedChoice", "embedded_model", "load_model"]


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
    """The client for a model string."""
    provider, _, name = spec.partition(":")
    given = {"max_tokens": max_tokens, "temperature": temperature, "context_window": context_window, "price": price}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if provider == "local":
        return LocalClient(name, **options)
    raise ConfigError(f"Unknown model {spec!r}. Write local:HUB_ID_OR_FOLDER.")
