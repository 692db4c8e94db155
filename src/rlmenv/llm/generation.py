"""This module is the one token loop, on which both training and use run a local model. All of it blocks.

A `Draw` asks for one reply, and a `Sampler` completes it. Training samples many draws as one padded batch. Use samples
one at a time, and starts from the attention state that a `PrefixCache` kept from earlier calls.
"""

import copy
import functools
import inspect
import threading
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random
from typing import Any, Self

from rlmenv.llm.base import SMALL_MODEL_PARAMETERS, Reply
from rlmenv.llm.messages import ChatEncoder
from rlmenv.llm.reasoning import SampledReply, open_thought, split_reasoning
from rlmenv.llm.weights import BRIEFING_KEY

# The prompt tokens of one forward pass. They bound its memory, and the wait after Ctrl-C.
_PREFILL_TOKENS_PER_PASS = 4096
_PREFILL_TOKENS_PER_CPU_ROW = 256
_PREFILL_TOKENS_PER_GPU_ROW = 2048

_KEPT_CONVERSATION_TOKENS = 8192
_SHORTEST_PREFIX_WORTH_COPYING = 32
_LONGEST_HEADER_TOKENS = 16


@dataclass(frozen=True)
class Cutoffs:
    """Cutoffs keep unlikely tokens from being sampled. They apply in this order, and the defaults keep every token.

    Attributes:
        top_k: How many of the likeliest tokens stay, or 0 for all.
        top_p: The share of the remaining probability that stays.
        min_p: The least probability that stays, as a share of the likeliest token's.
    """

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def apply(self, probabilities: Any) -> Any:
        """Give one row of probabilities with zero for each token that is cut off. The likeliest always stays."""
        if self == Cutoffs():
            return probabilities
        ranked, tokens = probabilities.sort(descending=True)
        ranked, tokens = ranked[: self.top_k or None], tokens[: self.top_k or None]
        stays = (ranked.cumsum(0) - ranked < self.top_p * ranked.sum()) & (ranked >= self.min_p * ranked[0])
        return probabilities.new_zeros(probabilities.shape).scatter(0, tokens, ranked * stays)


@dataclass(eq=False)
class Draw:
    """A draw is one reply to sample. The sampler fills in the fields from `ids` on.

    Attributes:
        prompt: The prompt's token ids.
        max_tokens: The longest reply.
        stop: Strings that end the reply, and are kept in it.
        random: This reply's own random stream, so that it does not depend on which others share its batch.
        cutoffs: The limits on which tokens may be sampled.
        repetition_penalty: Above 1, it makes each token of the prompt and the reply less likely to come again.
        cancelled: Any thread may set this, to stop the work after the current forward pass.
        ids: The reply's token ids.
        logprobs: Each id's log-probability at the temperature, or at 1 if greedy, before any cutoff or penalty.
        text: The reply, reasoning included.
        finished: Whether an end token or a stop string ended the reply.
        cached_tokens: How many of the prompt's tokens a `PrefixCache` served.
    """

    prompt: list[int]
    max_tokens: int
    stop: Sequence[str]
    random: Random
    cutoffs: Cutoffs = Cutoffs()
    repetition_penalty: float = 1.0
    cancelled: threading.Event = field(default_factory=threading.Event)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finished: bool = False
    cached_tokens: int = 0

    @property
    def is_open(self) -> bool:
        """This is true while the reply wants another token."""
        return not (self.finished or len(self.ids) >= self.max_tokens or self.cancelled.is_set())

    @property
    def reply(self) -> Reply:
        """This is the completed draw as a client returns it."""
        return SampledReply.of(self.text, self.prompt, self.ids, not self.finished, self.cached_tokens)


class Sampler:
    """A sampler generates replies with a loaded transformers model. It serves one thread at a time.

    It samples at `temperature`, or greedily at 0. `variables` go to the chat template.
    """

    def __init__(
        self, model: Any, tokenizer: Any, temperature: float = 0.0, variables: Mapping[str, Any] | None = None
    ) -> None:
        self._model = model
        self._temperature = temperature
        self.encoder = ChatEncoder(tokenizer, variables)
        self.traits = ModelTraits.of(model, tokenizer)

    def sample(self, draws: Sequence[Draw]) -> None:
        """Complete the draws as one batch."""
        import torch

        # Mixed precision casts each weight once for as long as the outermost such block lasts, not once per token.
        with torch.no_grad(), torch.autocast(self._model.device.type, enabled=False):
            self._generate(_Batch(self._model), draws, self._temperature)

    def sample_cached(self, draw: Draw, temperature: float, cache: "PrefixCache", *, conversation: bool) -> None:
        """Complete one draw, starting from the longest prefix in `cache`, and leave its own state there."""
        import torch

        with torch.inference_mode():
            state, draw.cached_tokens = cache.take(draw.prompt)
            batch = _Batch(self._model, state, draw.cached_tokens)
            self._generate(batch, [draw], temperature)
        if batch.state is not None:
            read = (draw.prompt + draw.ids)[: batch.width]
            cache.keep(read, min(len(read), len(draw.prompt)), batch.state, conversation=conversation)

    def _generate(self, batch: "_Batch", draws: Sequence[Draw], temperature: float) -> None:
        """Read the prompts, then add a token to each reply until all have ended. One that ends leaves the batch."""
        if not batch.read_prompts(draws):
            return
        end_tokens = self.traits.end_tokens
        while True:
            for draw, (token, logprob) in zip(draws, _choose_tokens(batch.logits, draws, temperature), strict=True):
                draw.ids.append(token)
                draw.logprobs.append(logprob)
                draw.text, draw.finished = read_ids(self.encoder, draw.prompt, draw.ids, draw.stop, end_tokens)
            rows = [row for row, draw in enumerate(draws) if draw.is_open]
            if not rows:
                return
            batch.select(rows)
            draws = [draws[row] for row in rows]
            batch.extend([draw.ids[-1:] for draw in draws])


def read_ids(
    encoder: ChatEncoder, prompt: list[int], ids: list[int], stop: Sequence[str], end_tokens: Container[int]
) -> tuple[str, bool]:
    """Return the text of a reply's ids so far, reasoning included, and whether the reply is complete."""
    has_ended = bool(ids) and ids[-1] in end_tokens
    opening = open_thought(encoder.decode(prompt[-_LONGEST_HEADER_TOKENS:]))
    text = opening + encoder.decode(ids[:-1] if has_ended else ids)
    if not any(each in text for each in stop):
        return text, has_ended
    # A code block that the model drafts while thinking does not end its reply.
    reply = split_reasoning(text, cut_off=True)[1]
    surplus = [len(reply) - at - len(each) for each in stop if (at := reply.find(each)) >= 0]
    return (text[: len(text) - max(surplus)], True) if surplus else (text, has_ended)


@dataclass(frozen=True)
class ModelTraits:
    """What a loaded model says of itself.

    Attributes:
        small: Whether it does better with the compact prompt.
        window: The tokens that a prompt and its reply share.
        briefing: The form of prompt that it was trained on, if it declares one.
        end_tokens: The ids that end a reply, the tokenizer's own first.
    """

    name: str = "policy"
    small: bool = False
    window: int | None = None
    briefing: str | None = None
    end_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: Any, tokenizer: Any) -> Self:
        """Read them from a transformers model."""
        briefing = getattr(model.config, BRIEFING_KEY, None)
        return cls(
            model.name_or_path or cls.name,
            model.num_parameters() < SMALL_MODEL_PARAMETERS,
            getattr(model.config.get_text_config(), "max_position_embeddings", None),
            None if briefing is None else str(briefing),
            tuple(_end_tokens(model, tokenizer)),
        )


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return the ids that end a reply, the tokenizer's own first."""
    ends = model.generation_config.eos_token_id
    found = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    return [token for token in dict.fromkeys(found) if token is not None]


def _choose_tokens(logits: Any, draws: Sequence[Draw], temperature: float) -> list[tuple[int, float]]:
    """Choose each row's next token, and return it with its log-probability."""
    import torch

    logits = logits.float() / (temperature or 1.0)
    logprobs = logits.log_softmax(-1)
    logits = torch.stack([_penalised(row, draw) for draw, row in zip(draws, logits, strict=True)])
    if temperature:
        rows = [draw.cutoffs.apply(row) for draw, row in zip(draws, logits.softmax(-1), strict=True)]
        totals = torch.stack(rows).cumsum(-1)
        points = totals.new_tensor([[1.0 - draw.random.random()] for draw in draws]) * totals[:, -1:]
        chosen = torch.searchsorted(totals, points)
    else:
        chosen = logits.argmax(-1, keepdim=True)
    return list(zip(chosen.flatten().tolist(), logprobs.gather(1, chosen).flatten().tolist(), strict=True))


def _penalised(logits: Any, draw: Draw) -> Any:
    """Lower the logit of each token that has come before, as transformers and vLLM do."""
    if (penalty := draw.repetition_penalty) == 1.0:
        return logits
    seen, logits = list({*draw.prompt, *draw.ids}), logits.clone()
    logits[seen] = (logits[seen] / penalty).where(logits[seen] > 0, logits[seen] * penalty)
    return logits


class _Batch:
    """A batch holds rows of tokens with their attention state. `logits` predicts each row's next token.

    It starts as one row, which holds the `cached_tokens` that `state` covers.
    """

    def __init__(self, model: Any, state: Any = None, cached_tokens: int = 0) -> None:
        import torch

        self._model = model
        self._mask = torch.ones((1, cached_tokens), dtype=torch.long, device=model.device)
        self._is_padded = False
        self.state = state
        self.logits: Any = None
        # A PEFT wrapper hides the model's own arguments, and their names differ among models and releases.
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        arguments = inspect.signature(type(inner).forward).parameters
        self._state_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}

    @property
    def width(self) -> int:
        """This is the number of tokens in each row, padding included."""
        return int(self._mask.shape[1])

    def read_prompts(self, draws: Sequence[Draw]) -> bool:
        """Give each draw a row that holds its prompt. Return false if nobody wants the replies any more.

        Equal prompts are read once, and so is the prefix that all of them share.
        """
        prompts = list(dict.fromkeys(tuple(draw.prompt) for draw in draws))
        if len(prompts) > 1 and self._allows_inner_padding():
            shared = _shared_length([prompt[:-1] for prompt in prompts])
            if not self._read([prompts[0][self.width : shared]], draws):
                return False
        self.select([0] * len(prompts))
        longest = max(map(len, prompts))
        rows = [[None] * (longest - len(prompt)) + list(prompt[self.width :]) for prompt in prompts]
        if not self._read(rows, draws):
            return False
        self.select([prompts.index(tuple(draw.prompt)) for draw in draws])
        return True

    @functools.cached_property
    def _cache_layers(self) -> list[Any]:
        from transformers import DynamicCache

        return list(DynamicCache(config=self._model.config).layers)

    def _allows_inner_padding(self) -> bool:
        """A shared prefix puts the padding inside each row, which sliding windows and recurrent layers cannot skip."""
        from transformers import DynamicLayer

        return all(type(layer) is DynamicLayer for layer in self._cache_layers)

    def _attends_to_past(self) -> bool:
        """A purely recurrent model, such as Mamba, does not. It takes a mask of the new tokens alone."""
        from transformers.cache_utils import CacheLayerMixin

        return any(isinstance(layer, CacheLayerMixin) for layer in self._cache_layers)

    def _read(self, rows: Sequence[Sequence[int | None]], draws: Sequence[Draw]) -> bool:
        """Add the rows in steps that are short enough to stop between. Return false if it stopped."""
        per_row = _PREFILL_TOKENS_PER_CPU_ROW if self._model.device.type == "cpu" else _PREFILL_TOKENS_PER_GPU_ROW
        step = max(1, min(per_row, _PREFILL_TOKENS_PER_PASS // len(rows)))
        for start in range(0, len(rows[0]), step):
            if not any(draw.is_open for draw in draws):
                return False
            self.extend([row[start : start + step] for row in rows])
        return True

    def extend(self, rows: Sequence[Sequence[int | None]]) -> None:
        """Run one forward pass that adds as many tokens to each row. `None` is padding."""
        import torch

        ids = self._mask.new_tensor([[token or 0 for token in row] for row in rows])
        real = self._mask.new_tensor([[token is not None for token in row] for row in rows])
        self._mask = torch.cat([self._mask, real], dim=1)
        self._is_padded = self._is_padded or any(None in row for row in rows)
        inputs = {"input_ids": ids, self._state_name: self.state, **self._options}
        if self._is_padded:  # Otherwise the model needs neither of these, and some models accept neither.
            inputs["attention_mask"] = self._mask if self._attends_to_past() else real
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(use_cache=True, **inputs)
        self.state, self.logits = output[self._state_name], output["logits"][:, -1]

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row may be named several times."""
        if rows == list(range(len(self._mask))):
            return
        index = self._mask.new_tensor(rows)
        self._mask = self._mask[index]
        if self.state is not None:
            self.state.reorder_cache(index)
            self.logits = self.logits[index]


@dataclass(eq=False, slots=True)
class _CacheEntry:
    tokens: list[int]
    prompt_length: int
    state: Any


class PrefixCache:
    """A prefix cache keeps attention state between calls, so that a new turn pays only for its new tokens.

    It holds recent conversations, and one slot for all lone prompts, so that no number of sub-calls evicts the root.
    """

    def __init__(self, kept_tokens: int = _KEPT_CONVERSATION_TOKENS) -> None:
        self._kept_tokens = kept_tokens
        self._conversations: list[_CacheEntry] = []
        self._lone: list[_CacheEntry] = []

    def take(self, prompt: list[int]) -> tuple[Any, int]:
        """Return a state that the caller may extend and how many of `prompt`'s tokens it covers, or `(None, 0)`."""
        matches = [(_shared_length([entry.tokens, prompt]), entry) for entry in self._conversations + self._lone]
        if not matches:
            return None, 0
        shared, entry = max(matches, key=lambda match: match[0])
        if shared >= entry.prompt_length:
            # The next turn of the same conversation: nothing else will want the old state.
            (self._lone if entry in self._lone else self._conversations).remove(entry)
            state = entry.state
        elif shared >= _SHORTEST_PREFIX_WORTH_COPYING:
            state = copy.deepcopy(entry.state)
        else:
            return None, 0
        shared = min(shared, len(prompt) - 1)  # The last token must run, to predict the next.
        if surplus := len(entry.tokens) - shared:
            try:
                state.crop(-surplus)
            except (RuntimeError, ValueError, NotImplementedError, AttributeError):
                return None, 0  # Recurrent layers and full sliding windows cannot be rewound.
        return state, shared

    def keep(self, tokens: list[int], prompt_length: int, state: Any, *, conversation: bool) -> None:
        """Remember the `state` that covers `tokens`, of which the first `prompt_length` were the prompt."""
        entry = _CacheEntry(tokens, prompt_length, state)
        if not conversation:
            self._lone = [entry]
            return
        self._conversations.append(entry)
        while len(self._conversations) > 1 and sum(len(e.tokens) for e in self._conversations) > self._kept_tokens:
            del self._conversations[0]


def _shared_length(rows: Sequence[Sequence[int]]) -> int:
    """Return the length of the prefix that all rows share."""
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))
