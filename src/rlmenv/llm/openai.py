"""The OpenAI chat API, which vLLM, SGLang, Ollama, llama.cpp and the routers also speak."""

from typing import Any

from rlmenv.llm.address import HUGGING_FACE, OPENAI
from rlmenv.llm.base import Reply
from rlmenv.llm.failures import Failure, Kind
from rlmenv.llm.hosted import Call, HostedClient
from rlmenv.llm.listing import ModelFacts, amount, count, mapping, mappings, read_listing
from rlmenv.llm.quirks import Quirks


class OpenAIClient(HostedClient):
    """A model on OpenAI or any compatible server: `OpenAIClient("http://localhost", 8000, "NAME")`."""

    _provider = OPENAI
    _sdk_name = "openai"
    _sdk_class = "AsyncOpenAI"
    _chat_path = "/chat/completions"

    def _base_path(self, path: str) -> str:
        return path.removesuffix(self._chat_path) or "/v1"

    def _request_body(self, call: Call, quirks: Quirks) -> dict[str, Any]:
        # OpenAI's own models want the newer name. Other servers may ignore it, and then write without bound.
        newer_name = OPENAI.runs(self._address) != quirks.limit_renamed
        limit = "max_completion_tokens" if newer_name else "max_tokens"
        return {"model": call.model, "messages": call.messages, limit: call.max_tokens}

    def _read_reply(self, body: dict[str, Any], call: Call) -> Reply:
        choice = next(iter(mappings(body.get("choices"))), {})
        message, ending = choice.get("message"), choice.get("finish_reason")
        if not isinstance(message, dict):
            raise Failure(Kind.GARBLED, "the body has no choices")
        if ending == "error":
            raise Failure(Kind.BUSY, str(mapping(choice.get("error")).get("message") or "the reply broke off"))
        text = _text(message.get("content"))
        if ending == "content_filter" or (not text and message.get("refusal")):  # Filtered text is only a fragment.
            raise Failure(Kind.WITHHELD, _text(message.get("refusal")) or "a content filter stopped it")
        thinking = "".join(_text(part.get("thinking")) for part in mappings(message.get("content")))
        usage = mapping(body.get("usage"))
        sent, written = count(usage.get("prompt_tokens")) or 0, count(usage.get("completion_tokens")) or 0
        if sent:  # Some providers count reasoning, which they bill as output, only in the total.
            written = max(written, (count(usage.get("total_tokens")) or 0) - sent)
        return Reply(
            text,
            sent,
            written,
            cost_usd=amount(usage.get("cost")),
            truncated=ending == "length",
            reasoning=_text(message.get("reasoning_content")) or _text(message.get("reasoning")) or thinking,
            cached_input_tokens=count(mapping(usage.get("prompt_tokens_details")).get("cached_tokens")) or 0,
        )

    async def _look_up(self) -> ModelFacts:
        if OPENAI.runs(self._address):
            return ModelFacts()  # Its listing has only names.
        return read_listing(await self._fetch("/models"), self.model)


def _text(content: object) -> str:
    """Content comes as a string, a list of parts, or null."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in mappings(content) if isinstance(part.get("text"), str))


class HuggingFaceClient(OpenAIClient):
    """A model on Hugging Face Inference Providers."""

    _provider = HUGGING_FACE
