"""The one description of where a weight lies. Initialisation, reduction, the norm and checkpoints derive from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.mesh import Mesh

Index = tuple[int, ...]


@dataclass(frozen=True)
class Sharding:
    shape: Index
    """Of the whole weight. Fused parts, such as gate and up, are a leading dimension, so a shard is always a box."""
    offsets: Index
    """Where this rank's box begins."""
    copies: Group
    """The ranks that hold the same box, sum their gradients, and split its optimizer state."""

    @property
    def is_matrix(self) -> bool:
        """Matrices start random and decay. Vectors are gains: they start at 1 and do not decay."""
        return len(self.shape) > 1


class Weight(nn.Parameter):
    """This rank's box of a parameter."""

    sharding: Sharding


def named_weights(module: nn.Module) -> dict[str, Weight]:
    # Not by their class, which fake tensors do not keep.
    return {name: cast(Weight, weight) for name, weight in module.named_parameters() if hasattr(weight, "sharding")}


@dataclass(frozen=True)
class Box:
    """A block of the whole tensor `name`."""

    name: str
    shape: Index
    offsets: Index
    values: Tensor


def boxes_of_range(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The offsets and sizes of the few boxes that make up elements [start, stop) of a row-major tensor, in order."""
    while start < stop:
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(dim for dim, stride in enumerate(strides) if start % stride == 0 and start + stride <= stop)
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        yield offsets, (*(1,) * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


@dataclass(frozen=True)
class Placement:
    """Makes a model's weights, unfilled, for this rank's place in the mesh and the run's precision."""

    mesh: Mesh
    dtype: torch.dtype = torch.float32
    fp8: bool = False

    def whole(self, *shape: int, dtype: torch.dtype | None = None) -> Weight:
        """A weight that each rank of the stage applies, whole, to its own tokens."""
        return self._weight(shape, 0, 0, 1, self.mesh.stage, dtype)

    def split(self, *shape: int, dim: int, copies: Group | None = None) -> Weight:
        """A weight whose dimension `dim` is split over the TP ranks, as evenly as it divides."""
        return self._weight(shape, dim, self.mesh.tp.index, self.mesh.tp.size, copies or self.mesh.split_copies)

    def split_kv(self, heads: int, head_dim: int, hidden: int) -> Weight:
        """The key and value projections [2, heads x head_dim, hidden]. A head is copied, never cut."""
        parts = min(heads, self.mesh.tp.size)
        part = self.mesh.tp.index * parts // self.mesh.tp.size
        return self._weight((2, heads * head_dim, hidden), 1, part, parts, self.mesh.kv_copies)

    def experts(self, *shape: int) -> Weight:
        """A weight whose first dimension, the experts, is split over the EP ranks."""
        return self._weight(shape, 0, self.mesh.ep_index, self.mesh.layout.ep, self.mesh.expert_copies)

    def _weight(
        self, shape: Index, dim: int, part: int, parts: int, copies: Group, dtype: torch.dtype | None = None
    ) -> Weight:
        start, stop = (shape[dim] * index // parts for index in (part, part + 1))
        sizes = (*shape[:dim], stop - start, *shape[dim + 1 :])
        weight = Weight(torch.empty(sizes, dtype=dtype or self.dtype, device=self.mesh.device))
        weight.sharding = Sharding(shape, tuple(start * (axis == dim) for axis in range(len(shape))), copies)
        return weight
