"""Sorting slots by expert, cutting the sorted rows into tiles, and summing each token's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.moe.operands import Layout

CHUNK = 128
"""Slots per program of the counting sort."""


@triton.jit
def first_tile(offset: tl.tensor, expert: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Where an expert's tiles start. Leaving each expert room for one partial tile saves a table of tiles."""
    return offset // ROWS + expert


def count_tiles(layout: Layout, rows: int) -> int:
    """Enough tiles for any routing. At most one for each expert, and those that ids out of range leave, are empty."""
    return layout.slots.numel() // rows + layout.offsets.numel() - 1


@triton.jit
def find_tile(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert and first row, and the end of that expert's rows, which an empty tile does not precede."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = first_tile(tl.load(offsets + experts, experts < EXPERTS, 0), experts, ROWS)
    expert = tl.sum(((starts <= tile) & (experts < EXPERTS)).to(tl.int32)) - 1
    offset = tl.load(offsets + expert)
    return expert, offset + (tile - first_tile(offset, expert, ROWS)) * ROWS, tl.load(offsets + expert + 1)


@triton.jit
def _load_ids(ids: tl.tensor, slots: tl.tensor, total: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    chosen = tl.load(ids + slots, slots < total, -1)
    return tl.where((chosen >= 0) & (chosen < EXPERTS), chosen, -1).to(tl.int32)


@triton.jit(do_not_specialize=["total"])
def _count_chunks(
    ids: tl.tensor, counts: tl.tensor, total: tl.tensor, EXPERTS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    chosen = _load_ids(ids, chunk * CHUNK + tl.arange(0, CHUNK), total, EXPERTS)
    for first in range(0, EXPERTS, 32):
        experts = first + tl.arange(0, 32)
        found = tl.sum((chosen[:, None] == experts[None, :]).to(tl.int32), 0)
        tl.store(counts + experts.to(tl.int64) * tl.num_programs(0) + chunk, found, experts < EXPERTS)


def _counts_by_chunk(ids: Tensor, experts: int) -> Tensor:
    counts = ids.new_empty(experts, max(1, triton.cdiv(ids.numel(), CHUNK)), dtype=torch.int32)
    _count_chunks[(counts.shape[1],)](ids, counts, ids.numel(), experts, CHUNK)
    return counts


def count(ids: Tensor, counts: Tensor) -> None:
    torch.sum(_counts_by_chunk(ids, len(counts)), dim=1, out=counts)


@triton.jit(do_not_specialize=["total", "capacity"])
def _place(
    ids: tl.tensor,
    ends: tl.tensor,
    slot_of_row: tl.tensor,
    row_of_slot: tl.tensor,
    offsets: tl.tensor,
    total: tl.tensor,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """`ends` [experts, chunks] is where the rows end that each chunk gives to each expert."""
    chunk, chunks = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    slots = chunk * CHUNK + tl.arange(0, CHUNK)
    chosen = _load_ids(ids, slots, total, EXPERTS)
    remaining = tl.sum(((chosen[:, None] == chosen[None, :]) & (slots[:, None] >= slots[None, :])).to(tl.int32), 0)
    rows = tl.load(ends + chosen * chunks + chunk, chosen >= 0, 0) - remaining
    placed = (chosen >= 0) & (rows < capacity)
    tl.store(row_of_slot + slots, tl.where(placed, rows, -1), slots < total)
    tl.store(slot_of_row + rows, slots, placed)
    if chunk == 0:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
        starts = tl.load(ends + experts * chunks - 1, (experts > 0) & (experts <= EXPERTS), 0)
        tl.store(offsets + experts, tl.minimum(starts, capacity), experts <= EXPERTS)


def sort(ids: Tensor, layout: Layout) -> None:
    experts = len(layout.offsets) - 1
    counts = _counts_by_chunk(ids, experts)
    ends, capacity = counts.view(-1).cumsum(0, dtype=torch.int32), len(layout.slots)
    if capacity < ids.numel():
        torch._assert_async(ends[-1] <= capacity, "more expert ids are in range than max_choices")
    _place[(counts.shape[1],)](ids, ends, *layout, ids.numel(), capacity, experts, CHUNK)


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _combine(
    values: tl.tensor,
    row_of_slot: tl.tensor,
    result: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in range(top_k):
        row = tl.load(row_of_slot + token * top_k + choice, token < tokens, -1).to(tl.int64)
        total += tl.load(values + row * WIDTH + columns, (row >= 0) & (columns < WIDTH), 0.0).to(tl.float32)
    tl.store(result + token * WIDTH + columns, total.to(result.dtype.element_ty), (token < tokens) & (columns < WIDTH))


def combine(values: Tensor, layout: Layout, result: Tensor) -> None:
    (tokens, top_k), width, tile = layout.rows.shape, result.shape[1], (16, 256)
    grid = triton.cdiv(tokens, tile[0]), triton.cdiv(width, tile[1])
    _combine[grid](values, layout.rows, result, tokens, top_k, width, *tile)
