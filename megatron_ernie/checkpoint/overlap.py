"""Resharding: which parts of the stored blocks of a tensor fill the boxes that a rank wants."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from megatron_ernie.parallel.sharding import Box, Index


class Block(Protocol):
    @property
    def offsets(self) -> Index: ...

    @property
    def sizes(self) -> Index: ...


B = TypeVar("B", bound=Block)


class Copy(NamedTuple):
    target: Tensor
    """A view into a box."""
    source: tuple[slice, ...]
    """Where its values lie in the block."""


def plan_copies(boxes: Sequence[Box], blocks_of: Callable[[str], Sequence[B]]) -> dict[B, list[Copy]]:
    """The blocks that `boxes` need, so that each is read once. `blocks_of` gives those of a tensor by its name."""
    by_name, plan = defaultdict(list), defaultdict(list)
    for box in boxes:
        by_name[box.name].append(box)
    for name, wanted in by_name.items():
        blocks = blocks_of(name)
        starts = np.array([block.offsets for block in blocks])
        stops = starts + [block.sizes for block in blocks]
        for box in wanted:
            at = np.array(box.offsets)
            first, last = np.maximum(starts, at), np.minimum(stops, at + box.values.shape)
            (met,) = (first < last).all(1).nonzero()
            rows = met, (first - at)[met], (first - starts)[met], (last - first)[met]
            for number, in_box, in_block, sizes in zip(*(row.tolist() for row in rows), strict=True):
                plan[blocks[number]].append(Copy(box.values.detach()[region(in_box, sizes)], region(in_block, sizes)))
    return plan


def region(offsets: Index, sizes: Index) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
