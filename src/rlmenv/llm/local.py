"""A model that runs in this process, through transformers."""

import asyncio
import functools
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlmenv.checks import require_amount, require_count
from rlmenv.concurrency import Limiter, in_thread
from rlmenv.errors import ConfigError, ContextWindowError, ModelAccessError, ModelError, describe
from rlmenv.llm.base import SMALL_MODEL_PARAMETERS, LLMClient, Reply, byte_ceiling
from rlmenv.llm.local_files import declared_briefing, require_local_extra, resolve_source
from rlmenv.llm.local_model import Job, LocalModel, fetch
from rlmenv.llm.messages import alternate
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.types import Message, Price

_MOST_CHARACTERS_PER_TOKEN = 32


class LocalClient(LLMClient):
    """A Hugging Face model, by hub id or folder. It loads on first use and answers one call at a time.

    `context_window` may lower the model's own. `device` and `dtype` take torch's names; the default is the fastest
    that the machine has.
    """

    def __init__(
        self,
        model: str,
        *,
        system_prompt: str | None = None,
        temperature: float = 0.0,
        max_tokens: int = 512,
        context_window: int | None = None,
        price: Price | None = None,
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__("local")
        require_amount("temperature", temperature, allow_zero=True)
        require_count("max_tokens", max_tokens)
        require_count("context_window", context_window, optional=True)
        self._source = resolve_source(model)
        require_local_extra()
        self.model = model
        self.system_prompt = system_prompt
        self.temperature = temperature
        self.max_tokens: int = max_tokens
        self.context_window = context_window
        self.price = price or Price(0, 0)
        self.briefing = declared_briefing(self._source)
        self._device, self._dtype = device, dtype
        self._loaded: LocalModel | None = None
        self._loading = Limiter(1)
        # Not a daemon thread: one that is still inside torch when Python exits aborts the process.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="rlmenv-model")

    def __repr__(self) -> str:
        return f"LocalClient({self.model!r})"

    def __deepcopy__(self, memo: object) -> "LocalClient":
        return self  # A copy of its owner must not load the weights again.

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        """It travels by name, and each process loads its own weights."""
        names = ("system_prompt", "temperature", "max_tokens", "context_window", "price")
        options = {name: getattr(self, name) for name in names}
        return functools.partial(type(self), device=self._device, dtype=self._dtype, **options), (self.model,)

    async def prepare(self) -> None:
        """Download and load the weights, unless that is done."""
        await self._load()

    async def complete(self, prompt: str, **kwargs: Any) -> str:
        """Answer one prompt. `max_tokens`, `temperature` and `stop` override this client's own."""
        messages = [{"role": "user", "content": prompt}]
        max_tokens, temperature = kwargs.get("max_tokens") or self.max_tokens, kwargs.get("temperature")
        return (await self._generate(messages, max_tokens, temperature, kwargs.get("stop") or ())).text

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        if model and model not in (self.model, f"local:{self.model}"):
            raise ModelError(f"Only {self.model} is loaded, not {model!r}. Leave `model` out.")
        return await self._generate(messages, min(max_tokens or self.max_tokens, self.max_tokens), None, stop)

    def count_tokens(self, messages: Sequence[Message]) -> int:
        """Exact once the model is loaded, except for a prompt that is too long beyond any doubt."""
        if self._loaded is None or self._far_too_long(messages):
            return super().count_tokens(messages)
        return len(self._loaded.encoder.encode(alternate(messages, self.system_prompt)))

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        if self._loaded is None:
            return byte_ceiling(alternate(messages, self.system_prompt))
        return self.count_tokens(messages)

    def _far_too_long(self, messages: Sequence[Message]) -> bool:
        """Tokenizing megabytes takes seconds, only to refuse them."""
        characters = sum(len(message["content"]) for message in messages)
        return self.context_window is not None and characters > self.context_window * _MOST_CHARACTERS_PER_TOKEN

    async def _load(self) -> LocalModel:
        async with self._loading:
            if self._loaded is None:
                try:
                    tokenizer = await in_thread(fetch, self._source)
                    loading = self._worker.submit(LocalModel, self._source, tokenizer, self._device, self._dtype)
                    loaded = await asyncio.wrap_future(loading)
                except Exception as error:
                    raise load_error(self.model, error) from error
                self.context_window = min(filter(None, (self.context_window, loaded.context_window)), default=None)
                self.small = loaded.parameters < SMALL_MODEL_PARAMETERS
                self.briefing = declared_briefing(self._source)  # A hub model's config has only now arrived.
                self._loaded = loaded
            return self._loaded

    async def _generate(
        self, messages: Sequence[Message], max_tokens: int, temperature: float | None, stop: Sequence[str]
    ) -> Reply:
        loaded = await self._load()
        prompt = [] if self._far_too_long(messages) else loaded.encoder.encode(alternate(messages, self.system_prompt))
        if self.context_window is not None:
            size = len(prompt) or self.count_tokens(messages)
            if size >= self.context_window:
                raise ContextWindowError(
                    f"The prompt has {'' if prompt else 'about '}{size:,} tokens, but the window of {self.model} "
                    f"holds {self.context_window:,}, reply included. Send less text."
                )
            max_tokens = min(max_tokens, self.context_window - size)
        job = Job(
            prompt,
            max_tokens,
            self.temperature if temperature is None else temperature,
            [stop] if isinstance(stop, str) else list(filter(None, stop)),
            conversation=len(messages) > 1,
            cancelled=threading.Event(),
        )
        try:
            generated = await asyncio.wrap_future(self._worker.submit(loaded.generate, job))
        except Exception as error:
            raise ModelError(f"The local model {self.model} failed: {describe(error)}") from error
        finally:
            job.cancelled.set()
        reasoning, text = split_reasoning(generated.text)
        return Reply(
            text,
            len(prompt),
            generated.output_tokens,
            truncated=generated.truncated,
            reasoning=reasoning,
            cached_input_tokens=generated.reused_tokens,
        )


def load_error(model: str, error: Exception) -> Exception:
    first_line = str(error).strip().partition("\n")[0]
    cause = first_line.partition(". ")[0].rstrip(".")[:300] or type(error).__name__
    if isinstance(error, ImportError):
        return ConfigError(f'Cannot load {model} ({cause}). Run `pip install ".[local]"` in the rlmenv folder.')
    return ModelAccessError(
        f"Cannot load the local model {model} ({cause}). Check the id or folder and the network; "
        "a gated model needs HF_TOKEN."
    )
