"""SwiGLU in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.fused.gpu.tiles import Tile, load_float, tile_indices


def swiglu_forward(gate_up: Tensor, out: Tensor) -> None:
    _launch(gate_up, None, out)


def swiglu_backward(grad: Tensor, gate_up: Tensor, grad_gate_up: Tensor) -> None:
    _launch(gate_up, grad, grad_gate_up)


def _launch(gate_up: Tensor, grad: Tensor | None, out: Tensor) -> None:
    width = gate_up.shape[-1] // 2
    rows, tile = gate_up.numel() // (2 * width), Tile.of(width, widest=512, elements=2048)
    _swiglu[tile.grid(rows, width)](gate_up, grad, out, rows, width, tile.rows, tile.columns, num_warps=tile.warps)


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    gate_up: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    rows: int,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    """Writes the activation or, given its gradient, that of `gate_up`."""
    row, column = tile_indices(tl.program_id(0), tl.program_id(1), tile_rows, tile_columns)
    single, double, mask = row * width + column, row * (2 * width) + column, (row < rows) & (column < width)
    gate, up = load_float(gate_up + double, mask), load_float(gate_up + double + width, mask)
    sigmoid = tl.sigmoid(gate)
    if grad is None:
        tl.store(out + single, gate * sigmoid * up, mask)
    else:
        pull = load_float(grad + single, mask) * sigmoid
        tl.store(out + double, pull * up * (1 + gate * (1 - sigmoid)), mask)
        tl.store(out + double + width, pull * gate, mask)
