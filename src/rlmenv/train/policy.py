"""The model under training as a client: a `TokenSampler` with the tokenizer that turns messages into its ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlmenv.errors import NoReplyError
from rlmenv.llm.base import Reply
from rlmenv.llm.generation import ModelTraits, read_ids
from rlmenv.llm.local import SamplerClient
from rlmenv.llm.reasoning import SampledReply
from rlmenv.llm.weights import declared_briefing
from rlmenv.train.chat_format import ChatFormat
from rlmenv.train.types import Sample, TokenSampler
from rlmenv.types import Message


class Policy(SamplerClient):
    """A client that answers with a `TokenSampler`.

    `model` is the transformers model behind a sampler that does not hold it, such as a server. It gives the window, the
    size and the briefing. Without it, the briefing is the one that the tokenizer's folder declares.
    """

    def __init__(
        self,
        sampler: TokenSampler,
        tokenizer: Any,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        model: Any = None,
        max_tokens: int = 256,
    ) -> None:
        traits = getattr(sampler, "traits", None) if model is None else ModelTraits.of(model, tokenizer)
        traits = traits or ModelTraits(briefing=declared_briefing(getattr(tokenizer, "name_or_path", "")))
        super().__init__(traits.name, max_tokens)
        self.sampler = sampler
        self.format = ChatFormat.of(tokenizer, chat_template_kwargs)
        self.end_tokens = traits.end_tokens or (tokenizer.eos_token_id,)
        self._attach(traits, self.format)

    async def prepare(self) -> None:
        """Learn the sampler's window, which a server must be asked for."""
        if prepare := getattr(self.sampler, "prepare", None):
            await prepare()
        windows = self.context_window, getattr(self.sampler, "window", None)
        self.context_window = min(filter(None, windows), default=None)

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        return (await self.chat([{"role": "user", "content": prompt}], max_tokens=kwargs.get("max_tokens"))).text

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        prompt = self._encode(self.format, messages)
        sample, text = await self.sample(prompt, self._reply_limit(max_tokens), stop)
        return SampledReply.of(text, prompt, sample.ids, sample.truncated)

    async def sample(self, prompt: list[int], max_tokens: int, stop: Sequence[str]) -> tuple[Sample, str]:
        """Sample a reply that fits the window, and give it with its text. A stop inside a thought does not end it."""
        longest = self._fit_to_window(prompt, max_tokens)
        ids: list[int] = []
        logprobs: list[float] = []
        while True:
            part = await self.sampler.sample(prompt + ids, max_tokens=longest - len(ids), stop=stop)
            if len(part.ids) != len(part.logprobs):
                counts = f"{len(part.ids):,} ids and {len(part.logprobs):,} log-probabilities"
                raise NoReplyError(f"The sampler gave {counts}. A Sample needs one log-probability for each id.")
            ids, logprobs = [*ids, *part.ids], [*logprobs, *part.logprobs]
            text, is_whole = read_ids(self.format, prompt, ids, stop, self.end_tokens)
            has_ended = is_whole or part.truncated or not part.ids or self.format.is_special(ids[-1])
            if has_ended or not any(each in text for each in stop):
                return Sample(ids, logprobs, part.truncated and not is_whole), text
            if len(ids) >= longest:
                return Sample(ids, logprobs, truncated=True), text
