"""The one resolver of models: from what a user gave, or a cell named, to a client and the name to call it by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from rlmenv.errors import ConfigError, ModelAccessError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.function import FunctionClient
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.listings import ModelFacts
from rlmenv.llm.model_strings import load_model, provider_of, runs_in_process, service_of
from rlmenv.options import Count, check
from rlmenv.text import one_line
from rlmenv.types import Price

ModelLike: TypeAlias = str | LLMClient | Callable[..., Any]
PriceLike: TypeAlias = Price | tuple[float, float]


def resolve_client(
    model: ModelLike, option: str, *, root: ModelLike | None = None, base_url: str | None = None, **settings: Any
) -> LLMClient:
    """Give the client for a model string, a client or a function.

    Args:
        model: What the user gave as the option called `option`.
        root: The root model, if `model` is its sub-model. A bare name then runs where the root does.
        base_url: The server of a model string, or of `root` if that is one.
        **settings: Further arguments of `load_model`, for a model string.
    """
    if isinstance(model, str):
        if isinstance(root, str):
            model, base_url = locate_sub_model(model, root, base_url)
        return load_model(model, base_url=base_url, **settings)
    if isinstance(model, LLMClient):
        return model
    if callable(model):
        return FunctionClient(model, option)
    raise ConfigError(f"{option} is a model string, an LLMClient or a function, not a {type(model).__name__}.")


def locate_sub_model(spec: str, root: str, base_url: str | None) -> tuple[str, str | None]:
    """Give a sub-model's own string and base URL.

    `base_url` is the root's server, so another provider's key and prompts must not go there. A local root needs no
    server, and leaves it to the sub-model.
    """
    if runs_in_process(root) and base_url:
        return spec, base_url
    if not provider_of(spec):
        return provider_of(root) + spec, base_url
    return spec, base_url if service_of(spec) == service_of(root) else None


@dataclass(frozen=True)
class Facts:
    """The price and the window that a user stated for a model. They come before what its client knows."""

    price: Price | None = None
    window: int | None = None

    @classmethod
    def of(cls, price: PriceLike | None, window: int | None = None) -> Self:
        """Check a price and a window as a user gave them."""
        check("context_window", window, Count | None)
        return cls(Price.of(price), window)


@dataclass(frozen=True)
class Model:
    """A client, together with the name that a run calls it by.

    Attributes:
        name: Another model at the client's endpoint, if it is not the client's own.
        named_in_run: Whether it was named during the run, so that the user has stated no price for it.
        offered: On a server, the only names that a client or a cell may choose. Children inherit this.
    """

    client: LLMClient
    name: str | None = None
    stated: Facts = Facts()
    named_in_run: bool = False
    offered: tuple[str, ...] | None = None

    @property
    def label(self) -> str:
        """The model's name in events and messages."""
        return self.name or self.client.model or "default"

    @property
    def price(self) -> Price | None:
        """The model's price, if it is known."""
        return self.stated.price or (self._catalog_facts().price if self.name else self.client.price)

    @property
    def window(self) -> int | None:
        """The model's window in tokens, if it is known."""
        return self.stated.window or (self._catalog_facts() if self.name else self.client).context_window

    def _catalog_facts(self) -> ModelFacts:
        return self.client.catalog_facts(self.label) if isinstance(self.client, HostedClient) else ModelFacts()

    def offers(self, name: str | None) -> bool:
        """Say whether a server's operator listed `name` as another model for cells to use."""
        return name in (self.offered or ())[1:]

    @property
    def is_guess(self) -> bool:
        """Whether its client is given a name that came up during the run, and that nobody has vouched for."""
        ignores_name = isinstance(self.client, FunctionClient) and not self.client.callback.takes_model
        return self.named_in_run and not (ignores_name or self.offers(self.name))

    def renamed(self, name: str | None) -> "Model":
        """Give this model under the name that the user gave for it. What they stated still holds."""
        return self if name in (None, self.label) else replace(self, name=name)

    def offering(self, others: tuple[str, ...]) -> "Model":
        """Give this model as a server offers it: `choose` takes only its own name and `others`."""
        return replace(self, offered=(self.label, *others))

    def choose(self, name: str | None) -> "Model":
        """Give the model that a cell or a client named at this endpoint. Nothing known of this one carries over."""
        if name in (None, self.label):
            return self
        if self.offered is not None and name not in self.offered:
            raise ModelAccessError(self.refusal(name))
        return Model(self.client, name, named_in_run=True, offered=self.offered)

    def refusal(self, name: str | None) -> str:
        """Say that a server does not offer `name`, and what it does offer."""
        offer = f" It offers {', '.join(map(repr, self.offered or ()))}." if self.client.model else ""
        return f"This server does not offer the model {one_line(str(name))!r}.{offer}"


@dataclass(frozen=True)
class SubModelChoice:
    """A runner's sub-model, before the root model of a run is known.

    With no `client` of its own, it is on the root's: the model `name` there, or else the root itself.
    """

    client: LLMClient | None
    name: str | None
    stated: Facts

    @classmethod
    def of(cls, model: ModelLike | None, root: ModelLike, base_url: str | None, stated: Facts) -> Self:
        """Resolve the runner's `sub_model` option."""
        has_address = provider_of(root) if isinstance(root, str) else None
        if model is None or (isinstance(model, str) and not (provider_of(model) or has_address or base_url)):
            return cls(None, model, stated)
        return cls(resolve_client(model, "sub_model", root=root, base_url=base_url), None, stated)

    def under(self, root: Model) -> Model:
        """Give the model for the sub-calls of a run that `root` leads."""
        if self.client is not None or self.name is not None:
            return Model(self.client or root.client, stated=self.stated).renamed(self.name)
        if self.stated == Facts():
            return root
        return replace(
            root, stated=Facts(self.stated.price or root.stated.price, self.stated.window or root.stated.window)
        )
