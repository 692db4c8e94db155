"""This module finds a known model's prices and window in the data that genai-prices bundles. It uses no network."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlmenv.llm.connections import import_sdk
from rlmenv.llm.listings import ModelFacts
from rlmenv.types import Price

_LONGEST_NAME = 300  # A cell may make up a name, and the catalog tries a pattern on it for each of its models.
_TIER_FIELDS = ("service_tier", "speed")  # The fields of a request for which the catalog has other prices.
_SAMPLE_TOKENS = 1000


@dataclass(frozen=True, slots=True)
class CatalogPrice(Price):
    """A known model's price. `input` and `output` are its base rates, and `cost` applies all of the others too."""

    provider: str
    model: str
    tier: tuple[tuple[str, str], ...] = ()

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        return self.cost_with_cache(input_tokens, output_tokens, 0, 0)

    def cost_with_cache(self, input_tokens: int, output_tokens: int, read: int, written: int) -> float:
        read = min(read, input_tokens)  # The library refuses parts that exceed their whole.
        cache = {"cache_read_tokens": read, "cache_write_tokens": min(written, input_tokens - read)}
        tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens, **cache}
        return float(
            _calculate(self.model, tokens, provider_id=self.provider, price_context=dict(self.tier)).total_price
        )

    def at_most(self, input_tokens: int) -> Price:
        tokens = max(input_tokens, 1)
        fresh, stored = self.cost(tokens, 0), self.cost_with_cache(tokens, 0, 0, tokens)
        return Price(max(fresh, stored) * 1e6 / tokens, self.cost(tokens, 10**6) - fresh)


def look_up(model: str, url: str, provider: str | None, extra_body: Mapping[str, Any]) -> ModelFacts:
    """Give the facts of `model` at the service that has this URL, or else at `provider`. The first call is slow."""
    tier = tuple((name, str(extra_body[name])) for name in _TIER_FIELDS if name in extra_body)
    return _look_up(model, url, provider, tier) if len(model) <= _LONGEST_NAME else ModelFacts()


@functools.lru_cache(maxsize=256)
def _look_up(model: str, url: str, provider: str | None, tier: tuple[tuple[str, str], ...]) -> ModelFacts:
    # No listed service is plain HTTP, so a server of the user's own does not wait for the catalog's import.
    places = [{"provider_api_url": url}] * url.startswith("https://") + [{"provider_id": provider}] * bool(provider)
    sample = {"input_tokens": _SAMPLE_TOKENS, "output_tokens": _SAMPLE_TOKENS}
    for place in places:
        try:
            found = _calculate(model, sample, price_context=dict(tier), **place)
        except LookupError:
            continue
        rates = [round(float(part) * 1e6 / _SAMPLE_TOKENS, 9) for part in (found.input_price, found.output_price)]
        # An entry with no rate for text is one whose price the catalog does not know.
        price = CatalogPrice(rates[0], rates[1], found.provider.id, model, tier) if all(rates) else None
        return ModelFacts(found.model.context_window, price)
    return ModelFacts()


def _calculate(model: str, tokens: dict[str, int], **place: Any) -> Any:
    library = import_sdk("genai_prices")
    return library.calc_price(library.Usage(**tokens), model, **place)
