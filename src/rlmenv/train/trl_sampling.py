"""This module samples from a `GRPOTrainer`'s policy: its own weights, or its vLLM. Importing it imports torch and TRL.

TRL's own `generate` needs every process to call it equally often, and episodes differ in their turns and sub-calls. So
each process samples on its own, and none waits for another between two calls.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from trl.distributed import DistributedBackend
from trl.models.utils import unwrap_model_for_generation

from rlmenv.errors import ConfigError
from rlmenv.llm.generation import Draw
from rlmenv.train.batching import BatchingSampler
from rlmenv.train.policy import Policy
from rlmenv.train.server_sampler import ServerSampler
from rlmenv.train.transformers_sampler import TransformersSampler
from rlmenv.train.types import TokenSampler


def require_supported(trainer: Any) -> None:
    """Refuse the settings that TRL would pass over or misapply in silence, and those under which it would hang."""
    arguments = trainer.args
    if given := [name for name in ("generation_kwargs", "vllm_structured_outputs_regex") if getattr(arguments, name)]:
        raise ConfigError(
            "RLMRollouts samples by temperature, top_p, top_k, min_p and repetition_penalty alone. "
            f"Leave {', '.join(given)} out of GRPOConfig."
        )
    if arguments.mask_truncated_completions:
        raise ConfigError(
            "TRL takes a reply that ends at its code block for a truncated one, and would learn from none. "
            "Leave mask_truncated_completions out of GRPOConfig."
        )
    if trainer.tools:
        raise ConfigError(
            "With tools or an environment_factory, TRL would train on the REPL's output too. "
            "Leave them out of GRPOTrainer, and give RLMRollouts any tools."
        )
    require_supported_vllm(arguments)
    if not arguments.use_vllm and _is_sharded(trainer):
        raise ConfigError(
            "Under FSDP or DeepSpeed ZeRO-3, all processes must run the model in step, and episodes differ in length. "
            'Sample on a vLLM server: set use_vllm=True and vllm_mode="server" in GRPOConfig.'
        )


def require_supported_vllm(arguments: Any) -> None:
    """Refuse vLLM settings in a `GRPOConfig`. This needs no trainer, so it can come before an engine is started."""
    if not arguments.use_vllm:
        return
    if arguments.vllm_mode == "colocate" and arguments.vllm_tensor_parallel_size > 1:
        raise ConfigError(
            "Processes that share a colocated vLLM must call it in step, and episodes differ in length. Set "
            'vllm_tensor_parallel_size=1, or start `vllm serve --tensor-parallel-size N` and set vllm_mode="server".'
        )
    if arguments.vllm_importance_sampling_correction and (
        arguments.top_p < 1 or arguments.top_k > 0 or arguments.min_p
    ):
        raise ConfigError(
            "With top_p, top_k or min_p, vLLM's log-probabilities are shares of the tokens that were kept, and TRL "
            "would compare them with shares of all tokens. Leave those settings out of GRPOConfig, or set "
            "vllm_importance_sampling_correction=False."
        )


def _is_sharded(trainer: Any) -> bool:
    was_loaded_in_shards = getattr(trainer.model, "is_distributed_loading_by_transformers", False)
    backend = DistributedBackend(trainer.accelerator)  # type: ignore[no-untyped-call]
    return bool(trainer.is_fsdp_enabled or backend.is_zero3 or was_loaded_in_shards)


@contextlib.contextmanager
def policy_of(trainer: Any, *, batch_size: int, seed: int) -> Iterator[Policy]:
    """Give the trainer's policy with its current weights. Every process must enter this block."""
    arguments = trainer.args
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    settings = {name: getattr(arguments, name) for name in ("temperature", "top_p", "repetition_penalty")}
    settings |= {"top_k": max(arguments.top_k or 0, 0), "min_p": arguments.min_p or 0.0}
    sampling: contextlib.AbstractContextManager[TokenSampler]
    if not arguments.use_vllm:
        sampling = _own_weights(trainer, tokenizer, settings | {"batch_size": batch_size, "seed": seed})
    elif arguments.vllm_mode == "server":
        sampling = contextlib.nullcontext(_server(trainer, settings))
    else:
        sampling = _colocated(trainer, settings)
    model = trainer.accelerator.unwrap_model(trainer.model)
    with sampling as sampler:
        yield Policy(sampler, tokenizer, chat_template_kwargs=arguments.chat_template_kwargs, model=model)


@contextlib.contextmanager
def _own_weights(trainer: Any, tokenizer: Any, settings: dict[str, Any]) -> Iterator[TokenSampler]:
    checkpointing = {"gradient_checkpointing_kwargs": trainer.args.gradient_checkpointing_kwargs}
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, **checkpointing) as model:
        was_training = model.training
        try:
            with TransformersSampler(model.eval(), tokenizer, **settings) as sampler:
                yield sampler
        finally:
            model.train(was_training)


def _server(trainer: Any, settings: dict[str, Any]) -> TokenSampler:
    trainer.accelerator.wait_for_everyone()  # Only the main process knows when the server has the new weights.
    arguments = trainer.args
    url = arguments.vllm_server_base_url or f"http://{arguments.vllm_server_host}:{arguments.vllm_server_port}"
    return ServerSampler(url, engine="vllm", extra_body={"stop_token_ids": trainer.eos_token_ids}, **settings)


@contextlib.contextmanager
def _colocated(trainer: Any, settings: dict[str, Any]) -> Iterator[TokenSampler]:
    """Keep this process's engine awake for a whole batch of episodes."""
    generation = trainer.vllm_generation
    if generation.enable_sleep_mode:
        if generation._llm_weights_sleeping:  # Sleep discards them, and TRL sends them only after an update.
            generation.sync_weights()
        generation.llm.wake_up(tags=["kv_cache"])
    try:
        settings = settings | {"stop_token_ids": trainer.eos_token_ids}
        with _EngineSampler(generation.llm, trainer.accelerator.device, settings) as sampler:
            yield sampler
    finally:
        if generation.enable_sleep_mode:
            generation.llm.sleep(level=2)
            generation._llm_weights_sleeping = True


class _EngineSampler(BatchingSampler):
    """A sampler for a `vllm.LLM` in this process. The engine pads nothing, so it gets all waiting calls at once."""

    _most_padding = sys.maxsize

    def __init__(self, llm: Any, device: torch.device, settings: dict[str, Any]) -> None:
        super().__init__("vLLM", batch_size=sys.maxsize)
        self.window: int = llm.model_config.max_model_len
        self._llm, self._gpu = llm, device if device.type == "cuda" else -1
        # 0 asks for the sampled token's log-probability alone. A stop string may hold a special token.
        self._settings = settings | {"logprobs": 0, "skip_special_tokens": False}

    def _sample_batch(self, draws: Sequence[Draw]) -> None:
        make = importlib.import_module("vllm").SamplingParams
        limits = [make(max_tokens=draw.max_tokens, stop=list(draw.stop), **self._settings) for draw in draws]
        prompts = [{"prompt_token_ids": draw.prompt} for draw in draws]
        with torch.cuda.device(self._gpu):  # A new thread starts on the first GPU, whichever one its process has.
            results = self._llm.generate(prompts, sampling_params=limits, use_tqdm=False)
        for draw, result in zip(draws, results, strict=True):
            [reply] = result.outputs
            if reply.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"it ended a reply with {reply.finish_reason!r}")
            draw.ids, draw.finished = list(reply.token_ids), reply.finish_reason == "stop"
            draw.logprobs = [listed[token].logprob for token, listed in zip(draw.ids, reply.logprobs, strict=True)]
