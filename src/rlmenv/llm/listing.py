"""What an endpoint's model listing says about a model. Every server has its own fields, and any may be missing."""

import math
from dataclasses import dataclass
from typing import Any

from rlmenv.llm.base import SMALL_MODEL_PARAMETERS
from rlmenv.types import Price

_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens", "n_ctx")
_SELF_HOSTED = ("vllm", "sglang", "llamacpp")


@dataclass(frozen=True, slots=True)
class ModelFacts:
    context_window: int | None = None
    price: Price | None = None
    small: bool = False
    self_hosted: bool = False


def mapping(value: object) -> dict[str, Any]:
    """`value` if it is a JSON object, else an empty one."""
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[dict[str, Any]]:
    """The JSON objects in `value`, if it is a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count(value: object) -> int | None:
    """`value` if it is a whole number above zero."""
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else None


def amount(value: Any) -> float | None:
    """`value` as a finite number of at least zero, if it is one or spells one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and number >= 0 else None


def read_listing(listing: object, model: str) -> ModelFacts:
    """Facts about `model` in the reply to `GET /models`."""
    entries = mappings(listing) or mappings(mapping(listing).get("data"))
    name, _, route = model.rpartition(":")
    for entry in entries:
        # llama-server answers to any name.
        if entry.get("id") == model or (len(entries) == 1 and entry.get("owned_by") == "llamacpp"):
            return read_entry(entry)
    routed = (entry for entry in entries if entry.get("id") == name and "providers" in entry)
    return read_entry(next(routed, {}), route)


def read_entry(entry: dict[str, Any], route: str = "") -> ModelFacts:
    """Where a router may choose among providers, take the largest window and the highest price."""
    offers = mappings(entry.get("providers"))
    offers = [offer for offer in offers if offer.get("provider") == route] or offers or [entry]
    meta = mapping(entry.get("meta"))
    windows = (count(source.get(field)) for source in (*offers, meta) for field in _WINDOW_FIELDS)
    prices = [price for offer in offers if (price := _price(mapping(offer.get("pricing"))))]
    highest = Price(max(p.input for p in prices), max(p.output for p in prices)) if len(prices) == len(offers) else None
    return ModelFacts(
        context_window=max(filter(None, windows), default=None),
        price=highest,
        small=(count(meta.get("n_params")) or math.inf) < SMALL_MODEL_PARAMETERS,
        self_hosted=entry.get("owned_by") in _SELF_HOSTED,
    )


def _price(pricing: dict[str, Any]) -> Price | None:
    # Hugging Face lists dollars per million tokens. OpenRouter lists dollars per token, and as strings.
    per_token = isinstance(pricing.get("prompt"), str)
    names, scale = (("prompt", "completion"), 1e6) if per_token else (("input", "output"), 1.0)
    sent, written = (amount(pricing.get(name)) for name in names)
    return None if sent is None or written is None else Price(round(sent * scale, 9), round(written * scale, 9))
