"""This module holds faster forms of TRL's supervised loss and of transformers' attention, which give the same results.

Importing it imports both libraries, and registers `GROUPED_ATTENTION` with transformers.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from trl.trainer.sft_trainer import SFTTrainer

GROUPED_ATTENTION = "rlmenv_grouped"  # It is for padded batches on a CPU.


class SplittingSFTTrainer(SFTTrainer):
    """This trainer runs a batch's short rows apart from its long ones, so that sub-calls are not padded to a run.

    Batches of like length would save as much, but a model forgets how to be the root during each stretch of sub-calls.
    Several processes do not split, since each would have to make the same number of passes.
    """

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        lengths = inputs["attention_mask"].sum(1)
        is_short = lengths <= lengths.max() // 2
        if return_outputs or num_items_in_batch is None or self.accelerator.num_processes > 1 or not is_short.any():
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[no-untyped-call]
        loss: Any = 0.0
        for rows in (is_short, ~is_short):  # Each part is divided by the whole batch's count of tokens.
            part = {name: value[rows, : lengths[rows].max()] for name, value in inputs.items()}
            loss = loss + super().compute_loss(model, part, False, num_items_in_batch)  # type: ignore[no-untyped-call]
        return loss


def _grouped_attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    """Treat the heads that share keys as more queries of one head.

    Given a mask, transformers instead copies the whole cache for each head, at every token.
    """
    rows, heads, length, _ = query.shape
    sharing = heads // key.shape[1]
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    if sharing == 1 or attention_mask is None or attention_mask.shape[1] != 1 or not is_plain:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.reshape(rows, key.shape[1], sharing * length, -1),
        key,
        value,
        attention_mask.repeat(1, 1, sharing, 1),
        scale=options.get("scaling"),
    )
    return output.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(GROUPED_ATTENTION, _grouped_attention)
AttentionMaskInterface.register(GROUPED_ATTENTION, sdpa_mask)
