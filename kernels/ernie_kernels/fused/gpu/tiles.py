"""Cutting a matrix into tiles, for kernels that are bound by memory."""

from typing import NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @classmethod
    def of(cls, width: int, *, widest: int, elements: int) -> "Tile":
        """A tile of at least `elements`, which spans `width` unless that exceeds `widest`. A thread holds 16."""
        columns = min(1 << (width - 1).bit_length(), widest)
        rows = max(1, elements // columns)
        return cls(rows, columns, min(16, rows * columns // 512))

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-width // self.columns)


@triton.jit
def tile_indices(
    row_block: tl.tensor, column_block: tl.tensor, tile_rows: tl.constexpr, tile_columns: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row numbers [tile_rows, 1], in int64, and column numbers [1, tile_columns]."""
    row = tl.cast(row_block, tl.int64) * tile_rows + tl.arange(0, tile_rows)
    column = column_block * tile_columns + tl.arange(0, tile_columns)
    return row[:, None], column[None, :]


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
