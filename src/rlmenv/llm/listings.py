"""This module reads what an endpoint's model listing says of one model."""

import contextlib
import datetime
import math
from dataclasses import dataclass
from typing import Any

from rlmenv.llm.apis.base import as_amount, as_count, as_object, as_objects
from rlmenv.llm.base import SMALL_MODEL_PARAMETERS
from rlmenv.types import Price

_WINDOW_FIELDS = (
    "max_model_len",  # vLLM and SGLang
    "context_length",  # OpenRouter and Hugging Face
    "context_window",  # Groq
    "max_input_tokens",  # Anthropic
    "n_ctx",  # llama.cpp
)
_SHUTDOWN_FIELDS = ("shutdown_date", "retires_at")  # The openai SDK's Model, and the anthropic SDK's ModelInfo.
_SELF_HOSTED = ("vllm", "sglang", "llamacpp")


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """These are the facts that are known of one model."""

    context_window: int | None = None
    price: Price | None = None
    small: bool = False
    self_hosted: bool = False
    shutdown: datetime.date | None = None


def read_listing(listing: object, model: str) -> ModelFacts:
    """Read the facts about `model` from the reply to `GET /models`."""
    entries = as_objects(listing) or as_objects(as_object(listing).get("data"))
    name, _, route = model.rpartition(":")
    for entry in entries:
        # llama-server answers to any name.
        if entry.get("id") == model or (len(entries) == 1 and entry.get("owned_by") == "llamacpp"):
            return read_entry(entry)
    routed = (entry for entry in entries if entry.get("id") == name and "providers" in entry)
    return read_entry(next(routed, {}), route)


def read_entry(entry: dict[str, Any], route: str = "") -> ModelFacts:
    """Read one model's entry. Where a router may choose a provider, take the largest window and the highest price."""
    offers = as_objects(entry.get("providers"))
    offers = [offer for offer in offers if offer.get("provider") == route] or offers or [entry]
    meta = as_object(entry.get("meta"))
    windows = (as_count(source.get(field)) for source in (*offers, meta) for field in _WINDOW_FIELDS)
    prices = [price for offer in offers if (price := _price(as_object(offer.get("pricing"))))]
    highest = Price(max(p.input for p in prices), max(p.output for p in prices)) if len(prices) == len(offers) else None
    return ModelFacts(
        context_window=max(windows) or None,
        price=highest,
        small=(as_count(meta.get("n_params")) or math.inf) < SMALL_MODEL_PARAMETERS,
        self_hosted=entry.get("owned_by") in _SELF_HOSTED,
        shutdown=_shutdown(entry),
    )


def _price(pricing: dict[str, Any]) -> Price | None:
    # Hugging Face lists dollars per million tokens. OpenRouter lists dollars per token, and as strings.
    per_token = isinstance(pricing.get("prompt"), str)
    names, scale = (("prompt", "completion"), 1e6) if per_token else (("input", "output"), 1.0)
    sent, written = (as_amount(pricing.get(name)) for name in names)
    return None if sent is None or written is None else Price(round(sent * scale, 9), round(written * scale, 9))


def _shutdown(entry: dict[str, Any]) -> datetime.date | None:
    for field in _SHUTDOWN_FIELDS:
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(str(entry.get(field))).date()
    return None
