"""What the ops hand to their kernels. The Triton and the C++ kernels have the same names and arguments."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ernie_kernels import backend

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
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
    """[tokens * top_k]: each row's slot. Like all rows, those from `offsets[-1]` on are never written or read."""
    rows: Tensor
    """[tokens, top_k]: each slot's row, or -1."""
    offsets: Tensor
    """[experts + 1]: each expert's first row, then the number of rows."""


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


@contextlib.contextmanager
def kernels_for(tensor: Tensor) -> Iterator[ModuleType]:
    """The kernels for the tensor's device, which is made current: Triton launches there, wherever the data is."""
    if backend.uses_triton(tensor.device):
        with torch.cuda.device_of(tensor):
            yield importlib.import_module("ernie_kernels.moe.gpu")
    else:
        yield backend.native().moe


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} is {dtype}. Use float32, bfloat16 or float16.")


def check_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {ids.dtype}. Cast it to int32 or int64.")
    if ids.numel() > 2**30:
        raise ValueError(f"{name} has {ids.numel()} entries, and the limit is 2^30. Split the batch.")


def check_devices(**tensors: Tensor | None) -> None:
    (first, device), *others = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other} and {first} on {device}. Move them to one device.")
