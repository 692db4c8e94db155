"""This module cuts the sequences of many episodes into chunks, each of which is small enough for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

_SHORTEST_SHARE = 0.75  # A row that is shorter than this share of a chunk's longest goes into the next chunk.


@dataclass(eq=False)
class Row:
    """One sequence to train on.

    Attributes:
        ids: Its tokens.
        mask: For each id, 1 if it was sampled and 0 if it was not.
        advantage: The advantage of each sampled id.
        loss_weight: What its whole loss is multiplied by. The rows of a chunk share one.
        logprobs: Log-probabilities of the ids, under the names that TRL's loss has for them.
    """

    ids: list[int]
    mask: list[int]
    advantage: float = 0.0
    loss_weight: float = 1.0
    logprobs: dict[str, list[float]] = field(default_factory=dict)

    @property
    def prompt_length(self) -> int:
        """This is the number of ids before the first sampled one."""
        return self.mask.index(1) if 1 in self.mask else 1


def chunks_of(rows: Sequence[Row], chunk_tokens: int) -> list[list[Row]]:
    """Group rows of like length. With its padding, a chunk has at most `chunk_tokens` tokens, or else only one row."""
    chunks: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: (row.loss_weight, len(row.ids)), reverse=True):
        if chunks and _has_room(chunks[-1], row, chunk_tokens):
            chunks[-1].append(row)
        else:
            chunks.append([row])
    return chunks


def _has_room(chunk: list[Row], row: Row, chunk_tokens: int) -> bool:
    width = len(chunk[0].ids)
    is_alike = row.loss_weight == chunk[0].loss_weight and len(row.ids) >= _SHORTEST_SHARE * width
    return is_alike and (len(chunk) + 1) * width <= chunk_tokens


def loss_inputs(chunk: Sequence[Row], height: int, multiple: int | None, device: Any) -> dict[str, Any]:
    """Lay a chunk out as the inputs of TRL's loss, with blank rows up to `height` and a width that `multiple` divides.

    Every row starts in the first column, so its tokens have the positions at which they were sampled. TRL's "prompt"
    is therefore the columns in which no row has a sampled id.
    """
    width, cut = max(len(row.ids) for row in chunk), min(row.prompt_length for row in chunk)
    width += -width % (multiple or 1)

    def table(rows: Sequence[Sequence[float]], dtype: torch.dtype) -> torch.Tensor:
        filled = torch.zeros((height, width), dtype=dtype)
        for number, values in enumerate(rows):
            filled[number, : len(values)] = torch.tensor(values, dtype=dtype)
        return filled.to(device)

    ids = table([row.ids for row in chunk], torch.long)
    attended = table([[1] * len(row.ids) for row in chunk], torch.long)
    logprobs = {name: table([row.logprobs[name] for row in chunk], torch.float32) for name in chunk[0].logprobs}
    return {
        "prompt_ids": ids[:, :cut],
        "prompt_mask": attended[:, :cut],
        "completion_ids": ids[:, cut:],
        "completion_mask": attended[:, cut:],
        "tool_mask": table([row.mask for row in chunk], torch.long)[:, cut:],
        "advantages": table([[row.advantage] for row in chunk], torch.float32)[:, 0],
        **{name: values[:, cut:] for name, values in logprobs.items()},
    }
