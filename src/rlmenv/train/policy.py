"""This module makes the model under training a client, which answers many episodes in one batch."""

import asyncio
from collections.abc import Sequence
from random import Random
from typing import Any

from rlmenv.errors import ContextWindowError, ModelError
from rlmenv.llm.base import Reply
from rlmenv.llm.generation import Draw, Sampler, reply_of
from rlmenv.llm.local import SamplerClient
from rlmenv.llm.user_errors import LONG_PROMPT_TOKENS, is_out_of_memory
from rlmenv.types import Message

QUIET_S = 0.1  # A batch that is not full starts once no call has come for this long.
_MOST_PADDING = 200  # Tokens. Prompts that differ by more go in separate batches.


class Policy(SamplerClient):
    """A policy gathers the calls of concurrent episodes on one event loop into batches. Close it, or use `with`."""

    def __init__(self, sampler: Sampler, *, max_tokens: int, batch_size: int, seed: int = 0) -> None:
        super().__init__(sampler.name, max_tokens)
        self._attach(sampler)
        self.sampler = sampler
        self._batch_size = batch_size
        self._random = Random(seed)
        self._waiting: list[tuple[Draw, asyncio.Future[None]]] = []
        self._batching: asyncio.Task[None] | None = None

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
        prompt = self._encode(self.sampler.encoder, messages)
        return reply_of(await self.draw(prompt, max_tokens, stop, Random(self._random.getrandbits(64))))

    async def draw(self, prompt: list[int], max_tokens: int | None, stop: Sequence[str], random: Random) -> Draw:
        """Sample a reply to these ids, in the next batch."""
        longest = self._fit_to_window(prompt, self._reply_limit(max_tokens))
        draw, done = Draw(prompt, longest, stop, random), asyncio.get_running_loop().create_future()
        self._waiting.append((draw, done))
        if self._batching is None or self._batching.done():
            self._batching = asyncio.create_task(self._run_batches())
        try:
            await done
        finally:
            draw.cancelled.set()
        return draw

    async def _run_batches(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._batch_size:
                seen = len(self._waiting)
                await asyncio.sleep(QUIET_S)
            waiting, self._waiting = sorted(self._waiting, key=lambda call: len(call[0].prompt)), []
            while waiting:
                longest = len(waiting[0][0].prompt) + _MOST_PADDING
                batch = [call for call in waiting[: self._batch_size] if len(call[0].prompt) <= longest]
                del waiting[: len(batch)]
                await self._run_batch(batch)

    async def _run_batch(self, calls: list[tuple[Draw, asyncio.Future[None]]]) -> None:
        calls = [(draw, done) for draw, done in calls if not done.done()]
        failure = await self._sample([draw for draw, _ in calls]) if calls else None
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

    async def _sample(self, draws: list[Draw]) -> ModelError | None:
        """Complete the draws, or say why not. A policy can choose long prompts, so they are no outage."""
        try:
            await asyncio.wrap_future(self._worker.submit(self.sampler.sample, draws))
        except Exception as error:
            if is_out_of_memory(error) and (size := sum(len(draw.prompt) for draw in draws)) >= LONG_PROMPT_TOKENS:
                return ContextWindowError(f"The prompt has {size:,} tokens, and {self.model} ran out of memory.")
            failure = self._crash(error)
            failure.__cause__ = error
            return failure
        return None

    def close(self) -> None:
        """Wait until the model is idle, so that its owner may change it."""
        self._worker.shutdown()

    def __enter__(self) -> "Policy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
