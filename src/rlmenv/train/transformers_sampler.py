"""The sampler for a transformers model in this process. It runs the token loop that `local:` models use."""

from collections.abc import Sequence
from typing import Any

from rlmenv.llm.generation import Cutoffs, Draw, Sampler
from rlmenv.train.batching import BatchingSampler
from rlmenv.train.types import Sampling


class TransformersSampler(BatchingSampler):
    """A `TokenSampler` for a loaded transformers model, which answers up to `batch_size` concurrent calls at once.

    A temperature of 0 is greedy. Log-probabilities are those at the temperature, before any cutoff or penalty. Close
    the sampler, or use `with`, before you change the weights.

    Attributes:
        traits: What the model says of itself, such as its window.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        batch_size: int = 32,
        seed: int = 0,
    ) -> None:
        self._sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty)
        self._sampler = Sampler(model, tokenizer, temperature)
        self._cutoffs = Cutoffs(top_k, top_p, min_p)
        self.traits = self._sampler.traits
        super().__init__(self.traits.name, batch_size=batch_size, seed=seed)

    def _sample_batch(self, draws: Sequence[Draw]) -> None:
        for draw in draws:
            draw.cutoffs, draw.repetition_penalty = self._cutoffs, self._sampling.repetition_penalty
        self._sampler.sample(draws)
