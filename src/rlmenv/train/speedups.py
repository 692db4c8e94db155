"""This module holds a faster form of transformers' attention, which gives the same results.

Importing it imports transformers, and registers `GROUPED_ATTENTION` there.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

GROUPED_ATTENTION = "rlmenv_grouped"  # It is for padded batches on a CPU.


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
