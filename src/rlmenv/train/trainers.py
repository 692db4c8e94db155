"""This module runs the warm start and GRPO on TRL's trainers. Each resumes from its last whole checkpoint."""

import contextlib
import ctypes
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlmenv.errors import InputError
from rlmenv.llm.generation import ModelTraits
from rlmenv.llm.weights import best_device, best_dtype, load_with_tokenizer
from rlmenv.train import processes
from rlmenv.train.chat_format import ChatFormat
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.recipe import TrainOptions
from rlmenv.train.transcript import labelled_rows
from rlmenv.train.trl_rollouts import RLMRollouts
from rlmenv.types import Message

OnStep = Callable[[int, int, dict[str, Any]], None]
"""This callback is given a step's number, the number of steps, and the step's metrics."""

_CHUNK_TOKENS = {"cuda": 8192, "cpu": 1024}  # Only a GPU recomputes its activations, and does not keep them.
_STEPS_BETWEEN_RELEASES = 5
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # Options of glibc's `mallopt`.

_log = logging.getLogger("rlmenv")


def load_for_training(model: str, *, lora: bool = False) -> tuple[Any, Any]:
    """Load a model and its tokenizer. The embeddings stay fixed: a short run meets few of them.

    Weights that are trained need full precision. Under LoRA none of them is, so a GPU holds them at half the size.
    """
    device = best_device()
    # On a CPU the fused attention kernel's backward pass is several times slower than the plain one's.
    attention = "eager" if device == "cpu" else None
    dtype = "bfloat16" if lora and device == "cuda" and best_dtype(device) == "bfloat16" else "float32"
    loaded, tokenizer = load_with_tokenizer(model, dtype=dtype, attn_implementation=attention)
    loaded.get_input_embeddings().requires_grad_(False)
    return loaded, tokenizer


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks in this process. Mapping each tensor afresh takes a third of a CPU's step."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _release_freed_memory() -> None:
    """Batches of many shapes leave holes among the blocks that are kept, and those would add up to gigabytes."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def warm_start(
    model: Any, tokenizer: Any, chats: Sequence[list[Message]], options: TrainOptions, folder: Path, on_step: OnStep
) -> Any:
    """Make one pass of supervised training on the assistant's turns of `chats`, and give the trained model."""
    from trl.trainer.sft_config import SFTConfig

    from rlmenv.train.speedups import SplittingSFTTrainer

    traits, format = ModelTraits.of(model, tokenizer), ChatFormat.of(tokenizer, options.template_variables)
    rows = [row for chat in chats for row in labelled_rows(chat, format, traits.end_tokens)]
    if traits.window and (longest := max(len(row["input_ids"]) for row in rows)) > traits.window:
        raise InputError(
            f"A warm-start conversation has {longest:,} tokens, but the model's window holds {traits.window:,}. "
            "Leave the long ones out, or train a model with a larger window."
        )
    replies = {turn["content"] for chat in chats for turn in chat if turn["role"] == "assistant"}
    longest = max(len(format.reply_ids(reply, traits.end_tokens)) for reply in replies)
    if longest > options.max_tokens and (options.grpo_steps or options.test_count):
        _log.warning(
            "The warm start teaches replies of up to %d tokens, but GRPO and the tests cut a reply off at %d. "
            "Raise --max-tokens.",
            *(longest, options.max_tokens),
        )
    config = _config(
        SFTConfig,
        options,
        folder,
        learning_rate=options.warm_start_rate,
        warmup_steps=0.1,
        num_train_epochs=1,
        per_device_train_batch_size=options.warm_start_batch,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    parts = {"train_dataset": dataset_of(rows), "processing_class": tokenizer, "peft_config": _adapter(options)}
    return _fit(SplittingSFTTrainer(model, config, **parts), folder, on_step)


def grpo(
    model: Any, tokenizer: Any, rollouts: RLMRollouts, options: TrainOptions, folder: Path, on_step: OnStep
) -> Any:
    """Run on-policy GRPO, and give the trained model. Each step samples a group for each task, and makes one update."""
    from trl.trainer.grpo_config import GRPOConfig

    from rlmenv.train.trl_trainer import RLMTrainer

    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": options.server}
    config = _config(
        GRPOConfig,
        options,
        folder,
        learning_rate=options.grpo_rate,
        max_steps=options.grpo_steps,
        num_generations=options.group_size,
        # The trainer bounds its own passes, so each process takes its share of a step as one batch.
        per_device_train_batch_size=options.group_size * options.tasks_per_step // processes.count(),
        chat_template_kwargs=options.template_variables,
        router_aux_loss_coef=0.0,  # A mixture of experts' balancing loss needs a whole batch in one pass.
        **(server if options.server else {}),
    )
    trainer = RLMTrainer(
        model,
        reward_funcs=rollouts.reward,
        args=config,
        train_dataset=rollouts.dataset(),
        processing_class=tokenizer,
        rollout_func=rollouts,
        chunk_tokens=_CHUNK_TOKENS.get(best_device(), _CHUNK_TOKENS["cpu"]),
        peft_config=_adapter(options),
    )
    return _fit(trainer, folder, on_step)


def last_checkpoint(folder: Path) -> Path | None:
    """Find the newest checkpoint that was written to its end, as its `whole` file shows."""
    whole = [mark.parent for mark in folder.glob("checkpoint-*/whole") if re.search(r"-\d+$", mark.parent.name)]
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def _adapter(options: TrainOptions) -> Any:
    if not options.lora:
        return None
    from peft import LoraConfig
    from transformers import set_seed

    set_seed(options.seed)  # The adapter is made before the trainer seeds anything.
    rank = options.lora_rank
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")


def _config(kind: Any, options: TrainOptions, folder: Path, **own: Any) -> Any:
    """Make a trainer's arguments, from its `own` and those that both stages share."""
    from transformers import TrainingArguments

    device = best_device()
    recompute = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
    shared = {
        "output_dir": str(folder),
        "seed": options.seed,
        "use_cpu": device == "cpu",
        "bf16": best_dtype(device) == "bfloat16",
        f"{recompute}_checkpointing": device == "cuda",
        "logging_steps": 1,
        "save_steps": options.save_every,
        "save_total_limit": 2,  # The newest may be cut off by a kill.
        "report_to": list(options.report_to) or "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "ddp_timeout": int(processes.LONGEST_WAIT.total_seconds()),
    }
    config = kind(**shared, **own)
    # A lone process that sees several GPUs would spread each batch over them with DataParallel, and fail.
    config._n_gpu = min(config.n_gpu, 1)
    return config


def _fit(trainer: Any, folder: Path, on_step: OnStep) -> Any:
    """Train, and give a model that loads without peft."""
    from transformers import PrinterCallback, TrainerCallback

    class Reporter(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
            if "loss" in logs and state.is_world_process_zero:
                on_step(state.global_step, state.max_steps, logs)

        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step % _STEPS_BETWEEN_RELEASES == 0:
                _release_freed_memory()

        def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            trainer.accelerator.wait_for_everyone()  # Each process saves its own random state.
            if state.is_world_process_zero:
                (folder / f"checkpoint-{state.global_step}" / "whole").touch()

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Reporter())
    checkpoint = last_checkpoint(folder)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    return model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
