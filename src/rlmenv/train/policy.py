"""The model under training, as a client that answers many episodes in one batch."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from rlmenv.errors import ContextWindowError, ModelUnavailableError, describe
from rlmenv.llm.base import LLMClient, Reply
from rlmenv.llm.messages import alternate
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.train.sampling import Draw, Sampler
from rlmenv.types import Message, Price

_QUIET_S = 0.1  # A batch that is not full starts once no call has come for this long.
_MOST_PADDING = 200  # Tokens. Prompts that differ by more go in separate batches.
_MOST_CHARACTERS_PER_TOKEN = 32


class Policy(LLMClient):
    """Gathers the calls of concurrent episodes on one event loop. Close it, or use `with`."""

    def __init__(self, sampler: Sampler, *, max_tokens: int, batch_size: int, seed: int = 0) -> None:
        super().__init__("local")
        self.sampler = sampler
        self.model = sampler.name
        self.max_tokens: int = max_tokens
        self.context_window = sampler.window
        self.price = Price(0, 0)
        self.small, self.briefing = sampler.small, sampler.briefing
        self._batch_size = batch_size
        self._random = Random(seed)
        self._waiting: list[tuple[Draw, asyncio.Future[None]]] = []
        self._serving: asyncio.Task[None] | None = None
        # Not a daemon thread: one that is still inside torch when Python exits aborts the process.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="rlmenv-policy")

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
        prompt = self.sampler.encoder.encode(alternate(messages))
        return reply_of(await self.draw(prompt, max_tokens, stop, Random(self._random.getrandbits(64))))

    def count_tokens(self, messages: Sequence[Message]) -> int:
        """Exact, except for a prompt that is too long beyond any doubt."""
        characters = sum(len(message["content"]) for message in messages)
        if self.context_window is not None and characters > self.context_window * _MOST_CHARACTERS_PER_TOKEN:
            return super().count_tokens(messages)
        return len(self.sampler.encoder.encode(alternate(messages)))

    async def draw(self, prompt: list[int], max_tokens: int | None, stop: Sequence[str], random: Random) -> Draw:
        """Sample a reply to these ids, in the next batch."""
        longest = min(max_tokens or self.max_tokens, self.max_tokens)
        if self.context_window is not None:
            longest = min(longest, self.context_window - len(prompt))
            if longest < 1:
                raise ContextWindowError(
                    f"The prompt has {len(prompt):,} tokens, but the window of {self.model} holds "
                    f"{self.context_window:,}, reply included. Send less text."
                )
        draw, done = Draw(prompt, longest, stop, random), asyncio.get_running_loop().create_future()
        self._waiting.append((draw, done))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            await done
        finally:
            draw.cancelled.set()
        return draw

    async def _serve(self) -> None:
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < self._batch_size:
                seen = len(self._waiting)
                await asyncio.sleep(_QUIET_S)
            waiting, self._waiting = sorted(self._waiting, key=lambda call: len(call[0].prompt)), []
            while waiting:
                longest = len(waiting[0][0].prompt) + _MOST_PADDING
                batch = [call for call in waiting[: self._batch_size] if len(call[0].prompt) <= longest]
                del waiting[: len(batch)]
                await self._answer(batch)

    async def _answer(self, calls: list[tuple[Draw, asyncio.Future[None]]]) -> None:
        failure = None
        try:
            if draws := [draw for draw, done in calls if not done.done()]:
                await asyncio.wrap_future(self._worker.submit(self.sampler.sample, draws))
        except Exception as error:
            failure = ModelUnavailableError(f"The model {self.model} failed: {describe(error)}")
            failure.__cause__ = error
        for done in (done for _, done in calls if not done.done()):
            if failure is None:
                done.set_result(None)
            else:
                done.set_exception(failure)

    def close(self) -> None:
        """Wait until the model is idle, so that its owner may change it."""
        self._worker.shutdown()

    def __enter__(self) -> "Policy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def reply_of(draw: Draw) -> Reply:
    reasoning, text = split_reasoning(draw.text)
    return Reply(text, len(draw.prompt), len(draw.ids), truncated=not draw.finished, reasoning=reasoning)
