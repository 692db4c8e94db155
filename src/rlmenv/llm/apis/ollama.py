"""This module speaks Ollama's own chat API, and holds all that is particular to Ollama. It was tried on 0.24.0.

Ollama loads a model with a window of its own choosing. Its OpenAI-compatible API then drops old messages, or the middle
of a prompt, to fit that window, and reports no error. Only its own API can be told to refuse instead.
"""

from collections.abc import Mapping
from typing import Any

from rlmenv.llm.apis.base import ChatRequest, as_count, as_object, as_objects, as_text, given, merged, with_tool_calls
from rlmenv.llm.base import Reply
from rlmenv.llm.http_errors import AttemptError, Cause

FINGERPRINT = "fp_ollama"
DEFAULT_WINDOW = 4096  # Ollama's docs/context-length.mdx, for a machine with under 24 GiB of GPU memory.
ADVICE = "For a larger window, start Ollama with OLLAMA_CONTEXT_LENGTH set, as in OLLAMA_CONTEXT_LENGTH=32768."
OTHER_API = (
    "So its OpenAI-compatible API is used, which ignores num_ctx and may cut a long prompt. "
    'If that is one of its own options, write it as {"options": {"NAME": VALUE}}.'
)

_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty"}
_OWN_FIELDS = {"options", "keep_alive", "think", "format"}
_REFUSE_OVERFLOW = {"stream": False, "truncate": False, "shift": False}


class OllamaChat:
    """This is the API. `extra_body={"options": {"num_ctx": N}}` chooses the window."""

    def url(self, base_url: str) -> str:
        return _own_url(base_url, "chat")

    def write(self, request: ChatRequest) -> dict[str, Any]:
        options = request.options
        think = False if options.thinking is False or options.reasoning_effort == "none" else options.reasoning_effort
        messages = request.messages_with(lambda images, _: {"images": [image.base64 for image in images]})
        body: dict[str, Any] = {"model": request.model, "messages": messages, **_REFUSE_OVERFLOW}
        body |= given(think=options.thinking if think is None else think, format=request.schema)
        sampling = {name: value for name, value in request.extra.items() if name in _SAMPLING_FIELDS}
        body = merged(body, {name: value for name, value in request.extra.items() if name in _OWN_FIELDS})
        return merged(body, {"options": request.sampling | sampling | {"num_predict": request.max_tokens}})

    def read(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        if not isinstance(message := body.get("message"), dict):
            raise AttemptError(Cause.GARBLED, "the body has no message")
        if not body.get("done"):
            raise AttemptError(Cause.BUSY, "the reply broke off")
        return Reply(
            with_tool_calls(as_text(message.get("content")), message.get("tool_calls")),
            as_count(body.get("prompt_eval_count")),
            as_count(body.get("eval_count")),
            truncated=body.get("done_reason") == "length",
            reasoning=as_text(message.get("thinking")),
        )


def unknown_fields(extra: Mapping[str, Any]) -> list[str]:
    """List the fields for which this API has no place. They may be meant for OpenAI's."""
    return sorted(extra.keys() - _SAMPLING_FIELDS - _OWN_FIELDS)


def may_serve(listing: object, model: str) -> bool:
    """Say whether a model listing may be Ollama's, which gives every name a tag."""
    return any(entry.get("id") == _tagged(model) for entry in as_objects(as_object(listing).get("data")))


def running_models_url(base_url: str) -> str:
    """Give the address that lists the loaded models with their windows."""
    return _own_url(base_url, "ps")


def model_details_url(base_url: str) -> str:
    """Give the address that describes the model which is posted to it."""
    return _own_url(base_url, "show")


def require_vision(details: object) -> None:
    """Raise unless a model's details say that it can see. Ollama may drop the images of any other, and answer."""
    if not (isinstance(able := as_object(details).get("capabilities"), list) and "vision" in able):
        raise AttemptError(Cause.IMAGE, "Ollama does not list vision among its capabilities")


def window_in(running: object, model: str) -> int | None:
    """Read the window with which `model` is loaded."""
    entries = (entry for entry in as_objects(as_object(running).get("models")) if entry.get("name") == _tagged(model))
    return as_count(next(entries, {}).get("context_length")) or None


def require_whole_prompt(counted: int, request: ChatRequest) -> None:
    """Raise if the count of tokens shows that the OpenAI-compatible API cut the prompt. A word takes at least one."""
    words = sum(len(message["content"].split()) for message in request.messages)
    if counted == DEFAULT_WINDOW or 0 < counted < words:
        raise AttemptError(Cause.WINDOW, f"Ollama read only {counted:,} tokens of it", advice=ADVICE)


def _own_url(base_url: str, name: str) -> str:
    return f"{base_url.removesuffix('/v1')}/api/{name}"


def _tagged(model: str) -> str:
    return model if ":" in model else f"{model}:latest"
