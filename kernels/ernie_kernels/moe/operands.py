"""What the ops hand to their kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
BLOCK = 128
"""FP8 values share a scale over this many elements of a row, or over a square of this side in a weight."""


class Operand(NamedTuple):
    """Plain values, or FP8 values with their scales.

    Rows are [rows, width] or [rows, parts, width]. Weights are [experts, columns, depth]. Blocks start afresh in each
    part, so none holds both gate and up values.
    """

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def empty(cls, like: Tensor, shape: tuple[int, ...], fp8: bool) -> "Operand":
        """Unwritten rows on the device of `like`, and of its type unless they are FP8."""
        if not fp8:
            return cls(like.new_empty(shape))
        scales = like.new_empty((*shape[:-1], count_blocks(shape[-1])), dtype=torch.float32)
        return cls(like.new_empty(shape, dtype=FP8), scales)

    def tensors(self) -> list[Tensor]:
        """The fields as ops pass them. FP8 goes as bytes, since PyTorch's checks and hooks cannot all read it."""
        return [self.values] if self.scales is None else [self.values.view(torch.uint8), self.scales]

    @classmethod
    def from_tensors(cls, values: Tensor, scales: Tensor | None = None) -> "Operand":
        return cls(values if scales is None else values.view(FP8), scales)


class Layout(NamedTuple):
    """A stable sort by expert, in int32. Slot `token * top_k + choice` becomes a row if its id is in range."""

    slots: Tensor
    """[the most rows]: each row's slot. Like all rows, those from `offsets[-1]` on are never written or read."""
    rows: Tensor
    """[tokens, top_k]: each slot's row, or -1."""
    offsets: Tensor
    """[experts + 1]: each expert's first row, then the number of rows."""

    @classmethod
    def empty(cls, ids: Tensor, experts: int, rows: int) -> "Layout":
        shapes = (rows,), ids.shape, (experts + 1,)
        return cls(*[ids.new_empty(shape, dtype=torch.int32) for shape in shapes])


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK
