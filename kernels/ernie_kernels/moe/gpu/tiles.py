"""The tiles of the grouped products: their sizes by type and card, and loading them through TMA or pointers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ernie_kernels import backend
from ernie_kernels.moe.operands import BLOCK, FP8


class Tile(NamedTuple):
    """A program owns `rows` by `columns` of a product, and adds `step` terms at a time."""

    rows: int
    columns: int
    step: int
    warps: int
    stages: int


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


def suits_tma(factors: Tensor, *widths: int) -> bool:
    """Whether TMA is to load `factors`. It needs them, and each step of `widths` elements, aligned to 16 bytes."""
    offsets = factors.data_ptr(), *(width * factors.itemsize for width in widths)
    is_aligned = factors.numel() > 0 and all(offset % 16 == 0 for offset in offsets)
    return backend.capability(factors.device) == 90 and factors.dtype != torch.float32 and is_aligned


def describe(matrices: Tensor, box: list[int], *widths: int) -> Tensor | TensorDescriptor:
    """The source from which a kernel loads `box` at a time, starting at multiples of `widths` or of the box."""
    if suits_tma(matrices, *matrices.stride()[:-1], *widths):
        return TensorDescriptor.from_tensor(matrices, box)
    return matrices


@triton.jit
def load_tile(
    source: tl.tensor, place: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    MATRICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[MATRICES * ROWS, COLUMNS] from `place` in contiguous matrices [., HEIGHT, WIDTH], with zeros outside them."""
    matrix, top, left = place
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([matrix, top, left]).reshape(MATRICES * ROWS, COLUMNS)
    else:
        index, columns = tl.arange(0, MATRICES * ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        corner = source + matrix.to(tl.int64) * (HEIGHT * WIDTH) + (top * WIDTH + left)
        inside = (index % ROWS < HEIGHT - top) & (columns < WIDTH - left)
        tile = tl.load(corner + ((index // ROWS * HEIGHT + index % ROWS) * WIDTH + columns), inside, 0.0)
    return tile


@triton.jit
def split_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The upper and lower halves of a tile. Finishing one before the other keeps a kernel within its registers."""
    return tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, tile.shape[1])), (1, 2, 0)))
