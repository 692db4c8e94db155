"""This module speaks OpenAI's Responses API, which is the only one for some models. Fields are as in the openai SDK."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.llm.apis.base import ChatRequest, as_amount, as_count, as_object, as_objects, as_text, given, merged
from rlmenv.llm.apis.chat_completions import thinking_fields
from rlmenv.llm.base import Reply
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.llm.images import Image

PATH = "/responses"


@dataclass(frozen=True, slots=True)
class Responses:
    """This is the API. Each request carries its whole conversation, and asks the server to store nothing."""

    has_chat_template: bool

    def url(self, base_url: str) -> str:
        return base_url + PATH

    def write(self, request: ChatRequest) -> dict[str, Any]:
        effort, template = thinking_fields(request.options, self.has_chat_template)
        body: dict[str, Any] = {"model": request.model, "input": request.messages_with(_with_images), "store": False}
        body |= request.sampling | {"max_output_tokens": request.max_tokens}
        body |= given(reasoning=given(effort=effort), chat_template_kwargs=template)
        if request.schema is not None:
            body["text"] = {
                "format": {"type": "json_schema", "name": "reply", "schema": request.schema, "strict": True}
            }
        return merged(body, request.extra)

    def read(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        if not isinstance(body.get("output"), list):
            raise AttemptError(Cause.GARBLED, "the body has no output")
        status = body.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise AttemptError(Cause.BUSY, f"the response is {status}")
        items = as_objects(body["output"])
        messages = [item.get("content") for item in items if item.get("type") == "message" and not _is_thought(item)]
        thoughts = [item.get("content") or item.get("summary") for item in items if _is_thought(item)]
        usage = as_object(body.get("usage"))
        cache = as_object(usage.get("input_tokens_details"))
        reply = Reply(
            "\n\n".join(filter(None, map(as_text, messages))),
            as_count(usage.get("input_tokens")),
            as_count(usage.get("output_tokens")),
            cost_usd=as_amount(usage.get("cost")),
            truncated=status == "incomplete",
            reasoning="\n\n".join(filter(None, map(as_text, thoughts))),
            cached_input_tokens=as_count(cache.get("cached_tokens")),
            cache_write_tokens=as_count(cache.get("cache_write_tokens")),
        )
        refusal = "".join(as_text(parts, "refusal") for parts in messages if isinstance(parts, list))
        if refusal or as_object(body.get("incomplete_details")).get("reason") == "content_filter":
            raise AttemptError(Cause.WITHHELD, refusal or "a content filter stopped it", withheld=reply)
        return reply


def _with_images(images: Sequence[Image], text: str) -> dict[str, Any]:
    parts = [{"type": "input_image", "image_url": image.data_url, "detail": "auto"} for image in images]
    return {"content": [*parts, {"type": "input_text", "text": text}]}


def _is_thought(item: dict[str, Any]) -> bool:
    """Commentary is no part of the answer. One with code stays in the text, so that the run can see that code."""
    is_aside = item.get("phase") == "commentary" and "```" not in as_text(item.get("content"))
    return is_aside or item.get("type") == "reasoning"
