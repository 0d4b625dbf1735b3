"""The packed batch: all that the model knows about its input."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Packed sequences. Each field is per position and already shifted, so any subset of rows stands alone."""

    tokens: Tensor
    """int64 [batch, length]: the input ids."""
    positions: Tensor
    """fp32 [batch, length, 3]: (t, h, w) for Uni-RoPE, restarting in each document."""
    intervals: Tensor
    """int32 [batch, length, R, 2]: the rows [start, end) of the whole sequence that see each position."""
    targets: Tensor
    """int64 [batch, length, 1 + depth]: the next tokens. MTP depth m reads column m - 1 and predicts column m."""
    weights: Tensor
    """fp32 [batch, length, 1 + depth]: each target's weight in the loss. Where it is 0, the target is any valid id."""
    real: Tensor
    """bool [batch, length]: false on padding, which sees nothing, is seen by nothing and goes to no expert."""

    def take(self, rows: Tensor | slice) -> Self:
        """The given rows of every sequence."""
        return replace(self, **{name: value[:, rows] for name, value in self.tensors().items()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
