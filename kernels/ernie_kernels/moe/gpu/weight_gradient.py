"""The weights' gradients. A program owns one tile of one expert's, and sums that expert's rows in order."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.moe.gpu.casts import FP8_BLOCK, load_block, magnitude_bits, scale_for, to_fp8
from ernie_kernels.moe.gpu.permutation import count_tiles, find_tile, first_tile
from ernie_kernels.moe.gpu.tiles import choose_tile, split_rows
from ernie_kernels.moe.operands import BLOCK, FP8, Layout, Operand, count_blocks


@triton.jit
def _source_rows(slot_of_row: tl.tensor, rows: tl.tensor, live: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Where `rows` are in an operand: at their tokens if `slot_of_row` is given, else in place."""
    if slot_of_row is not None:
        rows = tl.load(slot_of_row + rows, live, 0) // top_k
    return rows.to(tl.int64)


@triton.jit(do_not_specialize=["top_k"])
def _transpose(
    values: tl.tensor,
    scales: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    result: tl.tensor,
    result_scales: tl.tensor,
    top_k: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
    program = tl.program_id(0)
    tile, part, block = program // (PARTS * BLOCKS), program // BLOCKS % PARTS, program % BLOCKS
    _, begin, end = find_tile(offsets, tile, EXPERTS, FP8_BLOCK)
    if begin >= end:
        return
    span = tl.arange(0, FP8_BLOCK)
    live = begin + span < end
    rows = _source_rows(slot_of_row, begin + span, live, top_k) * PARTS + part
    square = load_block(values, scales, rows, live, block, WIDTH, FP8_BLOCK)
    scale, inverse = scale_for(tl.max(magnitude_bits(square), 0))
    columns = block * FP8_BLOCK + span
    places = (tile.to(tl.int64) * PARTS + part) * WIDTH + columns
    tl.store(result_scales + places, scale, columns < WIDTH)
    codes = to_fp8(square * inverse[None, :])
    tl.store(result + places[None, :] * FP8_BLOCK + span[:, None], codes, (columns < WIDTH)[None, :])


def _by_columns(rows: Operand, slots: Tensor | None, layout: Layout) -> Operand:
    """FP8 rows cast again in blocks of 128x1, as zero-padded tiles [tiles, columns, 128]. Plain rows are left alone."""
    if rows.scales is None:
        return rows
    tiles, width, columns = count_tiles(layout, BLOCK), rows.values.shape[-1], math.prod(rows.values.shape[1:])
    result = Operand(rows.values.new_empty(tiles, columns, BLOCK), rows.scales.new_empty(tiles, columns))
    parts, experts = columns // width, len(layout.offsets) - 1
    _transpose[(tiles * parts * count_blocks(width),)](
        *rows, slots, layout.offsets, *result, layout.rows.shape[1], experts, parts, width, num_warps=8
    )
    return result


@triton.jit(do_not_specialize=["top_k"])
def _weight_gradient(
    left: tl.tensor,
    left_scales: tl.tensor,
    left_slots: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    right_slots: tl.tensor,
    offsets: tl.tensor,
    result: tl.tensor,
    top_k: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    expert = program // (DOWN * ACROSS)
    begin, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if ACCUMULATE and begin == end:
        return
    top = program // ACROSS % DOWN * ROWS
    rows = top + tl.arange(0, ROWS)
    columns = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns, depth = rows < HEIGHT, columns < WIDTH, tl.arange(0, STEP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - begin, STEP)):
        if left_scales is None:
            terms = begin + step * STEP + depth
            live = terms < end
            lefts, rights = _source_rows(left_slots, terms, live, top_k), _source_rows(right_slots, terms, live, top_k)
            a = tl.load(left + lefts[None, :] * HEIGHT + rows[:, None], in_rows[:, None] & live[None, :], 0.0)
            b = tl.load(right + rights[:, None] * WIDTH + columns[None, :], live[:, None] & in_columns[None, :], 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            tile = (first_tile(begin, expert, STEP) + step).to(tl.int64)
            a = tl.load(left + tile * (HEIGHT * STEP) + (rows[:, None] * STEP + depth[None, :]), in_rows[:, None], 0.0)
            b = tl.load(
                right + tile * (WIDTH * STEP) + (columns[None, :] * STEP + depth[:, None]), in_columns[None, :], 0.0
            )
            row_scales = tl.load(left_scales + tile * HEIGHT + rows, in_rows, 0.0)
            column_scales = tl.load(right_scales + tile * WIDTH + columns, in_columns, 0.0)
            total += tl.dot(a, b) * row_scales[:, None] * column_scales[None, :]
    halves = split_rows(total)
    for half in tl.static_range(2):
        rows = top + half * (ROWS // 2) + tl.arange(0, ROWS // 2)[:, None]
        places = result + expert.to(tl.int64) * (HEIGHT * WIDTH) + (rows * WIDTH + columns[None, :])
        inside = (rows < HEIGHT) & in_columns[None, :]
        sums = halves[half] + tl.load(places, inside, 0.0) if ACCUMULATE else halves[half]
        tl.store(places, sums.to(result.dtype.element_ty), inside)


def weight_gradients(
    inputs: Operand,
    grads: Operand,
    grad_hidden: Operand,
    activations: Operand,
    layout: Layout,
    grad_gate_up: Tensor | None,
    grad_down: Tensor | None,
    accumulate: bool,
) -> None:
    """Writes, or adds, grad_hidden^T inputs and grads^T activations, where inputs and grads have a row per token."""
    products = [
        (grad_hidden, None, inputs, layout.slots, grad_gate_up),
        (grads, layout.slots, activations, None, grad_down),
    ]
    # Everything is allocated before anything is added, so that running out of memory can be retried.
    launches = [
        (
            *_by_columns(left, left_slots, layout),
            left_slots,
            *_by_columns(right, right_slots, layout),
            right_slots,
            result,
        )
        for left, left_slots, right, right_slots, result in products
        if result is not None
    ]
    tile = choose_tile(inputs.values)
    if inputs.values.dtype not in (FP8, torch.float32):
        # Triton divides the stages between the loads of row numbers and the loads that depend on those.
        tile = tile._replace(stages=2 * tile.stages - 1)
    for *operands, result in launches:
        experts, height, width = result.shape
        _weight_gradient[(experts * triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns),)](
            *operands, layout.offsets, result, layout.rows.shape[1], height, width, accumulate, **tile.options()
        )
