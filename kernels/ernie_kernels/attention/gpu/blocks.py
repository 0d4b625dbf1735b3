"""What the Triton kernels share: finding a program's block, walking its tile list, and moving rows."""

import math

import triton
import triton.language as tl

from ernie_kernels.attention import plan

TILE = tl.constexpr(plan.TILE)
HEADER = tl.constexpr(plan.HEADER)
LOG2_E = tl.constexpr(math.log2(math.e))
INFINITY = tl.constexpr(math.inf)

SIZES = ("queries", "keys", "heads", "masks", "together")
"""Arguments whose values must not cause a recompilation."""


@triton.jit
def round_to_tiles(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, TILE) * TILE


@triton.jit
def locate(
    lists: tl.tensor,
    own_length: tl.tensor,
    other_length: tl.tensor,
    heads: tl.tensor,
    masks: tl.tensor,
    together: tl.tensor,
    tiling: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's sequence, head, first row and tile list.

    Programs start in order. They take `together` heads at a time, and the heaviest blocks of all of those first.
    """
    tiles = tl.cdiv(own_length, TILE)
    blocks = tiles * (TILE // tiling.block)
    first_head = tl.program_id(0) // (together * blocks) * together
    size = tl.minimum(together, tl.num_programs(0) // blocks - first_head)
    index = tl.program_id(0) - first_head * blocks
    head, row = first_head + index % size, index // size * tiling.block
    batch = head // heads
    tile_list = lists + ((batch % masks).to(tl.int64) * tiles + row // TILE) * (HEADER + tl.cdiv(other_length, TILE))
    return batch, head % heads, tl.load(tile_list) * TILE + row % TILE, tile_list


@triton.jit
def find_steps(tile_list: tl.tensor, partial: tl.constexpr, steps_per_entry: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The steps [first, end) that walk the list's full tiles, or its partial ones."""
    first = tl.load(tile_list + 1) * partial
    return first * steps_per_entry, tl.load(tile_list + 1 + partial) * steps_per_entry


@triton.jit
def find_start(
    tile_list: tl.tensor, step: tl.tensor, end: tl.tensor, steps_per_entry: tl.constexpr, tiling: tl.constexpr
) -> tl.tensor:
    """The first row of a step. Loops ask one step ahead, or Triton would spend a pipeline stage on this load."""
    tile = tl.load(tile_list + HEADER + step // steps_per_entry, step < end, other=0)
    return tile * TILE + step % tiling.steps_per_tile * tiling.step


@triton.jit
def find_visible(
    bounds: tl.tensor, mask: tl.tensor, query: tl.tensor, key: tl.tensor, keys: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """Whether `query` sees `key`. One of them is a column and the other a row."""
    padded = round_to_tiles(keys)
    start = bounds + mask.to(tl.int64) * (2 * tiling.ranges) * padded + key
    # A query before the start wraps around to a large number, so one comparison tests both ends.
    visible = (query - tl.load(start)).to(tl.uint32) < tl.load(start + padded).to(tl.uint32)
    ranges: tl.constexpr = tiling.ranges
    for _ in tl.static_range(1, ranges):
        start += 2 * padded
        visible |= (query - tl.load(start)).to(tl.uint32) < tl.load(start + padded).to(tl.uint32)
    return visible


@triton.jit
def load_rows(
    source: tl.tensor,
    strides: tl.tuple,
    place: tl.tuple,
    length: tl.tensor,
    count: tl.constexpr,
    may_overhang: tl.constexpr,
    tiling: tl.constexpr,
) -> tl.tensor:
    """[count, width] from `place`, which is (sequence, first row, head), with zeros past `length` and `dim`."""
    batch, start, head = place
    if tiling.tma:
        rows = source.load([batch, head, start, 0]).reshape(count, tiling.width)
    else:
        row, column = tl.arange(0, count)[:, None], tl.arange(0, tiling.width)[None, :]
        corner = batch.to(tl.int64) * strides[0] + start.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]
        inside = column < tiling.dim
        if may_overhang:
            inside = inside & (row < length - start)
        rows = tl.load(source + corner + (row.to(tl.int64) * strides[1] + column), inside, other=0.0)
    return rows


@triton.jit
def find_dense_rows(
    place: tl.tuple, length: tl.tensor, heads: tl.tensor, tiling: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a program's block in a contiguous [batch, length, heads, dim], and which lie inside it."""
    batch, start, head = place
    row, column = start + tl.arange(0, tiling.block)[:, None], tl.arange(0, tiling.width)[None, :]
    offset = ((batch.to(tl.int64) * length + row) * heads + head) * tiling.dim + column
    return offset, (row < length) & (column < tiling.dim)


@triton.jit
def store_rows(
    target: tl.tensor, rows: tl.tensor, place: tl.tuple, length: tl.tensor, heads: tl.tensor, tiling: tl.constexpr
) -> None:
    offset, inside = find_dense_rows(place, length, heads, tiling)
    tl.store(target + offset, rows.to(target.dtype.element_ty), inside)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    """sums + left x right in fp32, with the factors in the type of `right`, and never in TF32."""
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
