"""This module holds the clients of models that run in this process, through transformers."""

import asyncio
import functools
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.errors import ContextWindowError, ModelError, ModelTimeoutError, ModelUnavailableError, describe
from rlmenv.llm.base import LLMClient, Reply, byte_ceiling
from rlmenv.llm.generation import Draw, ModelTraits, PrefixCache, Sampler
from rlmenv.llm.local_options import LocalOptions
from rlmenv.llm.messages import ChatEncoder, alternate
from rlmenv.llm.request_options import RequestOptions
from rlmenv.llm.user_errors import LONG_PROMPT_TOKENS, is_out_of_memory
from rlmenv.llm.weights import (
    best_device,
    best_dtype,
    declared_briefing,
    download_model,
    load_weights,
    loading_errors,
    require_local_extra,
    resolve_source,
)
from rlmenv.options import Amount, AmountOrZero, Count, CountOrZero, check
from rlmenv.types import Message, Price

_MOST_CHARACTERS_PER_TOKEN = 32


class SamplerClient(LLMClient):
    """This is the base of the clients that tokenise their own prompts: `LocalClient`, and the model under training.

    It counts tokens and fits a call into the window, so that the two cannot disagree on either.
    """

    def __init__(self, model: str, max_tokens: int, system_prompt: str | None = None) -> None:
        super().__init__("local")
        self.model = model
        self.max_tokens: int = max_tokens
        self.system_prompt = system_prompt
        self.price = Price(0, 0)
        self._encoder: ChatEncoder | None = None

    def count_tokens(self, messages: Sequence[Message]) -> int:
        """Count a prompt's tokens. That is exact once the model is loaded, unless the prompt is far too long."""
        if self._encoder is None or self._is_far_too_long(messages):
            return super().count_tokens(messages)
        return len(self._encode(self._encoder, messages))

    def _attach(self, traits: ModelTraits, encoder: ChatEncoder) -> None:
        """Take on what the loaded model says of itself. A smaller window of our own stays."""
        self.context_window = min(filter(None, (self.context_window, traits.window)), default=None)
        self.small, self.briefing, self._encoder = traits.small, traits.briefing, encoder

    def _encode(self, encoder: ChatEncoder, messages: Sequence[Message]) -> list[int]:
        if self._is_far_too_long(messages):
            raise self._window_error(f"about {super().count_tokens(messages):,}")
        return encoder.encode(alternate(messages, self.system_prompt))

    def _is_far_too_long(self, messages: Sequence[Message]) -> bool:
        """Tokenizing megabytes takes seconds, only to refuse them."""
        characters = sum(len(message["content"]) for message in messages)
        return self.context_window is not None and characters > self.context_window * _MOST_CHARACTERS_PER_TOKEN

    def _reply_limit(self, max_tokens: int | None) -> int:
        """A call may lower this client's limit, but not raise it."""
        return min(max_tokens or self.max_tokens, self.max_tokens)

    def _fit_to_window(self, prompt: list[int], max_tokens: int) -> int:
        """Return the longest reply that fits after `prompt`, or raise if none does."""
        if self.context_window is None:
            return max_tokens
        if len(prompt) >= self.context_window:
            raise self._window_error(f"{len(prompt):,}")
        return min(max_tokens, self.context_window - len(prompt))

    def _window_error(self, size: str) -> ContextWindowError:
        return ContextWindowError(
            f"The prompt has {size} tokens, but the window of {self.model} holds {self.context_window:,}, "
            "reply included. Send less text."
        )


class LocalClient(SamplerClient):
    """This client runs a Hugging Face model, named by its hub id or folder, in this process.

    The model loads on first use and answers one call at a time. `context_window` may lower the model's own. `device`
    and `dtype` take torch's names; the default is the fastest that the machine has.

    `thinking` and `reasoning_effort` go to the chat template. `extra_body` may hold `chat_template_kwargs`, `top_k`,
    `min_p` and `seed`. `timeout_s` bounds a call from when the model starts on it. `headers` is refused, and
    `max_retries` changes nothing, since there is no request that could fail in passing.
    """

    def __init__(
        self,
        model: str,
        *,
        system_prompt: str | None = None,
        temperature: float = 0.0,
        max_tokens: int = 512,
        context_window: int | None = None,
        price: Price | tuple[float, float] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        reasoning_effort: str | None = None,
        thinking: bool | None = None,
        top_p: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        max_retries: int = 0,
    ) -> None:
        check("temperature", temperature, AmountOrZero)
        check("max_tokens", max_tokens, Count)
        check("context_window", context_window, Count | None)
        check("timeout_s", timeout_s, Amount | None)
        check("max_retries", max_retries, CountOrZero)
        super().__init__(model, max_tokens, system_prompt)
        self.request_options = RequestOptions(reasoning_effort, thinking, top_p, extra_body, headers)
        self._options = LocalOptions.of(self.request_options, temperature)
        self.timeout_s, self.max_retries = timeout_s, max_retries
        self._source = resolve_source(model)
        require_local_extra()
        self.temperature = temperature
        self.context_window = context_window
        self.price = Price.of(price) or self.price
        self.briefing = declared_briefing(self._source)
        self._device, self._dtype = device, dtype
        self._sampler: Sampler | None = None
        self._worker = model_thread()
        self._cache = PrefixCache()
        self._known_to_fit = 0
        self._loading, self._generating = Limiter(1), Limiter(1)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    def __deepcopy__(self, memo: object) -> "LocalClient":
        return self  # A copy of its owner must not load the weights again.

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        """It travels by name, and each process loads its own weights."""
        names = ("system_prompt", "temperature", "max_tokens", "context_window", "price", "timeout_s", "max_retries")
        options = {name: getattr(self, name) for name in names} | vars(self.request_options)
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
        if model and model not in (self.model, f"{self.endpoint}:{self.model}"):
            raise ModelError(f"Only {self.model} is loaded, not {model!r}. Leave `model` out.")
        return await self._generate(messages, self._reply_limit(max_tokens), None, stop)

    def token_ceiling(self, messages: Sequence[Message]) -> int:
        if self._sampler is None:
            return byte_ceiling(alternate(messages, self.system_prompt))
        return self.count_tokens(messages)

    async def _load(self) -> Sampler:
        async with self._loading:
            while self._sampler is None:
                with loading_errors(self.model):
                    tokenizer = await in_thread(self._fetch)
                self._options.check_template(self.model, tokenizer)
                with loading_errors(self.model):
                    await asyncio.wrap_future(self._worker.submit(self._load_on_worker, tokenizer))
            return self._sampler

    def _fetch(self) -> Any:
        """Put the weights on this machine, and give the tokenizer. Ctrl-C abandons this, so it makes no tensors."""
        return download_model(self._source)

    def _make_sampler(self, tokenizer: Any) -> Sampler:
        device = self._device or best_device()
        model = load_weights(self._source, device, dtype=self._dtype or best_dtype(device))
        return Sampler(model, tokenizer, variables=self._options.variables)

    def _load_on_worker(self, tokenizer: Any) -> None:
        """Load the weights, and let no tensor reach the future, whether as its result or in a traceback.

        After Ctrl-C the event loop's daemon thread would free it while Python exits, which aborts the process.
        """
        if self._sampler is not None:  # A call that was cancelled has loaded them.
            return
        try:
            sampler = self._make_sampler(tokenizer)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            raise
        self._attach(sampler.traits, sampler.encoder)
        self._sampler = sampler

    async def _generate(
        self, messages: Sequence[Message], max_tokens: int, temperature: float | None, stop: Sequence[str]
    ) -> Reply:
        sampler = await self._load()
        prompt = self._encode(sampler.encoder, messages)
        temperature = self.temperature if temperature is None else temperature
        stop = [stop] if isinstance(stop, str) else list(filter(None, stop))
        seed = torch_seed() if temperature and self._options.seed is None else self._options.seed or 0
        draw = Draw(prompt, self._fit_to_window(prompt, max_tokens), stop, Random(seed), self._options.cutoffs)
        try:
            async with self._generating, asyncio.timeout(self.timeout_s):  # The wait for other calls does not count.
                await asyncio.wrap_future(
                    self._worker.submit(
                        sampler.sample_cached, draw, temperature, self._cache, conversation=len(messages) > 1
                    )
                )
        except Exception as error:
            if isinstance(error, TimeoutError) and self.timeout_s is not None:
                problem = f"{self.model} did not reply in {self.timeout_s:g} s"
                raise ModelTimeoutError(f"{problem}. Raise timeout_s (--request-timeout).") from None
            raise failure_of(self.model, error, len(prompt), self._known_to_fit) from error
        finally:
            draw.cancelled.set()
        self._known_to_fit = max(self._known_to_fit, len(prompt))
        return draw.reply


def model_thread() -> ThreadPoolExecutor:
    """Make the thread on which a model runs. Python waits for it at exit, as one left inside torch would abort."""
    return ThreadPoolExecutor(1, thread_name_prefix="rlmenv-model")


def failure_of(model: str, error: Exception, prompt_tokens: int, known_to_fit: int = 0) -> ModelError:
    """Give the error for weights that failed to run. It is an outage, unless a long prompt used up the memory."""
    if is_out_of_memory(error) and prompt_tokens >= LONG_PROMPT_TOKENS and prompt_tokens > known_to_fit:
        size = f"The prompt has {prompt_tokens:,} tokens"
        return ContextWindowError(f"{size}, and {model} ran out of memory. Send less text.")
    return ModelUnavailableError(f"The local model {model} failed: {describe(error)}")


def torch_seed() -> int:
    """Take a seed from torch's random stream, so that `torch.manual_seed` makes sampled replies repeat."""
    import torch

    return int(torch.randint(2**62, ()))
