"""The packed batch: all that the model knows about its input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import itemgetter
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
    experts: Tensor | None = None
    """int32 [batch, length, MoE layers, k]: the experts to use in place of the routers' choices."""

    def split(self, sequences: int) -> list[Self]:
        """Batches of that many sequences. The last may have fewer."""
        starts = range(0, len(self.tokens), sequences)
        return [self._map(itemgetter(slice(start, start + sequences))) for start in starts]

    def join(self, multiple: int = 1) -> Self:
        """One sequence: all of these end to end, then padding up to a multiple of `multiple` rows."""
        count, length = self.tokens.shape
        starts = torch.arange(0, count * length, length, dtype=torch.int32, device=self.tokens.device)
        joined = replace(self, intervals=self.intervals + starts.view(-1, 1, 1, 1))
        joined = joined._map(lambda value: value.flatten(0, 1)[None])
        if padding := -count * length % multiple:
            return joined._map(lambda value: torch.cat([value, value.new_zeros(1, padding, *value.shape[2:])], dim=1))
        return joined

    def take(self, rows: Tensor | slice) -> Self:
        """The given rows of every sequence."""
        return self._map(lambda value: value[:, rows])

    def to(self, device: torch.device) -> Self:
        return self._map(lambda value: value.to(device, non_blocking=device.type == "cuda"))

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(value) for name, value in self.tensors().items()})
