"""`GRPOTrainer` without the work that cannot change its gradient. Importing this imports TRL."""

from typing import Any

import torch
from trl.trainer.grpo_trainer import GRPOTrainer


class LeanGRPOTrainer(GRPOTrainer):
    """Leaves out episodes of no advantage, which are most of them once a model is good, and then the padding.

    That is exact for one process with TRL's default loss: no KL term, and a divisor counted over the whole step.
    """

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any) -> Any:
        kept = inputs["advantages"] != 0
        if not kept.any():
            return torch.zeros((), device=kept.device, requires_grad=True)
        prompt_width, completion_width = (
            int(inputs[f"{part}_mask"][kept].sum(1).max()) for part in ("prompt", "completion")
        )
        lean = dict(inputs, advantages=inputs["advantages"][kept])
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor) and value.dim() == 2:
                is_padded_left = name.startswith("prompt")
                lean[name] = value[kept, -prompt_width:] if is_padded_left else value[kept, :completion_width]
        return super().compute_loss(model, lean, return_outputs, *args, **kwargs)  # type: ignore[no-untyped-call]
