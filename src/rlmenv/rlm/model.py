"""A client together with the name that a run calls it by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rlmenv.checks import require_count
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.factory import load_model, provider_of
from rlmenv.llm.function import FunctionClient
from rlmenv.types import Price

ModelLike: TypeAlias = str | LLMClient | Callable[..., Any]
PriceLike: TypeAlias = Price | tuple[float, float]


@dataclass(frozen=True)
class Model:
    """`name` picks another model at the client's endpoint. The `stated_` facts are the user's, and come first."""

    client: LLMClient
    name: str | None = None
    stated_price: Price | None = None
    stated_window: int | None = None
    is_improvised: bool = False  # Named during the run, so the user has agreed to no price for it.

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
        if isinstance(price, tuple | list) and len(price) == 2:
            price = Price(*price)
        if not isinstance(price, Price | None):
            raise ConfigError(f"A price is (IN, OUT), in dollars per million input and output tokens, not {price!r}.")
        return cls(client, None, price, context_window)

    def named(self, name: str | None) -> "Model":
        """Another model at the same endpoint. Nothing known of this one carries over."""
        return self if name in (None, self.label) else Model(self.client, name, is_improvised=True)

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


@dataclass(frozen=True)
class SubModel:
    """What the user said of the sub-model. With no client of its own, it is `name`, or the root, on the root's."""

    stated: Model
    has_client: bool

    @classmethod
    def of(
        cls, model: ModelLike | None, root: ModelLike, base_url: str | None, price: PriceLike | None, window: int | None
    ) -> "SubModel":
        if isinstance(model, str) and isinstance(root, str):
            model, base_url = locate_sub_model(model, root, base_url)
        if model is None or (isinstance(model, str) and not provider_of(model) and base_url is None):
            return cls(Model.of(LLMClient(), "", price=price, context_window=window).called(model), has_client=False)
        return cls(Model.of(model, "sub_model", base_url=base_url, price=price, context_window=window), has_client=True)

    def beside(self, root: Model) -> Model:
        """The model for sub-calls under `root`."""
        stated = self.stated
        if self.has_client:
            return stated
        if stated.name is not None:
            return Model(root.client, None, stated.stated_price, stated.stated_window).called(stated.name)
        price, window = stated.stated_price, stated.stated_window
        if price is None and window is None:
            return root
        return replace(root, stated_price=price or root.stated_price, stated_window=window or root.stated_window)


def locate_sub_model(spec: str, root: str, base_url: str | None) -> tuple[str, str | None]:
    """The sub-model's own string and base URL. A bare name runs where the root does.

    `base_url` is the root's server, so another provider's key and prompts must not go there. A local root needs no
    server, and leaves it to the sub-model.
    """
    provider, roots = provider_of(spec), provider_of(root)
    if roots == "local:" and base_url:
        return spec, base_url
    if not provider:
        return roots + spec, base_url
    return spec, base_url if provider == roots else None
