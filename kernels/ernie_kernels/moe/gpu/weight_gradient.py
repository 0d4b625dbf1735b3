"""The weights' gradients. A program owns one tile of one expert's, and sums that expert's rows in order."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from ernie_kernels.moe.gpu.casts import FP8_BLOCK, load_block, magnitude_bits, scale_for, to_fp8
from ernie_kernels.moe.gpu.permutation import count_tiles, find_tile, first_tile
from ernie_kernels.moe.gpu.tiles import choose_tile, describe, load_tile, split_rows, suits_tma
from ernie_kernels.moe.operands import BLOCK, FP8, Layout, Operand, count_blocks

Factor = tuple[Tensor | TensorDescriptor, Tensor | None, Tensor | None]
"""What the kernel is given of one side: its values, their scales in FP8, and each row's token if it gathers them."""


@triton.jit
def _source_rows(token_of_row: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Where `rows` are in an operand: at their tokens if those are given, else in place."""
    if token_of_row is not None:
        rows = tl.load(token_of_row + rows, live, 0)
    return rows.to(tl.int64)


@triton.jit
def _transpose(
    values: tl.tensor, scales: tl.tensor, token_of_row: tl.tensor, offsets: tl.tensor, result: tl.tensor,
    result_scales: tl.tensor, EXPERTS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
    program = tl.program_id(0)
    tile, part, block = program // (PARTS * BLOCKS), program // BLOCKS % PARTS, program % BLOCKS
    _, begin, end = find_tile(offsets, tile, EXPERTS, FP8_BLOCK)
    if begin >= end:
        return
    span = tl.arange(0, FP8_BLOCK)
    live = begin + span < end
    rows = _source_rows(token_of_row, begin + span, live) * PARTS + part
    square = load_block(values, scales, rows, live, block, WIDTH, FP8_BLOCK)
    scale, inverse = scale_for(tl.max(magnitude_bits(square), 0))
    columns = block * FP8_BLOCK + span
    places = (tile.to(tl.int64) * PARTS + part) * WIDTH + columns
    tl.store(result_scales + places, scale, columns < WIDTH)
    codes = to_fp8(square * inverse[None, :])
    tl.store(result + places[None, :] * FP8_BLOCK + span[:, None], codes, (columns < WIDTH)[None, :])


def _factor(rows: Operand, tokens: Tensor | None, layout: Layout, step: int, columns: int) -> Factor:
    """`rows` for loading `step` by `columns` at a time. FP8 is cast again by 128x1, to tiles [tiles, width, 128]."""
    width, part = math.prod(rows.values.shape[1:]), rows.values.shape[-1]
    if rows.scales is None:
        values = rows.values.flatten(1)
        if tokens is None and suits_tma(values, width):
            # Such a descriptor gives zeros past an expert's last row, where memory may hold NaN.
            return create_ragged_descriptor(values, [step, columns]), None, None
        return values, None, tokens
    tiles, parts = count_tiles(layout, BLOCK), width // part
    values, scales = rows.values.new_empty(tiles, width, BLOCK), rows.scales.new_empty(tiles, width)
    _transpose[(tiles * parts * count_blocks(part),)](
        *rows, tokens, layout.offsets, values, scales, len(layout.offsets) - 1, parts, part, num_warps=8
    )
    return describe(values, [1, columns, step]), scales, None


@triton.jit
def _load_terms(
    source: tl.tensor, token_of_row: tl.tensor, begin: tl.tensor, end: tl.tensor, step: tl.tensor, first: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """STEP of the plain rows [begin, end) along AXIS, by COLUMNS from the column `first`, with zeros outside."""
    if isinstance(source, tl.tensor_descriptor):
        tile = load_ragged(source, begin, end - begin, [step * STEP, first])
        tile = tile.T if AXIS == 1 else tile
    else:
        # Loaded as it is multiplied: before Hopper, Triton does not load ahead a left factor that is transposed later.
        rows, columns = begin + step * STEP + tl.arange(0, STEP), (first + tl.arange(0, COLUMNS)).expand_dims(AXIS)
        places = source + _source_rows(token_of_row, rows, rows < end).expand_dims(1 - AXIS) * WIDTH + columns
        tile = tl.load(places, (rows < end).expand_dims(1 - AXIS) & (columns < WIDTH), 0.0)
    return tile


@triton.jit
def _weight_gradient(
    left: tl.tensor, left_scales: tl.tensor, left_tokens: tl.tensor,
    right: tl.tensor, right_scales: tl.tensor, right_tokens: tl.tensor, result: tl.tensor, offsets: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    expert = program // (DOWN * ACROSS)
    begin, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    if ACCUMULATE and begin == end:
        return
    top, first = program // ACROSS % DOWN * ROWS, program % ACROSS * COLUMNS
    rows, columns = top + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(tl.cdiv(end - begin, STEP), num_stages=STAGES):
        if left_scales is None:
            a = _load_terms(left, left_tokens, begin, end, step, top, HEIGHT, STEP, ROWS, 1)
            b = _load_terms(right, right_tokens, begin, end, step, first, WIDTH, STEP, COLUMNS, 0)
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            tile = first_tile(begin, expert, STEP) + step
            a = load_tile(left, (tile, top, 0), HEIGHT, STEP, 1, ROWS, STEP)
            b = load_tile(right, (tile, first, 0), WIDTH, STEP, 1, COLUMNS, STEP)
            row_scales = tl.load(left_scales + tile.to(tl.int64) * HEIGHT + rows, rows < HEIGHT, 0.0)
            column_scales = tl.load(right_scales + tile.to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0)
            total += tl.dot(a, b.T) * row_scales[:, None] * column_scales[None, :]
    halves = split_rows(total)
    for half in tl.static_range(2):
        rows = top + half * (ROWS // 2) + tl.arange(0, ROWS // 2)[:, None]
        places = result + expert.to(tl.int64) * (HEIGHT * WIDTH) + (rows * WIDTH + columns[None, :])
        inside = (rows < HEIGHT) & (columns < WIDTH)[None, :]
        sums = halves[half] + tl.load(places, inside, 0.0) if ACCUMULATE else halves[half]
        tl.store(places, sums.to(result.dtype.element_ty), inside)


def weight_gradients(
    inputs: Operand, grads: Operand, grad_hidden: Operand, activations: Operand, layout: Layout,
    grad_gate_up: Tensor | None, grad_down: Tensor | None, accumulate: bool,
) -> None:  # fmt: skip
    """Writes, or adds, grad_hidden^T inputs and grads^T activations, where inputs and grads have a row per token."""
    if accumulate and not len(layout.slots):
        return
    rows, columns, step, warps, stages = choose_tile(inputs.values)
    if inputs.values.dtype not in (FP8, torch.float32):
        # Triton divides the stages between the loads of row numbers and the loads that depend on those.
        stages = 2 * stages - 1
    tokens = layout.slots // layout.rows.shape[1]
    products = (grad_hidden, None, inputs, tokens, grad_gate_up), (grads, tokens, activations, None, grad_down)
    # Everything is allocated before anything is added, so that running out of memory can be retried.
    launches = [
        (_factor(left, left_tokens, layout, step, rows), _factor(right, right_tokens, layout, step, columns), result)
        for left, left_tokens, right, right_tokens, result in products
        if result is not None
    ]
    for left_factor, right_factor, result in launches:
        experts, height, width = result.shape
        _weight_gradient[(experts * triton.cdiv(height, rows) * triton.cdiv(width, columns),)](
            *left_factor, *right_factor, result, layout.offsets, height, width, accumulate, rows, columns, step, stages,
            num_warps=warps,
        )  # fmt: skip
