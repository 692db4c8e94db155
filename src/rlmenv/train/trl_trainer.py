"""This module holds the GRPO trainer that learns from a whole recursion tree. Importing it imports torch and TRL.

TRL still sees one row for each episode, from which it works out rewards and advantages. The episode's sequences travel
beside that row, and go through TRL's own loss in chunks.
"""

import contextlib
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.nn.parallel import DistributedDataParallel
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer
from trl.trainer.utils import use_adapter

from rlmenv.errors import ConfigError
from rlmenv.options import Count, check
from rlmenv.train.trl_chunks import Row, chunks_of, loss_inputs
from rlmenv.train.trl_rollouts import RLMRollouts, trl_columns
from rlmenv.train.trl_sampling import require_supported, require_supported_vllm
from rlmenv.train.types import KINDS, Rollout

_SAMPLED, _OLD, _REFERENCE = "sampling_per_token_logps", "old_per_token_logps", "ref_per_token_logps"

# Each of these takes a mean or a quantile over a whole batch, which a chunk is not. The value turns it off.
_WHOLE_BATCH_SETTINGS = {"top_entropy_quantile": 1.0, "entropy_coef": 0.0, "use_adaptive_entropy": False}

_UNUSED_LENGTH = (
    "RLMTrainer does not use max_completion_length. An episode is bounded by the max_tokens, max_iterations and "
    "max_llm_calls of RLMRollouts, and by the model's window."
)


class RLMTrainer(GRPOTrainer):
    """A `GRPOTrainer` that trains the root, its children and its sub-calls. Its `rollout_func` is an `RLMRollouts`.

    Each sampled token gets its episode's advantage times its sequence's weight.

    Args:
        *args: Those of `GRPOTrainer`.
        chunk_tokens: The most tokens in one forward pass, which bounds memory. A longer sequence has a pass to itself.
        **kwargs: Those of `GRPOTrainer`.
    """

    args: Any
    model: Any

    def __init__(self, *args: Any, rollout_func: RLMRollouts, chunk_tokens: int = 4096, **kwargs: Any) -> None:
        if not isinstance(rollout_func, RLMRollouts):
            raise ConfigError(f"RLMTrainer needs an RLMRollouts as its rollout_func, not {rollout_func!r}.")
        check("chunk_tokens", chunk_tokens, Count)
        if config := kwargs.get("args"):
            require_supported_vllm(config)
        self._rollouts, self._chunk_tokens = rollout_func, chunk_tokens
        self._being_scored: list[Rollout] = []
        kwargs["rollout_func"] = self._play
        super().__init__(*args, **kwargs)
        self._require_supported()
        if self.max_completion_length not in (None, GRPOConfig.max_completion_length) and self.loss_type != "dr_grpo":
            warnings.warn(_UNUSED_LENGTH, stacklevel=2)

    def _require_supported(self) -> None:
        require_supported(self)
        if changed := [name for name, off in _WHOLE_BATCH_SETTINGS.items() if getattr(self.args, name) != off]:
            raise ConfigError(
                f"RLMTrainer takes the loss chunk by chunk, and cannot apply {', '.join(changed)} to a whole batch. "
                "Leave that out of GRPOConfig, or train only the root, with a plain GRPOTrainer."
            )
        episodes = self.args.generation_batch_size // self.accelerator.num_processes
        if self._rollouts._branch_at and episodes % self.num_generations:
            raise ConfigError(
                f"With branch_at, one process plays a whole group, but each has {episodes} episodes and a group has "
                f"{self.num_generations}. Make per_device_train_batch_size times gradient_accumulation_steps (or "
                "steps_per_generation) a multiple of num_generations."
            )
        if self.aux_loss_enabled:
            raise ConfigError(
                "RLMTrainer takes the loss chunk by chunk, and cannot balance a model's experts over a whole batch. "
                "Set router_aux_loss_coef=0 in GRPOConfig."
            )

    def _play(self, prompts: Sequence[str], _: Any) -> dict[str, list[Any]]:
        self._being_scored = self._rollouts._play_with(self, prompts, whole_tree=True)
        for kind in KINDS:
            counts = [sum(sum(s.mask) for s in each.sequences if s.kind == kind) for each in self._being_scored]
            self._log_metric(f"sampled_tokens/{kind}", statistics.fmean(counts))
        return trl_columns(self._being_scored, self.eos_token_ids[0])

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        """Clear every reward of an unscored episode. TRL leaves it out of its group only if no function scored it."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        unscored = torch.tensor([rollout.reward is None for rollout in self._being_scored], device=rewards.device)
        return rewards.masked_fill(self.accelerator.gather(unscored)[:, None], math.nan)

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        """Play and score a batch of episodes, and add each one's rows."""
        try:
            batch: dict[str, Any] = super()._generate_and_score_completions(inputs)
        finally:
            rollouts, self._being_scored = self._being_scored, []
        batch["rows"] = [self._rows_of(*pair) for pair in zip(rollouts, batch["advantages"].tolist(), strict=True)]
        rows = [row for episode in batch["rows"] for row in episode]
        with torch.no_grad(), disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs):
            if _OLD in batch:  # The weights will change before the last of these rows is trained on.
                self._add_logprobs(_OLD, self.model, rows, batch)
            if _REFERENCE in batch:
                with self._reference_model() as reference:
                    self._add_logprobs(_REFERENCE, reference, rows, batch)
        # The loss is a weighted mean. Tokens of no advantage count in its divisor, although they are skipped.
        weights = [sum(each.weight * sum(each.mask) for each in rollout.sequences) for rollout in rollouts]
        batch["weighted_tokens"] = torch.tensor(weights, dtype=torch.float32, device=self.accelerator.device)
        batch["num_items_in_batch"] = self.accelerator.gather(batch["weighted_tokens"]).sum()
        return batch

    def _rows_of(self, rollout: Rollout, advantage: float) -> list[Row]:
        """Make a row of each sequence that can change the gradient."""
        rows = []
        for sequence in rollout.sequences:
            if sequence.weight and any(sequence.mask) and (advantage or self.beta):
                # With no KL term, to weight the advantage is to weight the loss, and any two rows can share a chunk.
                factors = (advantage, sequence.weight) if self.beta else (advantage * sequence.weight, 1.0)
                rows.append(Row(sequence.ids, sequence.mask, *factors, {_SAMPLED: sequence.logprobs}))
        return rows

    @contextlib.contextmanager
    def _reference_model(self) -> Iterator[Any]:
        """Give the model that the KL term compares with. Under LoRA, it is the policy without its trained adapter."""
        if self.ref_model is not None:
            yield self.ref_model
        else:
            adapted = self.accelerator.unwrap_model(self.model)
            with use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None):
                yield self.model

    def _add_logprobs(self, name: str, model: Any, rows: list[Row], batch: dict[str, Any]) -> None:
        for chunk, inputs in self._chunks(rows, batch):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
            attended = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
            cut = inputs["prompt_ids"].shape[1]
            logprobs = self._get_per_token_logps_and_entropies(model, ids, attended, ids.shape[1] - cut)[0]
            for row, values in zip(chunk, logprobs.tolist(), strict=False):
                row.logprobs[name] = ([0.0] * cut + values)[: len(row.ids)]

    def _chunks(self, rows: list[Row], batch: dict[str, Any]) -> Iterator[tuple[list[Row], dict[str, Any]]]:
        """Give each chunk of the rows, with its tensors.

        Processes exchange gradients in each pass, and TRL gathers a metric for each row. So every process makes the
        same number of passes, with the same number of rows in each, and blank ones make up the difference.
        """
        chunks = chunks_of(rows, self._chunk_tokens)
        heights = zip_longest(*gather_object([[len(chunk) for chunk in chunks]]), fillvalue=0)
        for number, height in enumerate(map(max, heights)):
            chunk = chunks[number] if number < len(chunks) else [self._blank_row(batch)]
            yield chunk, loss_inputs(chunk, height, self.args.pad_to_multiple_of, self.accelerator.device)

    def _blank_row(self, batch: dict[str, Any]) -> Row:
        logprobs = {name: [0.0, 0.0] for name in (_SAMPLED, _OLD, _REFERENCE) if name in batch}
        return Row(self.eos_token_ids[:1] * 2, [0, 0], logprobs=logprobs)

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        """Run the model only on rows that are trained on. Those are neither TRL's row for an episode nor blank."""
        if self._being_scored:
            return torch.zeros((len(input_ids), logits_to_keep), device=input_ids.device), None, None
        filled = int(attention_mask.any(1).sum())
        *tables, experts_loss = super()._get_per_token_logps_and_entropies(
            model, input_ids[:filled], attention_mask[:filled], logits_to_keep, *args, **kwargs
        )
        blank = (0, 0, 0, len(input_ids) - filled)
        logprobs, entropies = (None if table is None else torch.nn.functional.pad(table, blank) for table in tables)
        return logprobs, entropies, experts_loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Give the loss of a batch of episodes. The gradients of all its chunks but the last are already added up."""
        chunks = list(self._chunks([row for episode in inputs["rows"] for row in episode], inputs))
        if not chunks:
            return self._zero_loss(model)
        earlier: Any = 0.0
        for chunk, tensors in chunks[:-1]:
            with self._accumulating(model):
                loss = self._chunk_loss(model, chunk, tensors, inputs)
                if loss.requires_grad:  # It does not in evaluation.
                    options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
                    self.accelerator.backward(loss, **options)
            earlier += loss.detach()
        return earlier + self._chunk_loss(model, *chunks[-1], inputs)

    def _chunk_loss(self, model: Any, chunk: list[Row], tensors: dict[str, Any], batch: dict[str, Any]) -> Any:
        """Give a chunk's share of the batch's loss. Where TRL divides by the chunk's size, use the batch's instead."""
        loss = super().compute_loss(model, tensors | {"num_items_in_batch": batch["num_items_in_batch"]})
        if self.loss_type == "bnpo":
            loss = loss * tensors["tool_mask"].sum() / batch["weighted_tokens"].sum().clamp(min=1.0)
        elif self.loss_type in ("grpo", "dr_grpo", "sapo", "luspo"):
            loss = loss * len(tensors["advantages"]) / len(batch["advantages"])
        return loss * chunk[0].loss_weight

    def _zero_loss(self, model: Any) -> Any:
        """Give a zero that depends on the weights, so that processes still exchange earlier gradients."""
        ids = torch.tensor([self.eos_token_ids[:1] * 2], device=self.accelerator.device)
        return self._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), 1)[0].sum() * 0.0

    @contextlib.contextmanager
    def _accumulating(self, model: Any) -> Iterator[None]:
        """Tell DDP and DeepSpeed that more gradients will follow. Otherwise DeepSpeed would update the weights."""
        is_last_batch, self.accelerator.sync_gradients = self.accelerator.sync_gradients, False
        try:
            with model.no_sync() if isinstance(model, DistributedDataParallel) else contextlib.nullcontext():
                yield
        finally:
            self.accelerator.sync_gradients = is_last_batch
