"""This module defines the chat protocol that every model follows, and estimates tokens where none are counted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlmenv.types import Message, Price

SMALL_MODEL_PARAMETERS = 4e9

_BILLED = "_rlmenv_billed"
_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 128  # Many chat templates add a system prompt of their own.
_TEMPLATE_TOKENS_PER_MESSAGE = 16


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply holds what a model answered and the tokens that it took.

    Attributes:
        text: What the model answered, without its reasoning.
        input_tokens: The whole prompt's tokens.
        output_tokens: The reply's tokens, reasoning included.
        cost_usd: What the call cost, if the provider said so or a cache changed a stated price. See `cost_at`.
        truncated: Whether the model was stopped before it had finished, as by the token limit.
        reasoning: What the model thought first, where it shows that.
        cached_input_tokens: The part of `input_tokens` that a cache served.
        cache_write_tokens: The part of `input_tokens` that was written to a cache.
    """

    text: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None = None
    truncated: bool = False
    reasoning: str = ""
    cached_input_tokens: int = 0
    cache_write_tokens: int = field(default=0, compare=False)

    def cost_at(self, price: Price | None) -> float | None:
        """Give the call's cost in dollars: `cost_usd`, or else its tokens at `price`, such as its client's."""
        if self.cost_usd is not None or price is None:
            return self.cost_usd
        cache = self.cached_input_tokens, self.cache_write_tokens
        return price.cost_with_cache(self.input_tokens, self.output_tokens, *cache)


def set_billed(error: BaseException, usage: Reply | None) -> None:
    """Record the tokens and the cost of the call that `error` ended, where the client knows them."""
    vars(error)[_BILLED] = usage


def billed_for(error: BaseException) -> Reply | None:
    """Give what `set_billed` recorded."""
    return vars(error).get(_BILLED)


def estimate_tokens(text: str) -> int:
    """Estimate the tokens of `text`, for a model whose tokenizer we do not have."""
    return -(-len(text) // _CHARACTERS_PER_TOKEN)


def byte_ceiling(messages: Sequence[Message]) -> int:
    """Return an upper bound on a prompt's tokens, whatever the tokenizer: a token covers at least one byte."""
    sizes = (len(message["content"].encode("utf-8", "surrogatepass")) for message in messages)
    return _TEMPLATE_TOKENS + sum(size + _TEMPLATE_TOKENS_PER_MESSAGE for size in sizes)


def flatten(messages: Sequence[Message]) -> str:
    """Write a conversation as one prompt. A lone user message stays verbatim."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages[0]["content"]
    return "".join(f"[{message['role']}]\n{message['content']}\n\n" for message in messages) + "[assistant]\n"


class LLMClient:
    """This is the base class of every chat model.

    A subclass must write `complete`. Overriding `chat` as well adds real turns and exact usage.

    Attributes:
        model: The name that calls use unless they give another.
        max_tokens: The longest reply, or `None` if this client cannot bound it.
        context_window: Tokens that prompt and reply share, where known.
        price: What tokens cost, where known.
        may_report_cost: Whether replies might carry their own cost.
        small: Whether the model does better with the compact prompt.
        briefing: The form of prompt that the model was trained on, if it declares one: "full", "compact" or "bare".
    """

    model: str = ""
    max_tokens: int | None = None
    context_window: int | None = None
    price: Price | None = None
    may_report_cost: bool = False
    small: bool = False
    briefing: str | None = None

    def __init__(self, endpoint: str = "", port: int | None = None) -> None:
        self.endpoint = endpoint
        self.port = port

    @property
    def base_url(self) -> str:
        """This is the endpoint as it was given, with its port."""
        return self.endpoint if self.port is None else f"{self.endpoint}:{self.port}"

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        """Answer one prompt."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def complete(self, prompt, **kwargs)`.")

    async def prepare(self) -> None:
        """Get ready for the first call, as by loading weights or learning the window. It is cheap to repeat."""

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Continue a conversation.

        `model` names another model at the same endpoint. `max_tokens` lowers this client's own bound. `stop` is a
        hint that saves time: a client may end its reply after one of these strings, and keeps the string.
        """
        text = await self.complete(flatten(messages)) or ""
        return Reply(text, self.count_tokens(messages), estimate_tokens(text))

    def count_tokens(self, messages: Sequence[Message]) -> int:
        """Return the best count of a prompt's tokens, for checking it against the window."""
        return sum(estimate_tokens(message["content"]) for message in messages)

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        """Return a count that `chat` will not exceed as `input_tokens`, for reserving budget."""
        return self.count_tokens(messages)
