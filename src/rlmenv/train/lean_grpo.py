"""`GRPOTrainer` without the work that cannot change its gradient. Importing this imports TRL."""

from typing import Any

import torch
from trl.trainer.grpo_trainer import GRPOTrainer

_BAND_TOKENS = 48  # Episodes of like length share a forward pass, so that one long one does not pad the rest.
_PARTS = ("prompt", "completion")


class LeanGRPOTrainer(GRPOTrainer):
    """Leaves out episodes of no advantage, which are most of them once a model is good, and then the padding.

    That is exact for one process with TRL's default loss: no KL term, and a divisor counted over the whole step.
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
