"""This module runs the warm start and GRPO on TRL's trainers. Each resumes from its last whole checkpoint."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlmenv.errors import InputError
from rlmenv.llm.generation import ModelTraits
from rlmenv.llm.weights import best_device, best_dtype, load_with_tokenizer
from rlmenv.train.chat_format import ChatFormat
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.recipe import TrainOptions
from rlmenv.train.transcript import labelled_rows
from rlmenv.train.trl_rollouts import RLMRollouts
from rlmenv.types import Message

OnStep = Callable[[int, int, dict[str, Any]], None]
"""This callback is given a step's number, the number of steps, and the step's metrics."""

_MICRO_BATCH = 8
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # Options of glibc's `mallopt`.


def load_for_training(model: str) -> tuple[Any, Any]:
    """Load a model in full precision, and its tokenizer. The embeddings stay fixed: a short run meets few of them."""
    # On a CPU the fused attention kernel's backward pass is several times slower than the plain one's.
    attention = "eager" if best_device() == "cpu" else None
    loaded, tokenizer = load_with_tokenizer(model, dtype="float32", attn_implementation=attention)
    loaded.get_input_embeddings().requires_grad_(False)
    return loaded, tokenizer


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks in this process. Mapping each tensor afresh takes a third of a CPU's step."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def warm_start(
    model: Any, tokenizer: Any, chats: Sequence[list[Message]], options: TrainOptions, folder: Path, on_step: OnStep
) -> None:
    """Make one pass of supervised training on the assistant's turns of `chats`."""
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    traits, format = ModelTraits.of(model, tokenizer), ChatFormat.of(tokenizer)
    rows = [row for chat in chats for row in labelled_rows(chat, format, traits.end_tokens)]
    if traits.window and (longest := max(len(row["input_ids"]) for row in rows)) > traits.window:
        raise InputError(
            f"A warm-start conversation has {longest:,} tokens, but the model's window holds {traits.window:,}. "
            "Leave the long ones out, or train a model with a larger window."
        )
    config = SFTConfig(
        **_shared_arguments(options, folder),
        learning_rate=options.warm_start_rate,
        warmup_steps=0.1,
        num_train_epochs=1,
        per_device_train_batch_size=options.warm_start_batch,
        train_sampling_strategy="group_by_length",  # Or short sub-calls would be padded to a run's length.
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    _fit(SFTTrainer(model, config, train_dataset=dataset_of(rows), processing_class=tokenizer), folder, on_step)


def grpo(
    model: Any, tokenizer: Any, rollouts: RLMRollouts, options: TrainOptions, folder: Path, on_step: OnStep
) -> None:
    """Run on-policy GRPO. Each step samples a group of episodes for each of its tasks, and makes one update."""
    from trl.trainer.grpo_config import GRPOConfig

    from rlmenv.train.trl_trainer import RLMTrainer

    episodes = options.group_size * options.tasks_per_step
    micro_batch = max(size for size in range(1, _MICRO_BATCH + 1) if episodes % size == 0)
    config = GRPOConfig(
        **_shared_arguments(options, folder),
        learning_rate=options.grpo_rate,
        max_steps=options.grpo_steps,
        num_generations=options.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=episodes // micro_batch,
        max_completion_length=2 * options.max_iterations * options.max_tokens,
    )
    trainer = RLMTrainer(
        model,
        reward_funcs=rollouts.reward,
        args=config,
        train_dataset=rollouts.dataset(),
        processing_class=tokenizer,
        rollout_func=rollouts,
    )
    _fit(trainer, folder, on_step)


def last_checkpoint(folder: Path) -> Path | None:
    """Find the newest checkpoint that was written to its end, as its `whole` file shows."""
    whole = [mark.parent for mark in folder.glob("checkpoint-*/whole") if re.search(r"-\d+$", mark.parent.name)]
    return max(whole, key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def _shared_arguments(options: TrainOptions, folder: Path) -> dict[str, Any]:
    from transformers import TrainingArguments

    device = best_device()
    recompute = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
    return {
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
    }


def _fit(trainer: Any, folder: Path, on_step: OnStep) -> None:
    from transformers import PrinterCallback, TrainerCallback

    class Reporter(TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
            if "loss" in logs:
                on_step(state.global_step, state.max_steps, logs)

        def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            (folder / f"checkpoint-{state.global_step}" / "whole").touch()

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Reporter())
    checkpoint = last_checkpoint(folder)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
