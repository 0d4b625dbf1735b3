"""The kernels that multiply rows by their experts' weights, and what each does with its product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.moe.gpu.casts import load_block, store_block
from ernie_kernels.moe.gpu.multiply import Product, find_work, multiply
from ernie_kernels.moe.gpu.tiles import choose_tile, split_rows
from ernie_kernels.moe.operands import Layout, Operand


@triton.jit
def _span(begin: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows from `begin`, and which are live. The others repeat the last, so that they may be read without a mask."""
    rows = begin + tl.arange(0, ROWS)
    return tl.minimum(rows, end - 1).to(tl.int64), rows < end


@triton.jit(do_not_specialize=["top_k"])
def _project_up(
    inputs: tl.tensor, input_scales: tl.tensor, weights: tl.tensor, weight_scales: tl.tensor, routing: tl.tensor,
    hidden: tl.tensor, hidden_scales: tl.tensor, activations: tl.tensor, activation_scales: tl.tensor,
    slot_of_row: tl.tensor, top_k: tl.tensor, offsets: tl.tensor, product: tl.constexpr,
) -> None:  # fmt: skip
    expert, block, begin, end = find_work(offsets, product)
    if begin >= end:
        return
    rows, live = _span(begin, end, product.rows)
    slots = tl.load(slot_of_row + rows)
    operands = inputs, input_scales, begin, (slots // top_k).to(tl.int64), weights, weight_scales
    if product.matrices == 2:
        both = multiply(*operands, 2 * expert, block, product)
        gate, up = tl.split(both.reshape(product.rows, 2, product.columns).permute(0, 2, 1))
    else:
        gate, up = multiply(*operands, 2 * expert, block, product), multiply(*operands, 2 * expert + 1, block, product)
    if hidden is not None:
        store_block(hidden, hidden_scales, 2 * rows, live, block, product.width, gate)
        store_block(hidden, hidden_scales, 2 * rows + 1, live, block, product.width, up)
    weighted = gate * tl.sigmoid(gate) * up * tl.load(routing + slots)[:, None]
    store_block(activations, activation_scales, rows, live, block, product.width, weighted)


def project_up(
    inputs: Operand, gate_up: Operand, routing: Tensor, layout: Layout, hidden: Operand | None, activations: Operand
) -> None:
    """Gathers, multiplies, and applies SwiGLU and the routing weight. `hidden` keeps the product for backward."""
    (experts, _, size), width = gate_up.values.shape, activations.values.shape[1]
    tile = choose_tile(inputs.values)
    # FP8 holds each step's product beside the sum, which leaves no registers for gate and up at once.
    matrices = 2 if gate_up.scales is None else 1
    product = Product(experts, width, 1, size, False, *tile._replace(columns=tile.columns // matrices), matrices)
    product.launch(
        _project_up, layout, *inputs, product.describe_weights(gate_up), gate_up.scales, routing,
        *(hidden or (None, None)), *activations, layout.slots, routing.shape[1],
    )  # fmt: skip


@triton.jit
def _project(
    left: tl.tensor, left_scales: tl.tensor, weights: tl.tensor, weight_scales: tl.tensor, result: tl.tensor,
    offsets: tl.tensor, product: tl.constexpr,
) -> None:  # fmt: skip
    expert, block, begin, end = find_work(offsets, product)
    if begin >= end:
        return
    rows, live = _span(begin, end, product.rows)
    total = multiply(left, left_scales, begin, rows, weights, weight_scales, expert, block, product)
    store_block(result, None, rows, live, block, product.width, total)


def project(rows: Operand, weights: Operand, layout: Layout, result: Tensor) -> None:
    """Activations [rows, n] times `w_down`; or, in backward, gradients [rows, 2, n] times `w_gate_up` transposed."""
    (experts, size, depth), width = weights.values.shape, rows.values.shape[-1]
    product = Product(experts, size, depth // width, width, depth > width, *choose_tile(rows.values))
    sources = product.describe_rows(rows.values), rows.scales, product.describe_weights(weights), weights.scales
    product.launch(_project, layout, *sources, result)


@triton.jit(do_not_specialize=["top_k"])
def _project_back(
    grads: tl.tensor, grad_scales: tl.tensor, weights: tl.tensor, weight_scales: tl.tensor,
    hidden: tl.tensor, hidden_scales: tl.tensor, routing: tl.tensor, grad_hidden: tl.tensor,
    grad_hidden_scales: tl.tensor, activations: tl.tensor, activation_scales: tl.tensor, grad_routing_parts: tl.tensor,
    slot_of_row: tl.tensor, top_k: tl.tensor, offsets: tl.tensor, product: tl.constexpr,
) -> None:  # fmt: skip
    expert, block, begin, end = find_work(offsets, product)
    if begin >= end:
        return
    rows, live = _span(begin, end, product.rows)
    tokens = (tl.load(slot_of_row + rows) // top_k).to(tl.int64)
    halves = split_rows(multiply(grads, grad_scales, begin, tokens, weights, weight_scales, expert, block, product))
    WIDTH: tl.constexpr = product.width
    for half in tl.static_range(2):
        rows, live = _span(begin + half * (product.rows // 2), end, product.rows // 2)
        grad, slots = halves[half], tl.load(slot_of_row + rows)
        weight = tl.load(routing + slots)[:, None]
        gate = load_block(hidden, hidden_scales, 2 * rows, live, block, WIDTH, product.columns)
        up = load_block(hidden, hidden_scales, 2 * rows + 1, live, block, WIDTH, product.columns)
        opening = tl.sigmoid(gate)
        silu = gate * opening
        tl.store(grad_routing_parts + slots.to(tl.int64) * product.blocks + block, tl.sum(grad * (silu * up), 1), live)
        grad *= weight
        # In this order, each store frees the registers of one tile.
        grad_gate = grad * up * (opening + silu * (1 - opening))
        store_block(grad_hidden, grad_hidden_scales, 2 * rows, live, block, WIDTH, grad_gate)
        store_block(grad_hidden, grad_hidden_scales, 2 * rows + 1, live, block, WIDTH, grad * silu)
        store_block(activations, activation_scales, rows, live, block, WIDTH, silu * up * weight)


def project_back(
    grads: Operand, down: Operand, hidden: Operand, routing: Tensor, layout: Layout,
    grad_hidden: Operand, activations: Operand, grad_routing: Tensor,
) -> None:  # fmt: skip
    """Takes the output's gradients back through `w_down` and SwiGLU, and recomputes the activations on the way.

    A routing weight's gradient is the activations' gradient dotted with them, so the experts' outputs are not needed.
    """
    experts, width, size = down.values.shape
    product = Product(experts, width, 1, size, True, *choose_tile(grads.values, wide=False))
    # Filling this also gives autograd's thread the CUDA context that Triton needs in order to encode a descriptor.
    parts = routing.new_zeros(*routing.shape, product.blocks)
    product.launch(
        _project_back, layout, *grads, product.describe_weights(down), down.scales, *hidden, routing, *grad_hidden,
        *activations, parts, layout.slots, routing.shape[1],
    )  # fmt: skip
    torch.sum(parts, dim=2, out=grad_routing)
