"""The blocking side of a local model: load it, and generate in steps short enough to stop between."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlmenv.llm.local_files import download_weights, is_downloaded
from rlmenv.llm.local_tokens import ChatEncoder
from rlmenv.llm.prefix_cache import PrefixCache

_CPU_PREFILL_CHUNK = 256
_GPU_PREFILL_CHUNK = 2048
_THINK = "<think>"


@dataclass(frozen=True, slots=True)
class Job:
    """One reply to generate."""

    prompt: list[int]
    max_tokens: int
    temperature: float
    stop: Sequence[str]
    conversation: bool
    cancelled: threading.Event


@dataclass(frozen=True, slots=True)
class Generated:
    text: str
    output_tokens: int
    reused_tokens: int
    truncated: bool


def fetch(source: str) -> Any:
    """Import transformers, download whatever is missing, and return the tokenizer."""
    with _quietly():
        from transformers import AutoConfig, AutoTokenizer

        downloaded = is_downloaded(source)
        AutoConfig.from_pretrained(source, local_files_only=downloaded, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=downloaded, trust_remote_code=False)
    if not downloaded:
        download_weights(source)
    return tokenizer


class LocalModel:
    """A loaded model. Only one thread at a time may call `generate`."""

    def __init__(self, source: str, tokenizer: Any, device: str | None, dtype: str | None) -> None:
        from transformers import AutoModelForCausalLM

        self._device = device or best_device()
        with _quietly():
            model: Any = AutoModelForCausalLM.from_pretrained(
                source, dtype=dtype or best_dtype(self._device), local_files_only=True, trust_remote_code=False
            )
        self._model = model.to(self._device).eval()
        self._cache = PrefixCache()
        self._chunk = _CPU_PREFILL_CHUNK if self._device == "cpu" else _GPU_PREFILL_CHUNK
        arguments = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        self._state_name = next((name for name in ("cache", "cache_params") if name in arguments), "past_key_values")
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
        self.encoder = ChatEncoder(tokenizer)
        self.parameters: int = model.num_parameters()
        self.context_window: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)

    def generate(self, job: Job) -> Generated:
        import torch

        with torch.inference_mode():
            state, reused = self._cache.take(job.prompt)
            tokens, seen = list(job.prompt), reused
            text, finished = "", False
            opening = _THINK if self.encoder.decode(job.prompt[-4:]).rstrip().endswith(_THINK) else ""
            while not (finished or job.cancelled.is_set() or len(tokens) - len(job.prompt) >= job.max_tokens):
                step = torch.tensor([tokens[seen : seen + self._chunk]], device=self._device)
                output = self._model(input_ids=step, use_cache=True, **{self._state_name: state}, **self._options)
                state, seen = output[self._state_name], seen + step.shape[1]
                if seen == len(tokens):
                    tokens.append(_choose(output.logits[0, -1], job.temperature))
                    text, finished = self._read(opening, tokens[len(job.prompt) :], job.stop)
            if state is not None:
                self._cache.keep(tokens[:seen], min(seen, len(job.prompt)), state, conversation=job.conversation)
        return Generated(text, len(tokens) - len(job.prompt), reused, truncated=not finished)

    def _read(self, opening: str, reply: list[int], stop: Sequence[str]) -> tuple[str, bool]:
        """The reply's text so far, and whether it is complete. `opening` is what the template wrote of it."""
        if reply[-1] in self._end_tokens:
            return opening + self.encoder.decode(reply[:-1]), True
        text = opening + self.encoder.decode(reply)
        # A code block that the model drafts while thinking does not end its reply.
        start = text.find("</think>") if text.lstrip().startswith(_THINK) else 0
        ends = [found + len(string) for string in stop if start >= 0 and (found := text.find(string, start)) >= 0]
        return (text[: min(ends)], True) if ends else (text, False)


def _choose(logits: Any, temperature: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    return int((logits.float() / temperature).softmax(-1).multinomial(1))


def best_device() -> str:
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def best_dtype(device: str) -> str:
    """bfloat16 halves memory and the time per token, but only where the hardware computes in it."""
    import torch

    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "cpu":
        has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bfloat16" if has_bfloat16 else "float32"
    return "float16"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers while it loads, then give the host program its settings back."""
    from transformers.utils import logging as transformers_logging

    logging: Any = transformers_logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
