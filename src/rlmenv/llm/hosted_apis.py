"""This module speaks the OpenAI and Anthropic APIs: their requests, their replies and their model listings.

vLLM, SGLang, Ollama, llama.cpp and the routers speak OpenAI's, each with fields of its own.
"""

import math
from typing import Any
from urllib.parse import quote

from rlmenv.errors import NO_TEXT
from rlmenv.llm.base import SMALL_MODEL_PARAMETERS, Reply
from rlmenv.llm.endpoints import ANTHROPIC, HUGGING_FACE, OPENAI
from rlmenv.llm.hosted import ChatRequest, HostedClient, ModelFacts, as_amount, as_count, as_object, as_objects
from rlmenv.llm.http_errors import AttemptError, Cause, RequestRules
from rlmenv.types import Price

# Anthropic's rates for cached input, as multiples of the input price.
_CACHE_WRITE_RATE = 1.25
_CACHE_READ_RATE = 0.1

_WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens", "n_ctx")
_SELF_HOSTED = ("vllm", "sglang", "llamacpp")


class OpenAIClient(HostedClient):
    """This client calls OpenAI or any compatible server, as in `OpenAIClient("http://localhost", 8000, "NAME")`."""

    _provider = OPENAI
    _sdk_name = "openai"
    _sdk_class = "AsyncOpenAI"
    _chat_path = "/chat/completions"

    def _base_path(self, path: str) -> str:
        return path.removesuffix(self._chat_path) or "/v1"

    def _request_body(self, request: ChatRequest, rules: RequestRules) -> dict[str, Any]:
        # OpenAI's own models want the newer name. Other servers may ignore it, and then write without bound.
        newer_name = OPENAI.owns(self._address) != rules.limit_renamed
        limit = "max_completion_tokens" if newer_name else "max_tokens"
        body: dict[str, Any] = {"model": request.model, "messages": request.messages, limit: request.max_tokens}
        if request.schema is not None:
            form = {"name": "reply", "schema": request.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        return body

    def _read_reply(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        choice = next(iter(as_objects(body.get("choices"))), {})
        message, ending = choice.get("message"), choice.get("finish_reason")
        if not isinstance(message, dict):
            raise AttemptError(Cause.GARBLED, "the body has no choices")
        if ending == "error":
            raise AttemptError(Cause.BUSY, str(as_object(choice.get("error")).get("message") or "the reply broke off"))
        text = _text(message.get("content"))
        if ending == "content_filter" or (not text and message.get("refusal")):  # Filtered text is only a fragment.
            raise AttemptError(Cause.WITHHELD, _text(message.get("refusal")) or "a content filter stopped it")
        thinking = "".join(_text(part.get("thinking")) for part in as_objects(message.get("content")))
        usage = as_object(body.get("usage"))
        sent, written = as_count(usage.get("prompt_tokens")) or 0, as_count(usage.get("completion_tokens")) or 0
        if sent:  # Some providers count reasoning, which they bill as output, only in the total.
            written = max(written, (as_count(usage.get("total_tokens")) or 0) - sent)
        # A prompt can ask for a tool call, which comes with no content.
        is_missing = message.get("content") is None and not message.get("tool_calls")
        return Reply(
            NO_TEXT if is_missing else text,
            sent,
            written,
            cost_usd=as_amount(usage.get("cost")),
            truncated=ending == "length",
            reasoning=_text(message.get("reasoning_content")) or _text(message.get("reasoning")) or thinking,
            cached_input_tokens=as_count(as_object(usage.get("prompt_tokens_details")).get("cached_tokens")) or 0,
        )

    async def _fetch_facts(self) -> ModelFacts:
        if OPENAI.owns(self._address):
            return ModelFacts()  # Its listing has only names.
        return read_listing(await self._fetch("/models"), self.model)


class HuggingFaceClient(OpenAIClient):
    """This client calls Hugging Face Inference Providers."""

    _provider = HUGGING_FACE


class AnthropicClient(HostedClient):
    """This client calls Anthropic, as in `AnthropicClient("https://api.anthropic.com", None, "NAME")`."""

    _provider = ANTHROPIC
    _sdk_name = "anthropic"
    _sdk_class = "AsyncAnthropic"
    _chat_path = "/v1/messages"

    def _base_path(self, path: str) -> str:
        return path.removesuffix("/messages").removesuffix("/v1")

    def _request_body(self, request: ChatRequest, rules: RequestRules) -> dict[str, Any]:
        body: dict[str, Any] = {"model": request.model, "max_tokens": request.max_tokens}
        turns: list[dict[str, Any]] = list(request.messages)
        if turns[0]["role"] == "system":
            body["system"] = turns.pop(0)["content"]
        if len(turns) > 1:
            # Writing to the cache costs extra, so a lone prompt is not marked. The last assistant turn is marked
            # too, in case the caller rewrites its last message before the next call.
            turns[-2:] = map(_marked_for_caching, turns[-2:])
        if request.schema is not None:
            body["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
        return body | {"messages": turns}

    def _read_reply(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        if not isinstance(body.get("content"), list):
            raise AttemptError(Cause.GARBLED, "the body has no content")
        text, ending = _join(body["content"], "text"), body.get("stop_reason")
        if ending in ("refusal", "schema_enforcement_failed"):  # Any text is a fragment, and no answer.
            raise AttemptError(Cause.WITHHELD, str(as_object(body.get("stop_details")).get("explanation") or ending))
        usage = as_object(body.get("usage"))
        fresh, stored, reused, written = (
            as_count(usage.get(name)) or 0
            for name in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
        )
        cost = as_amount(usage.get("cost"))
        if cost is None and (stored or reused) and self.price is not None and request.model == self.model:
            cost = self.price.cost(round(fresh + stored * _CACHE_WRITE_RATE + reused * _CACHE_READ_RATE), written)
        return Reply(
            text,
            fresh + stored + reused,
            written,
            cost_usd=cost,
            truncated=ending in ("max_tokens", "model_context_window_exceeded", "pause_turn"),
            reasoning=_join(body["content"], "thinking"),
            cached_input_tokens=reused,
        )

    async def _fetch_facts(self) -> ModelFacts:
        return _read_entry(as_object(await self._fetch(f"/v1/models/{quote(self.model, safe='')}")))


def _text(content: object) -> str:
    """Content comes as a string, a list of parts, or null."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in as_objects(content) if isinstance(part.get("text"), str))


def _marked_for_caching(turn: dict[str, Any]) -> dict[str, Any]:
    block = {"type": "text", "text": turn["content"], "cache_control": {"type": "ephemeral"}}
    return {"role": turn["role"], "content": [block]}


def _join(blocks: object, kind: str) -> str:
    return "".join(b[kind] for b in as_objects(blocks) if b.get("type") == kind and isinstance(b.get(kind), str))


def read_listing(listing: object, model: str) -> ModelFacts:
    """Read the facts about `model` from the reply to `GET /models`."""
    entries = as_objects(listing) or as_objects(as_object(listing).get("data"))
    name, _, route = model.rpartition(":")
    for entry in entries:
        # llama-server answers to any name.
        if entry.get("id") == model or (len(entries) == 1 and entry.get("owned_by") == "llamacpp"):
            return _read_entry(entry)
    routed = (entry for entry in entries if entry.get("id") == name and "providers" in entry)
    return _read_entry(next(routed, {}), route)


def _read_entry(entry: dict[str, Any], route: str = "") -> ModelFacts:
    """Where a router may choose among providers, take the largest window and the highest price."""
    offers = as_objects(entry.get("providers"))
    offers = [offer for offer in offers if offer.get("provider") == route] or offers or [entry]
    meta = as_object(entry.get("meta"))
    windows = (as_count(source.get(field)) for source in (*offers, meta) for field in _WINDOW_FIELDS)
    prices = [price for offer in offers if (price := _price(as_object(offer.get("pricing"))))]
    highest = Price(max(p.input for p in prices), max(p.output for p in prices)) if len(prices) == len(offers) else None
    return ModelFacts(
        context_window=max(filter(None, windows), default=None),
        price=highest,
        small=(as_count(meta.get("n_params")) or math.inf) < SMALL_MODEL_PARAMETERS,
        self_hosted=entry.get("owned_by") in _SELF_HOSTED,
    )


def _price(pricing: dict[str, Any]) -> Price | None:
    # Hugging Face lists dollars per million tokens. OpenRouter lists dollars per token, and as strings.
    per_token = isinstance(pricing.get("prompt"), str)
    names, scale = (("prompt", "completion"), 1e6) if per_token else (("input", "output"), 1.0)
    sent, written = (as_amount(pricing.get(name)) for name in names)
    return None if sent is None or written is None else Price(round(sent * scale, 9), round(written * scale, 9))
