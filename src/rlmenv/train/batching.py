"""The base of the samplers whose engine runs in this process, and answers many calls best as one batch."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Self

from rlmenv.errors import ContextWindowError, ModelError
from rlmenv.llm.generation import Draw
from rlmenv.llm.local import failure_of, model_thread
from rlmenv.options import Count, check
from rlmenv.train.types import Sample

QUIET_S = 0.1  # A batch that is not full starts once no call has come for this long.


class BatchingSampler:
    """A `TokenSampler` that gathers the concurrent calls of one event loop into batches. Close it, or use `with`.

    A subclass writes `_sample_batch`, which runs on one thread of its own.
    """

    _most_padding = 200  # Tokens. Prompts that differ by more go in separate batches.

    def __init__(self, name: str, *, batch_size: int, seed: int = 0) -> None:
        check("batch_size", batch_size, Count)
        self._name, self._batch_size, self._seed = name, batch_size, seed
        self._times_asked: Counter[int] = Counter()
        self._worker = model_thread()
        self._waiting: list[tuple[Draw, asyncio.Future[None]]] = []
        self._batching: asyncio.Task[None] | None = None

    def _sample_batch(self, draws: Sequence[Draw]) -> None:
        """Fill in each draw's `ids`, `logprobs` and `finished`."""
        raise NotImplementedError

    async def sample(self, prompt_ids: list[int], *, max_tokens: int, stop: Sequence[str]) -> Sample:
        """Sample a reply to these ids, in the next batch."""
        draw = Draw(list(prompt_ids), max_tokens, stop, self._random_for(prompt_ids))
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((draw, done))
        if self._batching is None or self._batching.done():
            self._batching = asyncio.create_task(self._run_batches())
        try:
            await done
        finally:
            draw.cancelled.set()
        return Sample(draw.ids, draw.logprobs, truncated=not draw.finished)

    def close(self) -> None:
        """Wait until the model is idle, so that its owner may change it."""
        self._worker.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _random_for(self, prompt_ids: list[int]) -> Random:
        """A reply's stream depends on its prompt, and not on the order in which other calls arrived."""
        prompt = hash(tuple(prompt_ids))
        self._times_asked[prompt] += 1
        return Random(f"{self._seed}/{prompt}/{self._times_asked[prompt]}")

    async def _run_batches(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._batch_size:
                seen = len(self._waiting)
                await asyncio.sleep(QUIET_S)
            waiting, self._waiting = sorted(self._waiting, key=lambda call: len(call[0].prompt)), []
            while waiting:
                longest = len(waiting[0][0].prompt) + self._most_padding
                batch = [call for call in waiting[: self._batch_size] if len(call[0].prompt) <= longest]
                del waiting[: len(batch)]
                await self._run_batch(batch)

    async def _run_batch(self, calls: list[tuple[Draw, asyncio.Future[None]]]) -> None:
        calls = [(draw, done) for draw, done in calls if not done.done()]
        failure = await self._complete([draw for draw, _ in calls]) if calls else None
        if isinstance(failure, ContextWindowError) and len(calls) > 1:
            for draw, done in calls:  # One episode's long prompts must not fail its neighbours.
                draw.ids, draw.logprobs, draw.text, draw.finished = [], [], "", False
                await self._run_batch([(draw, done)])
            return
        for done in (done for _, done in calls if not done.done()):
            if failure is None:
                done.set_result(None)
            else:
                done.set_exception(failure)

    async def _complete(self, draws: list[Draw]) -> ModelError | None:
        """Complete the draws, or say why not."""
        try:
            await asyncio.wrap_future(self._worker.submit(self._sample_batch, draws))
        except Exception as error:
            failure = failure_of(self._name, error, sum(len(draw.prompt) for draw in draws))
            failure.__cause__ = error
            return failure
        return None
