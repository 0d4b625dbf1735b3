"""Multi-scale bit quantisation. Latents are [..., height, width, bits], and each frame is quantised alone."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.sequence.shapes import Grid


class Scale(NamedTuple):
    residual: Tensor
    """What the earlier scales left of the latent, at this scale's grid, with each position of length 1."""
    total: Tensor
    """The sum of this scale and the earlier ones, at the latent's grid. Its gradient passes straight through."""

    @property
    def bits(self) -> Tensor:
        return self.residual > 0


def quantize(latent: Tensor, grids: Sequence[Grid], flips: Sequence[Tensor] | None = None) -> list[Scale]:
    """The scales of `latent`. `flips` marks, for each, the bits that enter the sum wrong, for later ones to correct."""
    scales, total = [], torch.zeros_like(latent)
    for number, grid in enumerate(grids):
        # The sum is not detached, so the gradient knows that a later scale undoes what an earlier one overdid.
        residual = F.normalize(resize(latent - total, grid), dim=-1)
        bits = residual > 0 if flips is None else (residual > 0) ^ flips[number]
        total = add_scale(total, bits)
        if residual.requires_grad:
            total = total + resize(residual - residual.detach(), grids[-1])
        scales.append(Scale(residual, total))
    return scales


def add_scale(total: Tensor, bits: Tensor) -> Tensor:
    """The sum `total` with one more scale, of bool `bits`."""
    vectors = (2 * bits.to(total.dtype) - 1) * bits.shape[-1] ** -0.5
    return total + resize(vectors, (total.shape[-3], total.shape[-2]))


def resize(values: Tensor, grid: Grid) -> Tensor:
    """Shrink by area, or enlarge bilinearly."""
    height, width = values.shape[-3:-1]
    if (height, width) == grid:
        return values
    # As two products, because the gradients of torch's own resizing are not reproducible on a GPU.
    rows, columns = (_weights(*sizes, values.dtype, values.device) for sizes in ((height, grid[0]), (width, grid[1])))
    return columns @ (rows @ values.flatten(-2)).unflatten(-1, (width, -1))


@lru_cache(maxsize=1024)
def _weights(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[new, old]"""
    with torch.inference_mode(False):
        weights = F.interpolate(torch.eye(old)[None], new, mode="area" if new < old else "linear")
        return weights[0].T.contiguous().to(device, dtype)
