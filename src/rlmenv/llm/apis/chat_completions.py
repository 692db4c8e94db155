"""This module speaks OpenAI's Chat Completions API, as do vLLM, SGLang, llama.cpp, Gemini and the routers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.errors import NO_TEXT
from rlmenv.llm.apis import ollama
from rlmenv.llm.apis.base import (
    ChatRequest,
    as_amount,
    as_count,
    as_object,
    as_objects,
    as_text,
    given,
    merged,
    with_tool_calls,
)
from rlmenv.llm.base import Reply
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.llm.images import Image
from rlmenv.llm.request_options import RequestOptions

PATH = "/chat/completions"

# The values of `finish_reason` that do not end a whole reply.
_CUT_SHORT = (
    "length",
    "repetition",  # vLLM's FinishReason: the model was looping.
)
_BROKEN_OFF = (
    "error",  # OpenRouter
    "abort",  # vLLM's FinishReason, and SGLang's protocol.py: as when a trainer updates the weights.
    "server_interrupted",  # SGLang's protocol.py
    *("aborted", "insufficient_system_resource"),  # DeepSeek
)
_EFFORT_OF_SWITCH = {False: "none", True: "medium", None: None}  # The openai SDK's ReasoningEffort.


@dataclass(frozen=True, slots=True)
class ChatCompletions:
    """This is the API in one server's dialect.

    Attributes:
        newer_limit_name: Whether the limit is `max_completion_tokens`. OpenAI's own models need that name. Other
            servers may ignore it, and then write without bound.
        has_chat_template: Whether thinking is switched in the chat template, as on vLLM, SGLang and llama.cpp.
    """

    newer_limit_name: bool
    has_chat_template: bool

    def url(self, base_url: str) -> str:
        return base_url + PATH

    def write(self, request: ChatRequest) -> dict[str, Any]:
        effort, template = thinking_fields(request.options, self.has_chat_template)
        limit = "max_completion_tokens" if self.newer_limit_name else "max_tokens"
        messages = request.messages_with(_with_images)
        body: dict[str, Any] = {"model": request.model, "messages": messages, limit: request.max_tokens}
        body |= request.sampling | given(reasoning_effort=effort, chat_template_kwargs=template)
        if request.schema is not None:
            form = {"name": "reply", "schema": request.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        return merged(body, request.extra)

    def read(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        choice = next(iter(as_objects(body.get("choices"))), {})
        message, ending = choice.get("message"), choice.get("finish_reason")
        if not isinstance(message, dict):
            raise AttemptError(Cause.GARBLED, "the body has no choices")
        if ending in _BROKEN_OFF:
            problem = as_object(choice.get("error")).get("message") or f"the reply broke off with {ending!r}"
            raise AttemptError(Cause.BUSY, str(problem))
        text = with_tool_calls(as_text(message.get("content")), message.get("tool_calls"))
        thinking = "".join(as_text(part.get("thinking")) for part in as_objects(message.get("content")))
        usage = as_object(body.get("usage"))
        sent, written = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
        if sent:  # Some providers count reasoning, which they bill as output, only in the total.
            written = max(written, as_count(usage.get("total_tokens")) - sent)
        if body.get("system_fingerprint") == ollama.FINGERPRINT:
            ollama.require_whole_prompt(sent, request)
        cache = as_object(usage.get("prompt_tokens_details"))
        reply = Reply(
            NO_TEXT if message.get("content") is None and not text else text,
            sent,
            written,
            cost_usd=as_amount(usage.get("cost")),
            truncated=ending in _CUT_SHORT,
            reasoning=as_text(message.get("reasoning_content")) or as_text(message.get("reasoning")) or thinking,
            cached_input_tokens=as_count(cache.get("cached_tokens")),
            cache_write_tokens=as_count(cache.get("cache_write_tokens")),
        )
        if ending == "content_filter" or (not text and message.get("refusal")):  # Filtered text is only a fragment.
            reason = as_text(message.get("refusal")) or "a content filter stopped it"
            raise AttemptError(Cause.WITHHELD, reason, withheld=reply)
        return reply


def _with_images(images: Sequence[Image], text: str) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image.data_url}} for image in images]
    return {"content": [*parts, {"type": "text", "text": text}]}


def thinking_fields(options: RequestOptions, has_chat_template: bool) -> tuple[str | None, dict[str, bool]]:
    """Give the reasoning effort and the chat template's arguments. With no template, the effort is the only switch."""
    if has_chat_template:
        return options.reasoning_effort, given(enable_thinking=options.thinking)
    switch = _EFFORT_OF_SWITCH[options.thinking]
    return switch if options.thinking is False else options.reasoning_effort or switch, {}
