"""The two training stages, on TRL's trainers. Each resumes from the last whole checkpoint in its folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlmenv.errors import InputError
from rlmenv.llm.local_model import best_device, best_dtype
from rlmenv.llm.local_tokens import ChatEncoder
from rlmenv.llm.messages import alternate
from rlmenv.train.extra import dataset_of
from rlmenv.train.options import TrainOptions
from rlmenv.train.rollouts import RLMRollouts
from rlmenv.train.sampling import end_tokens_of
from rlmenv.train.transcript import Transcript
from rlmenv.types import Message

OnStep = Callable[[int, int, dict[str, Any]], None]
"""Given a step's number, the number of steps, and the step's metrics."""

_IGNORED = -100
_WARM_START_BATCH = 4
_MICRO_BATCH = 8


def warm_start(
    model: Any, tokenizer: Any, chats: Sequence[list[Message]], options: TrainOptions, folder: Path, on_step: OnStep
) -> None:
    """One pass of supervised training on the assistant's turns of `chats`."""
    from trl.trainer.sft_config import SFTConfig
    from trl.trainer.sft_trainer import SFTTrainer

    encoder, ends = ChatEncoder(tokenizer), end_tokens_of(model, tokenizer)
    rows = [labelled_ids(chat, Transcript(encoder, ends), tokenizer) for chat in chats]
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if window and (longest := max(len(row["input_ids"]) for row in rows)) > window:
        raise InputError(
            f"A warm-start conversation has {longest:,} tokens, but the model's window holds {window:,}. "
            "Leave the long ones out, or train a model with a larger window."
        )
    config = SFTConfig(
        **_shared_arguments(options, folder),
        learning_rate=options.warm_start_rate,
        warmup_steps=0.1,
        num_train_epochs=1,
        per_device_train_batch_size=_WARM_START_BATCH,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    _run(SFTTrainer(model, config, train_dataset=dataset_of(rows), processing_class=tokenizer), folder, on_step)


def labelled_ids(chat: list[Message], transcript: Transcript, tokenizer: Any) -> dict[str, list[int]]:
    """A conversation in the ids that a rollout would have, with labels on the assistant's turns alone."""
    chat = alternate(chat)
    for position, message in enumerate(chat):
        if message["role"] == "assistant":
            reply = tokenizer(message["content"], add_special_tokens=False, split_special_tokens=True).input_ids
            transcript.add(transcript.prompt_for(chat[:position]), [*reply, transcript.closing_token()])
    ids = transcript.prompt_ids + transcript.completion_ids
    mask = [0] * len(transcript.prompt_ids) + transcript.mask
    return {"input_ids": ids, "labels": [token if own else _IGNORED for token, own in zip(ids, mask, strict=True)]}


def grpo(
    model: Any, tokenizer: Any, rollouts: RLMRollouts, options: TrainOptions, folder: Path, on_step: OnStep
) -> None:
    """On-policy GRPO: each step samples a group of episodes for each of its tasks, and makes one update."""
    from trl.trainer.grpo_config import GRPOConfig

    from rlmenv.train.lean_grpo import LeanGRPOTrainer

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
    trainer = LeanGRPOTrainer(
        model,
        reward_funcs=rollouts.reward,
        args=config,
        train_dataset=rollouts.dataset(),
        processing_class=tokenizer,
        rollout_func=rollouts,
    )
    _run(trainer, folder, on_step)


def last_checkpoint(folder: Path) -> Path | None:
    """The newest checkpoint that was written to its end, as its `whole` file shows."""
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


def _run(trainer: Any, folder: Path, on_step: OnStep) -> None:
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
