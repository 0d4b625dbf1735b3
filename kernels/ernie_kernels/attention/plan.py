"""The tile plan: which squares of the score matrix hold a visible pair, and which hold nothing else."""

import torch
from torch import Tensor

from ernie_kernels.library import define_op

TILE = 128
"""The side of a tile. A kernel may walk a tile in smaller blocks."""

HEADER = 3
"""A row of a tile list is: its own tile's number, how many tiles are full, how many are live, then those tiles."""


def count_tiles(length: int) -> int:
    return (length + TILE - 1) // TILE


def _allocate_plan(intervals: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, keys, ranges, _ = intervals.shape
    query_tiles, key_tiles = count_tiles(queries), count_tiles(keys)
    return (
        intervals.new_empty(batch, ranges, 2, key_tiles * TILE),
        intervals.new_empty(batch, query_tiles, HEADER + key_tiles),
        intervals.new_empty(batch, key_tiles, HEADER + query_tiles),
    )


@define_op(_allocate_plan)
def plan_tiles(intervals: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
    """Turn `intervals` [batch, keys, R, 2] into what the kernels read, all int32, without a host sync.

    bounds [batch, R, 2, keys rounded up to TILE]: disjoint intervals inside [0, queries), as (start, length).
    by_query [batch, query tiles, HEADER + key tiles] and by_key [batch, key tiles, HEADER + query tiles]: tile lists.
    A tile that overhangs the last query or key is never full, so full tiles need no bounds checks.
    """
    edges = _make_disjoint(intervals.clamp(0, queries))
    edges = torch.nn.functional.pad(edges, (0, 0, 0, 0, 0, -edges.shape[1] % TILE))
    pairs = _count_pairs(edges, count_tiles(queries))
    bounds = edges.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
    bounds[:, :, 1] -= bounds[:, :, 0]
    return bounds, _list_tiles(pairs.mT), _list_tiles(pairs)


def _make_disjoint(intervals: Tensor) -> Tensor:
    """The same rows for each key, as intervals whose edges never decrease."""
    if intervals.shape[2] > 1:
        order = intervals[..., :1].argsort(dim=2)
        intervals = intervals.gather(2, order.expand_as(intervals))
    edges = list(intervals.flatten(2).unbind(2))
    for index in range(1, len(edges)):
        edges[index] = torch.maximum(edges[index - 1], edges[index])
    return torch.stack(edges, dim=2).view(intervals.shape)


def _count_pairs(edges: Tensor, query_tiles: int) -> Tensor:
    """The visible pairs in each tile, [batch, key tiles, query tiles], in time linear in keys and in tiles."""
    batch, keys, ranges, _ = edges.shape
    edges = edges.view(batch, keys // TILE, TILE * ranges, 2)
    tile, offset = (edges // TILE).long(), edges % TILE
    # A start shows the rest of its own tile and all of each later one; an end takes the same away.
    steps = edges.new_zeros(batch, keys // TILE, query_tiles + 2, 2)
    steps.scatter_add_(2, tile, TILE - offset).scatter_add_(2, tile + 1, offset)
    return (steps[:, :, :query_tiles, 0] - steps[:, :, :query_tiles, 1]).cumsum(2, dtype=torch.int32)


def _list_tiles(pairs: Tensor) -> Tensor:
    """For each row of `pairs`, its full tiles and then its partial ones. The rows with most live tiles come first."""
    full, live = pairs == TILE * TILE, pairs > 0
    tiles = (full.byte() + live).argsort(dim=2, descending=True, stable=True)
    live_counts = live.sum(2, keepdim=True)
    order = live_counts.argsort(dim=1, descending=True, stable=True)
    rows = torch.cat([full.sum(2, keepdim=True), live_counts, tiles], dim=2)
    return torch.cat([order, rows.gather(1, order.expand_as(rows))], dim=2).int()
