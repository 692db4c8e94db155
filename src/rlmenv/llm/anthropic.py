"""The Anthropic Messages API."""

from typing import Any
from urllib.parse import quote

from rlmenv.llm.address import ANTHROPIC
from rlmenv.llm.base import Reply
from rlmenv.llm.failures import Failure, Kind
from rlmenv.llm.hosted import Call, HostedClient
from rlmenv.llm.listing import ModelFacts, amount, count, mapping, mappings, read_entry
from rlmenv.llm.quirks import Quirks

# Cached input, as multiples of the input price.
_CACHE_WRITE_RATE = 1.25
_CACHE_READ_RATE = 0.1


class AnthropicClient(HostedClient):
    """A model on Anthropic: `AnthropicClient("https://api.anthropic.com", None, "NAME")`."""

    _provider = ANTHROPIC
    _sdk_name = "anthropic"
    _sdk_class = "AsyncAnthropic"
    _chat_path = "/v1/messages"

    def _base_path(self, path: str) -> str:
        return path.removesuffix("/messages").removesuffix("/v1")

    def _request_body(self, call: Call, quirks: Quirks) -> dict[str, Any]:
        body: dict[str, Any] = {"model": call.model, "max_tokens": call.max_tokens}
        turns: list[dict[str, Any]] = list(call.messages)
        if turns[0]["role"] == "system":
            body["system"] = turns.pop(0)["content"]
        if len(turns) > 1:
            # Writing to the cache costs extra, so a lone prompt is not marked. The last assistant turn is marked
            # too, in case the caller rewrites its last message before the next call.
            turns[-2:] = map(_marked_for_caching, turns[-2:])
        return body | {"messages": turns}

    def _read_reply(self, body: dict[str, Any], call: Call) -> Reply:
        if not isinstance(body.get("content"), list):
            raise Failure(Kind.GARBLED, "the body has no content")
        text, ending = _join(body["content"], "text"), body.get("stop_reason")
        if ending in ("refusal", "schema_enforcement_failed"):  # Any text is a fragment, and no answer.
            raise Failure(Kind.WITHHELD, str(mapping(body.get("stop_details")).get("explanation") or ending))
        usage = mapping(body.get("usage"))
        fresh, stored, reused, written = (
            count(usage.get(name)) or 0
            for name in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
        )
        cost = amount(usage.get("cost"))
        if cost is None and (stored or reused) and self.price is not None and call.model == self.model:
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

    async def _look_up(self) -> ModelFacts:
        return read_entry(mapping(await self._fetch(f"/v1/models/{quote(self.model, safe='')}")))


def _marked_for_caching(turn: dict[str, Any]) -> dict[str, Any]:
    block = {"type": "text", "text": turn["content"], "cache_control": {"type": "ephemeral"}}
    return {"role": turn["role"], "content": [block]}


def _join(blocks: object, kind: str) -> str:
    return "".join(b[kind] for b in mappings(blocks) if b.get("type") == kind and isinstance(b.get(kind), str))
