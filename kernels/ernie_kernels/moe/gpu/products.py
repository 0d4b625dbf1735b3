"""Products of rows with their experts' weights. A program multiplies one tile of one expert's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.moe.gpu.casts import load_block, store_block
from ernie_kernels.moe.gpu.permutation import count_tiles, find_tile
from ernie_kernels.moe.gpu.tiles import Tile, choose_tile, split_rows
from ernie_kernels.moe.operands import Layout, Operand

GROUP = tl.constexpr(8)
"""This many tiles of rows go through the columns together, and so find each other's weights in the L2 cache."""


def _grid(layout: Layout, tile: Tile, blocks: int) -> tuple[int]:
    return (triton.cdiv(count_tiles(layout, tile.rows), GROUP.value) * GROUP.value * blocks,)


@triton.jit
def _find_work(
    offsets: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert, block of columns and first row, and the end of that expert's rows."""
    program = tl.program_id(0)
    expert, begin, end = find_tile(offsets, program // (GROUP * BLOCKS) * GROUP + program % GROUP, EXPERTS, ROWS)
    return expert.to(tl.int64), program // GROUP % BLOCKS, begin, end


@triton.jit
def _span(begin: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows from `begin`, and which are live. The others repeat the last, so that they may be read without a mask."""
    rows = begin + tl.arange(0, ROWS)
    return tl.minimum(rows, end - 1).to(tl.int64), rows < end


@triton.jit
def _multiply(
    left: tl.tensor,
    left_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    in_columns: tl.tensor,
    block_scales: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`rows` of left [., PARTS, DEPTH] times the columns that the pointers `columns` begin, in fp32.

    In FP8 the columns lie in one block, whose scales along the depth begin at `block_scales`.
    """
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    depth = tl.arange(0, STEP)
    left_tile = left + rows[:, None] * (PARTS * DEPTH) + depth[None, :]
    right_tile = columns[None, :] + depth[:, None] * DEPTH_STRIDE
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for step in range(PARTS * STEPS):
        if DEPTH % STEP == 0:
            start = step * STEP
            a = tl.load(left_tile + start)
            b = tl.load(right_tile + start * DEPTH_STRIDE, in_columns[None, :], 0.0)
        else:
            start = step // STEPS * DEPTH + step % STEPS * STEP
            in_depth = step % STEPS * STEP + depth < DEPTH
            a = tl.load(left_tile + start, in_depth[None, :], 0.0)
            b = tl.load(right_tile + start * DEPTH_STRIDE, in_depth[:, None] & in_columns[None, :], 0.0)
        if left_scales is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            scale = tl.load(left_scales + rows * (PARTS * STEPS) + step) * tl.load(block_scales + step * SCALE_STRIDE)
            total += tl.dot(a, b) * scale[:, None]
    return total


@triton.jit
def _multiply_block(
    left: tl.tensor,
    left_scales: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    matrix: tl.tensor,
    block: tl.tensor,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BACKWARD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`_multiply` by a block of columns of weights[matrix], which is [WIDTH, PARTS * DEPTH].

    In backward, whatever has no transposed copy (plain weights, and the scales of FP8) is a transposed view.
    """
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    weights += matrix * (WIDTH * PARTS * DEPTH)
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = PARTS * ((DEPTH + STEP - 1) // STEP)
    VIEW: tl.constexpr = BACKWARD and weight_scales is None
    if weight_scales is not None:
        weight_scales += matrix * (BLOCKS * STEPS) + block * (1 if BACKWARD else STEPS)
    return _multiply(
        left, left_scales, rows, weights + columns * (1 if VIEW else PARTS * DEPTH), columns < WIDTH, weight_scales,
        PARTS, DEPTH, WIDTH if VIEW else 1, BLOCKS if BACKWARD else 1, STEP,
    )  # fmt: skip


@triton.jit(do_not_specialize=["top_k"])
def _project_up(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    routing: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    activations: tl.tensor,
    activation_scales: tl.tensor,
    top_k: tl.tensor,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, block, begin, end = _find_work(offsets, EXPERTS, ROWS, (WIDTH + COLUMNS - 1) // COLUMNS)
    if begin >= end:
        return
    rows, live = _span(begin, end, ROWS)
    slots = tl.load(slot_of_row + rows)
    tokens = (slots // top_k).to(tl.int64)
    if weight_scales is None:
        # One product of twice the width. With gate and up columns in turn, each thread holds both of a pair.
        both = tl.arange(0, 2 * COLUMNS)
        columns = block * COLUMNS + both // 2
        starts = weights + ((2 * expert + both % 2) * WIDTH + columns) * SIZE
        pairs = _multiply(inputs, None, tokens, starts, columns < WIDTH, None, 1, SIZE, 1, 1, STEP)
        gate, up = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
    else:
        operands = inputs, input_scales, tokens, weights, weight_scales
        gate = _multiply_block(*operands, 2 * expert, block, 1, SIZE, WIDTH, False, COLUMNS, STEP)
        up = _multiply_block(*operands, 2 * expert + 1, block, 1, SIZE, WIDTH, False, COLUMNS, STEP)
    if hidden is not None:
        store_block(hidden, hidden_scales, 2 * rows, live, block, WIDTH, gate)
        store_block(hidden, hidden_scales, 2 * rows + 1, live, block, WIDTH, up)
    weighted = gate * tl.sigmoid(gate) * up * tl.load(routing + slots)[:, None]
    store_block(activations, activation_scales, rows, live, block, WIDTH, weighted)


def project_up(
    inputs: Operand, gate_up: Operand, routing: Tensor, layout: Layout, hidden: Operand | None, activations: Operand
) -> None:
    """Gathers, multiplies, and applies SwiGLU and the routing weight. `hidden` keeps the product for backward."""
    (experts, _, size), width = gate_up.values.shape, activations.values.shape[1]
    tile = choose_tile(inputs.values)
    if gate_up.scales is None:
        tile = tile._replace(columns=tile.columns // 2)
    _project_up[_grid(layout, tile, triton.cdiv(width, tile.columns))](
        *inputs, *gate_up, routing, layout.slots, layout.offsets, *(hidden or (None, None)), *activations,
        routing.shape[1], experts, size, width, **tile.options(),
    )  # fmt: skip


@triton.jit
def _project(
    left: tl.tensor,
    left_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    offsets: tl.tensor,
    result: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert, block, begin, end = _find_work(offsets, EXPERTS, ROWS, (SIZE + COLUMNS - 1) // COLUMNS)
    if begin >= end:
        return
    rows, live = _span(begin, end, ROWS)
    product = _multiply_block(
        left, left_scales, rows, weights, weight_scales, expert, block, PARTS, WIDTH, SIZE, PARTS == 2, COLUMNS, STEP
    )
    store_block(result, None, rows, live, block, SIZE, product)


def project(rows: Operand, weights: Operand, layout: Layout, result: Tensor) -> None:
    """Activations [rows, n] times `w_down`; or, in backward, gradients [rows, 2, n] times `w_gate_up` transposed."""
    (experts, size, depth), width = weights.values.shape, rows.values.shape[-1]
    tile = choose_tile(rows.values)
    _project[_grid(layout, tile, triton.cdiv(size, tile.columns))](
        *rows, *weights, layout.offsets, result, experts, depth // width, width, size, **tile.options()
    )


@triton.jit(do_not_specialize=["top_k"])
def _project_back(
    grads: tl.tensor,
    grad_scales: tl.tensor,
    weights: tl.tensor,
    weight_scales: tl.tensor,
    hidden: tl.tensor,
    hidden_scales: tl.tensor,
    routing: tl.tensor,
    slot_of_row: tl.tensor,
    offsets: tl.tensor,
    grad_hidden: tl.tensor,
    grad_hidden_scales: tl.tensor,
    activations: tl.tensor,
    activation_scales: tl.tensor,
    grad_routing_parts: tl.tensor,
    top_k: tl.tensor,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, block, begin, end = _find_work(offsets, EXPERTS, ROWS, BLOCKS)
    if begin >= end:
        return
    rows, live = _span(begin, end, ROWS)
    tokens = (tl.load(slot_of_row + rows) // top_k).to(tl.int64)
    product = _multiply_block(
        grads, grad_scales, tokens, weights, weight_scales, expert, block, 1, SIZE, WIDTH, True, COLUMNS, STEP
    )
    halves = split_rows(product)
    for half in tl.static_range(2):
        rows, live = _span(begin + half * (ROWS // 2), end, ROWS // 2)
        grad, slots = halves[half], tl.load(slot_of_row + rows)
        weight = tl.load(routing + slots)[:, None]
        gate = load_block(hidden, hidden_scales, 2 * rows, live, block, WIDTH, COLUMNS)
        up = load_block(hidden, hidden_scales, 2 * rows + 1, live, block, WIDTH, COLUMNS)
        opening = tl.sigmoid(gate)
        silu = gate * opening
        tl.store(grad_routing_parts + slots.to(tl.int64) * BLOCKS + block, tl.sum(grad * (silu * up), 1), live)
        store_block(activations, activation_scales, rows, live, block, WIDTH, silu * up * weight)
        grad *= weight
        store_block(grad_hidden, grad_hidden_scales, 2 * rows + 1, live, block, WIDTH, grad * silu)
        grad_gate = grad * up * (opening + silu * (1 - opening))
        store_block(grad_hidden, grad_hidden_scales, 2 * rows, live, block, WIDTH, grad_gate)


def project_back(
    grads: Operand,
    down: Operand,
    hidden: Operand,
    routing: Tensor,
    layout: Layout,
    grad_hidden: Operand,
    activations: Operand,
    grad_routing: Tensor,
) -> None:
    """Takes the output's gradients back through `w_down` and SwiGLU, and recomputes the activations on the way.

    A routing weight's gradient is the activations' gradient dotted with them, so the experts' outputs are not needed.
    """
    experts, width, size = down.values.shape
    tile = choose_tile(grads.values, wide=False)
    blocks = triton.cdiv(width, tile.columns)
    parts = routing.new_zeros(*routing.shape, blocks)
    _project_back[_grid(layout, tile, blocks)](
        *grads, *down, *hidden, routing, layout.slots, layout.offsets, *grad_hidden, *activations, parts,
        routing.shape[1], experts, size, width, **tile.options(),
    )  # fmt: skip
    torch.sum(parts, dim=2, out=grad_routing)
