"""RMSNorm in Triton.

A program holds whole rows, up to `WIDEST`. Wider rows are shared by several programs, each of which also reads the
others' columns for the row's sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.fused.gpu.tiles import Tile, load_float, tile_indices

WIDEST = 8192
# Each program sums its rows' share of the weight's gradient. Their number is the same on every card, and so is the sum.
# This many are one wave of two on each core of an H100.
BACKWARD_PROGRAMS = 264
PREFETCH_BYTES = 64 * 2**10


def rms_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, normed: Tensor, total: Tensor | None, eps: float
) -> None:
    width = x.shape[-1]
    rows, tile = x.numel() // width, Tile.of(width, widest=WIDEST, elements=2048)
    _norm_forward[tile.grid(rows, width)](
        x, residual, weight, normed, total, eps, rows, width, tile.rows, tile.columns, num_warps=tile.warps
    )


def rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, grad_x: Tensor, grad_weight: Tensor, eps: float
) -> None:
    width = x.shape[-1]
    rows, tile = x.numel() // width, Tile.of(width, widest=WIDEST, elements=4096)
    row_blocks, column_blocks = tile.grid(rows, width)
    shares = x.new_empty(min(row_blocks, BACKWARD_PROGRAMS), width, dtype=torch.float32)
    step_bytes = tile.rows * tile.columns * sum(each.itemsize for each in (grad, grad_total, x) if each is not None)
    _norm_backward[len(shares), column_blocks](
        grad, grad_total, x, weight, grad_x, shares, eps, rows, width, tile.rows, tile.columns,
        1 + min(2, PREFETCH_BYTES // step_bytes), num_warps=tile.warps,
    )  # fmt: skip
    grad_weight.copy_(shares.sum(0))


@triton.jit
def _load_sum(x: tl.tensor, residual: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """x, or x + residual as it is stored: backward sees only the rounded sum."""
    values = load_float(x + offsets, mask)
    if residual is not None:
        values = (values + load_float(residual + offsets, mask)).to(residual.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _other_columns(step: tl.tensor, tile_columns: tl.constexpr) -> tl.tensor:
    """The columns of the program `step` places further along the row."""
    return (tl.program_id(1) + step) % tl.num_programs(1) * tile_columns + tl.arange(0, tile_columns)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    rows: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column = tile_indices(tl.program_id(0), tl.program_id(1), tile_rows, tile_columns)
    offsets, mask = row * width + column, (row < rows) & (column < width)
    values = _load_sum(x, residual, offsets, mask)
    if residual is not None:
        tl.store(total + offsets, values, mask)
    squares = tl.sum(values * values, 1)
    if width > tile_columns:
        for step in range(1, tl.num_programs(1)):
            other = _other_columns(step, tile_columns)
            others = _load_sum(x, residual, row * width + other, (row < rows) & (other < width))
            squares += tl.sum(others * others, 1)
    scale = tl.rsqrt(squares / width + eps)[:, None]
    tl.store(normed + offsets, values * scale * load_float(weight + column, column < width), mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    grad: tl.tensor,
    grad_total: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    shares: tl.tensor,
    eps: float,
    rows: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    column = tile_indices(0, tl.program_id(1), tile_rows, tile_columns)[1]
    gains = load_float(weight + column, column < width)
    share = tl.zeros((tile_rows, tile_columns), tl.float32)
    for block in tl.range(tl.program_id(0), tl.cdiv(rows, tile_rows), tl.num_programs(0), num_stages=stages):
        row = tile_indices(block, 0, tile_rows, tile_columns)[0]
        offsets, mask = row * width + column, (row < rows) & (column < width)
        values, grads = load_float(x + offsets, mask), load_float(grad + offsets, mask)
        squares, overlap = tl.sum(values * values, 1), tl.sum(values * grads * gains, 1)
        if width > tile_columns:
            for step in range(1, tl.num_programs(1)):
                other = _other_columns(step, tile_columns)
                places, inside = row * width + other, (row < rows) & (other < width)
                others = load_float(x + places, inside)
                pulls = load_float(grad + places, inside) * load_float(weight + other, other < width)
                squares += tl.sum(others * others, 1)
                overlap += tl.sum(others * pulls, 1)
        # With eps = 0, the rows past the end would put 0 * inf into the weight's gradient.
        scale = tl.where(row < rows, tl.rsqrt(squares / width + eps)[:, None], 0.0)
        unit = values * scale
        share += grads * unit
        result = (grads * gains - unit * (overlap[:, None] * scale / width)) * scale
        if grad_total is not None:
            result += load_float(grad_total + offsets, mask)
        tl.store(grad_x + offsets, result, mask)
    tl.store(shares + tl.program_id(0).to(tl.int64) * width + column, tl.sum(share, 0)[None, :], column < width)
