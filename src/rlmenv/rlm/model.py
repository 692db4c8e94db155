"""A client together with the name that a run calls it by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rlmenv.checks import require_count
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.factory import load_model
from rlmenv.llm.function import FunctionClient
from rlmenv.types import Price

ModelLike: TypeAlias = str | LLMClient | Callable[..., Any]
PriceLike: TypeAlias = Price | tuple[float, float]

PROVIDER_PREFIXES = ("openai:", "anthropic:", "hf:", "local:")


@dataclass(frozen=True)
class Model:
    """`name` picks another model at the client's endpoint. The `stated_` facts are the user's, and come first."""

    client: LLMClient
    name: str | None = None
    stated_price: Price | None = None
    stated_window: int | None = None

    @classmethod
    def of(
        cls,
        model: ModelLike,
        option: str,
        *,
        base_url: str | None = None,
        price: PriceLike | None = None,
        context_window: int | None = None,
    ) -> "Model":
        require_count("context_window", context_window, optional=True)
        if isinstance(model, str):
            client = load_model(model, base_url=base_url)
        elif isinstance(model, LLMClient):
            client = model
        elif callable(model):
            client = FunctionClient(model, option)
        else:
            raise ConfigError(f"{option} is a model string, an LLMClient or a function, not a {type(model).__name__}.")
        return cls(client, None, price if price is None or isinstance(price, Price) else Price(*price), context_window)

    def named(self, name: str | None) -> "Model":
        """Another model at the same endpoint. Nothing known of this one carries over."""
        return self if name in (None, self.label) else Model(self.client, name)

    def called(self, name: str | None) -> "Model":
        """This model under the name that the user gave for it, keeping what they stated."""
        return self if name in (None, self.label) else replace(self, name=name)

    @property
    def label(self) -> str:
        return self.name or self.client.model or "default"

    @property
    def price(self) -> Price | None:
        return self.stated_price or (None if self.name else self.client.price)

    @property
    def window(self) -> int | None:
        return self.stated_window or (None if self.name else self.client.context_window)
