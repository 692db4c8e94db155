"""This module holds faster forms of TRL's GRPO loss and of transformers' attention, which give the same results.

Importing it imports both libraries, and registers `GROUPED_ATTENTION` with transformers.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from trl.trainer.grpo_trainer import GRPOTrainer

GROUPED_ATTENTION = "rlmenv_grouped"  # It is for padded batches on a CPU.

_BAND_TOKENS = 48  # Episodes of like length share a forward pass, so that one long one does not pad the rest.
_PARTS = ("prompt", "completion")


class SkippingGRPOTrainer(GRPOTrainer):
    """This trainer skips the work that cannot change the gradient: episodes of no advantage, and padding.

    Most episodes have no advantage once a model is good. Skipping them is exact for one process with TRL's default
    loss, which has no KL term and counts its divisor over the whole step.
    """

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        kept = inputs["advantages"] != 0
        bands = inputs["completion_mask"].sum(1) // _BAND_TOKENS
        loss: Any = torch.zeros((), device=kept.device, requires_grad=True)
        for band in bands[kept].unique():
            rows = _unpadded(inputs, kept & (bands == band))
            loss = loss + super().compute_loss(model, rows, return_outputs, *args, **kwargs)
        return loss


def _unpadded(inputs: dict[str, Any], rows: torch.Tensor) -> dict[str, Any]:
    prompt_width, completion_width = (int(inputs[f"{part}_mask"][rows].sum(1).max()) for part in _PARTS)
    chosen = dict(inputs, advantages=inputs["advantages"][rows])
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.dim() == 2:
            is_padded_left = name.startswith("prompt")
            chosen[name] = value[rows, -prompt_width:] if is_padded_left else value[rows, :completion_width]
    return chosen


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
