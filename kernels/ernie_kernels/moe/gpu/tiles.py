"""Tile sizes of the grouped products, by type and card."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.moe.operands import BLOCK, FP8


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "STEP": self.depth}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


def choose_tile(factors: Tensor, wide: bool = True) -> Tile:
    """The tile for multiplying `factors`. `wide` is False for a kernel that needs registers after its product."""
    capability = backend.capability(factors.device)
    if factors.dtype == torch.float32:
        return Tile(64, 64, 16, 4, 2)
    if factors.dtype == FP8:
        # Every step waits for its product in order to scale it, so small programs that share a core overlap better.
        return Tile(64, BLOCK, BLOCK, 4 if capability == 90 else 8, 3)
    if capability == 90:
        return Tile(128, 256 if wide else 128, 64, 8, 4)
    return Tile(128, 128, 32, 8, 4)


@triton.jit
def split_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The upper and lower halves of a tile. Finishing one before the other keeps a kernel within its registers."""
    return tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
