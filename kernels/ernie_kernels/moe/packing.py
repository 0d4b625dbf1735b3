"""Packing rows for an all-to-all, and summing the copies that come back: the experts' own sort and sum, over ranks."""

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import check_floats
from ernie_kernels.library import define_op
from ernie_kernels.moe.operands import Layout


class Packing:
    """From `wanted`, bool [rows, destinations], a buffer order: by destination, then by row.

    It takes no host sync and has no gradients. `pack` and `sum` are each other's transpose.
    """

    def __init__(self, wanted: Tensor) -> None:
        if wanted.ndim != 2 or wanted.dtype != torch.bool or wanted.shape[1] == 0:
            raise ValueError(f"wanted must be bool [rows, destinations], not {wanted.dtype} {list(wanted.shape)}")
        self.layout = _sort_by_destination(wanted)
        self.sources = self.layout[0] // wanted.shape[1]

    def pack(self, rows: Tensor, count: int) -> Tensor:
        """[count, width] from `rows` [rows, width] of any type, where `count` is the sum of `wanted`."""
        # PyTorch gathers whole rows at memory speed, but not in FP8.
        plain = rows.view(torch.uint8) if rows.element_size() == 1 else rows
        return plain.index_select(0, self.sources[:count]).view(rows.dtype)

    def sum(self, packed: Tensor) -> Tensor:
        """[rows, width]: each row's copies in `packed`, summed in fp32 in a fixed order."""
        check_floats(packed=packed)
        return _sum_copies(packed.detach(), self.layout)


def _blank_layout(wanted: Tensor) -> list[Tensor]:
    return [part.zero_() for part in Layout.empty(wanted, wanted.shape[1], wanted.numel())]


@define_op(_blank_layout)
def _sort_by_destination(wanted: Tensor) -> list[Tensor]:
    layout = _blank_layout(wanted)
    destinations = torch.arange(wanted.shape[1], dtype=torch.int32, device=wanted.device)
    backend.kernels_for(wanted, "moe").sort(torch.where(wanted, destinations, -1).contiguous(), Layout(*layout))
    return layout


def _empty_sums(packed: Tensor, layout: list[Tensor]) -> Tensor:
    return packed.new_empty(Layout(*layout).rows.shape[0], packed.shape[1])


@define_op(_empty_sums)
def _sum_copies(packed: Tensor, layout: list[Tensor]) -> Tensor:
    sums = _empty_sums(packed, layout)
    backend.kernels_for(packed, "moe").combine(packed.contiguous(), Layout(*layout), sums)
    return sums
