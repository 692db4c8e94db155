"""This module speaks Anthropic's Messages API, as do Bedrock and Vertex. Fields are as in the anthropic SDK."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlmenv.llm.apis.base import ChatRequest, as_amount, as_count, as_object, as_objects, as_text, given, merged
from rlmenv.llm.base import Reply
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.llm.images import Image
from rlmenv.types import Price

PATH = "/v1/messages"

_THINKING = {True: {"type": "adaptive"}, False: {"type": "disabled"}, None: None}
_CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "pause_turn")
_WITHHELD = ("refusal", "schema_enforcement_failed")  # Any text is a fragment, and no answer.

# The usual rates for cached input, as multiples of the input price.
_CACHE_WRITE_RATE = 1.25
_CACHE_READ_RATE = 0.1


@dataclass(frozen=True, slots=True)
class AnthropicMessages:
    """This is the API. A `flat_price` has no rates for the cache, so the usual ones are applied to it."""

    flat_price: Price | None

    def url(self, base_url: str) -> str:
        return base_url + PATH

    def write(self, request: ChatRequest) -> dict[str, Any]:
        body: dict[str, Any] = {"model": request.model, "max_tokens": request.max_tokens}
        turns = request.messages_with(_with_images)
        if turns[0]["role"] == "system":
            body["system"] = turns.pop(0)["content"]
        if len(turns) > 1:
            # Writing to the cache costs extra, so a lone prompt is not marked. The last assistant turn is marked
            # too, in case the caller rewrites its last message before the next call.
            turns[-2:] = map(_marked_for_caching, turns[-2:])
        form = None if request.schema is None else {"type": "json_schema", "schema": request.schema}
        output = given(effort=request.options.reasoning_effort, format=form)
        body |= request.sampling | given(thinking=_THINKING[request.options.thinking], output_config=output)
        return merged(body | {"messages": turns}, request.extra)

    def read(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        if not isinstance(body.get("content"), list):
            raise AttemptError(Cause.GARBLED, "the body has no content")
        ending = body.get("stop_reason")
        usage = as_object(body.get("usage"))
        fresh, stored, reused, written = (
            as_count(usage.get(name))
            for name in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
        )
        reply = Reply(
            _join(body["content"], "text"),
            fresh + stored + reused,
            written,
            cost_usd=as_amount(usage.get("cost")),
            truncated=ending in _CUT_SHORT,
            reasoning=_join(body["content"], "thinking"),
            cached_input_tokens=reused,
            cache_write_tokens=stored,
        )
        if reply.cost_usd is None and self.flat_price is not None and (stored or reused):
            weighted = round(fresh + stored * _CACHE_WRITE_RATE + reused * _CACHE_READ_RATE)
            reply = replace(reply, cost_usd=self.flat_price.cost(weighted, written))
        if ending in _WITHHELD:
            reason = as_object(body.get("stop_details")).get("explanation") or ending
            raise AttemptError(Cause.WITHHELD, str(reason), withheld=reply)
        return reply


def _with_images(images: Sequence[Image], text: str) -> dict[str, Any]:
    sources = ({"type": "base64", "media_type": image.info.media_type, "data": image.base64} for image in images)
    return {"content": [*({"type": "image", "source": source} for source in sources), {"type": "text", "text": text}]}


def _marked_for_caching(turn: dict[str, Any]) -> dict[str, Any]:
    block = {"type": "text", "text": turn["content"], "cache_control": {"type": "ephemeral"}}
    return {"role": turn["role"], "content": [block]}


def _join(blocks: object, kind: str) -> str:
    return as_text([block for block in as_objects(blocks) if block.get("type") == kind], kind)
