"""The blocking side of a policy: sample a batch of replies from a transformers model, and keep their ids."""

import inspect
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random
from typing import Any

from rlmenv.llm.base import SMALL_MODEL_PARAMETERS
from rlmenv.llm.local_files import BRIEFING_KEY
from rlmenv.llm.local_tokens import ChatEncoder

_PREFILL_TOKENS = 4096  # In one forward pass, over all its rows. It bounds memory, and the wait after Ctrl-C.
_THINK, _THOUGHT = "<think>", "</think>"


@dataclass(eq=False)
class Draw:
    """One reply to sample. The sampler fills in the fields from `ids` on."""

    prompt: list[int]
    max_tokens: int
    stop: Sequence[str]
    random: Random
    cancelled: threading.Event = field(default_factory=threading.Event)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finished: bool = False

    @property
    def is_open(self) -> bool:
        return not (self.finished or len(self.ids) >= self.max_tokens or self.cancelled.is_set())


class Sampler:
    """Samples from the whole distribution at `temperature`, or greedily at 0. It serves one thread at a time."""

    def __init__(self, model: Any, tokenizer: Any, temperature: float = 0.0) -> None:
        self._model = model
        self._temperature = temperature
        self.encoder = ChatEncoder(tokenizer)
        self.end_tokens = end_tokens_of(model, tokenizer)
        self.name: str = model.name_or_path or "policy"
        self.small: bool = model.num_parameters() < SMALL_MODEL_PARAMETERS
        self.briefing: str | None = getattr(model.config, BRIEFING_KEY, None)
        self.window: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    def sample(self, draws: Sequence[Draw]) -> None:
        """Complete every draw. One that ends leaves the batch at once."""
        import torch

        device = self._model.device
        # Mixed precision casts each weight once for as long as the outermost such block lasts, not once per token.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            prompts = list(dict.fromkeys(tuple(draw.prompt) for draw in draws))
            batch = _Batch(self._model)
            if not batch.prefill(prompts, draws):
                return
            batch.select([prompts.index(tuple(draw.prompt)) for draw in draws])
            while True:
                self._choose(batch.logits, draws)
                rows = [row for row, draw in enumerate(draws) if draw.is_open]
                if not rows:
                    return
                if len(rows) < len(draws):
                    batch.select(rows)
                    draws = [draws[row] for row in rows]
                batch.extend([draw.ids[-1:] for draw in draws])

    def _choose(self, logits: Any, draws: Sequence[Draw]) -> None:
        """Each draw has its own random stream, so a reply does not depend on which others share its batch."""
        import torch

        logprobs = (logits.float() / (self._temperature or 1.0)).log_softmax(-1)
        if self._temperature:
            totals = logprobs.exp().cumsum(-1)
            points = totals.new_tensor([[1.0 - draw.random.random()] for draw in draws]) * totals[:, -1:]
            chosen = torch.searchsorted(totals, points)
        else:
            chosen = logprobs.argmax(-1, keepdim=True)
        for draw, [token], [logprob] in zip(draws, chosen.tolist(), logprobs.gather(1, chosen).tolist(), strict=True):
            draw.ids.append(token)
            draw.logprobs.append(logprob)
            self._read(draw)

    def _read(self, draw: Draw) -> None:
        draw.finished = draw.ids[-1] in self.end_tokens
        opening = _THINK if self.encoder.decode(draw.prompt[-4:]).rstrip().endswith(_THINK) else ""
        text = draw.text = opening + self.encoder.decode(draw.ids[:-1] if draw.finished else draw.ids)
        start = text.find(_THOUGHT) if text.lstrip().startswith(_THINK) else 0
        if start >= 0 and (ends := [at + len(stop) for stop in draw.stop if (at := text.find(stop, start)) >= 0]):
            draw.text, draw.finished = text[: min(ends)], True


def end_tokens_of(model: Any, tokenizer: Any) -> list[int]:
    """The ids that end a reply, the tokenizer's own first."""
    ends = model.generation_config.eos_token_id
    found = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    return [token for token in dict.fromkeys(found) if token is not None]


def _shared_length(rows: Sequence[Sequence[int]]) -> int:
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))


class _Batch:
    """Rows of tokens with their attention state. `logits` predicts each row's next token."""

    def __init__(self, model: Any) -> None:
        import torch
        from transformers import DynamicCache

        self._model = model
        self._cache: Any = DynamicCache(config=model.config)
        is_renamed = "cache" in inspect.signature(type(model).forward).parameters
        self._cache_name = "cache" if is_renamed else "past_key_values"
        self._mask = torch.ones((1, 0), dtype=torch.long, device=model.device)
        self.logits: Any = None

    def prefill(self, prompts: list[tuple[int, ...]], draws: Sequence[Draw]) -> bool:
        """Read the prompts, and what they all begin with only once. False if nobody wants the replies any more."""
        from transformers import DynamicLayer

        # Sharing puts the padding inside each row, which sliding windows and recurrent layers cannot pass over.
        can_share = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        shared = _shared_length([prompt[:-1] for prompt in prompts]) if can_share else 0
        for start in range(0, shared, _PREFILL_TOKENS):
            self.extend([prompts[0][start : min(shared, start + _PREFILL_TOKENS)]])
        self.select([0] * len(prompts))
        width = max(map(len, prompts)) - shared
        rows = [[None] * (shared + width - len(prompt)) + list(prompt[shared:]) for prompt in prompts]
        step = max(1, _PREFILL_TOKENS // len(rows))
        for start in range(0, width, step):
            if not any(draw.is_open for draw in draws):
                return False
            self.extend([row[start : start + step] for row in rows])
        return True

    def extend(self, rows: Sequence[Sequence[int | None]]) -> None:
        """Add as many tokens to each row. `None` is padding."""
        import torch

        ids = self._mask.new_tensor([[token or 0 for token in row] for row in rows])
        real = self._mask.new_tensor([[token is not None for token in row] for row in rows])
        self._mask = torch.cat([self._mask, real], dim=1)
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self.logits = output.logits[:, -1]

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row may be named several times."""
        index = self._mask.new_tensor(rows)
        self._mask = self._mask[index]
        if self.logits is not None:
            self._cache.reorder_cache(index)
            self.logits = self.logits[index]
