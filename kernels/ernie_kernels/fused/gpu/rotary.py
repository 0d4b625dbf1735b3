"""Uni-RoPE in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.fused.gpu.tiles import Tile, load_float, tile_indices


def rotate_pairs(x: Tensor, table: Tensor, out: Tensor, direction: float) -> None:
    """Turns x [tokens, heads, dim] by table [positions, dim] of (cos, sin), which repeats over the tokens."""
    tokens, heads, dim = x.shape
    tile = Tile.of(dim, widest=512, elements=2048)
    # The stride of a lone token is arbitrary, and Triton would compile again for it.
    token_stride = x.stride(0) if tokens > 1 else 0
    _rotate[tile.grid(tokens * heads, dim)](
        *(x, table, out, direction, tokens, len(table), token_stride, x.stride(1)),
        *(heads, dim, tile.rows, tile.columns),
        num_warps=tile.warps,
    )


@triton.jit(do_not_specialize=["tokens", "positions"])
def _rotate(
    x: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    direction: float,
    tokens: int,
    positions: int,
    token_stride: int,
    head_stride: int,
    heads: tl.constexpr,
    dim: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    row, column = tile_indices(tl.program_id(0), tl.program_id(1), tile_rows, tile_columns)
    token, head = row // heads, row % heads
    mask = (token < tokens) & (column < dim)
    values = load_float(x + token * token_stride + head * head_stride + column, mask)
    turns = load_float(table + (token.to(tl.int32) % positions).to(tl.int64) * dim + column, mask)
    even, odd = tl.split(tl.reshape(values, (tile_rows, tile_columns // 2, 2)))
    cos, sin = tl.split(tl.reshape(turns, (tile_rows, tile_columns // 2, 2)))
    sin *= direction
    turned = tl.join(even * cos - odd * sin, odd * cos + even * sin)
    tl.store(out + row * dim + column, tl.reshape(turned, (tile_rows, tile_columns)), mask)
