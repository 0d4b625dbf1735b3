"""Loading and storing blocks of rows, plain or FP8, and the kernels that only cast."""

import triton
import triton.language as tl
from torch import Tensor

from ernie_kernels.moe.operands import BLOCK, Operand, count_blocks

FP8_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes. Unlike floats, their maximum does not pass over a NaN."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale of a block and its inverse, from the largest of its `magnitude_bits`."""
    # 448 is 1.75 * 2^8, and the sum carries into the exponent just when the mantissa is over 1.75.
    exponent = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 127 - 100)
    scale = tl.where(largest < 0x7F800000, exponent << 23, 0x7FC00000)
    return scale.to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """The nearest E4M3 to each fp32 value."""
    if not tl.target_info.cuda_capability_geq(9):
        # There Triton goes through fp16, which rounds twice. Keeping the lost bits as one odd bit makes that harmless.
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
    return values.to(tl.float8e4nv)


@triton.jit
def load_block(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The `block`-th COLUMNS of `rows` (int64) in fp32, and zero outside. In FP8, COLUMNS is that of a scale."""
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    inside = live[:, None] & (columns < WIDTH)[None, :]
    tile = tl.load(values + rows[:, None] * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
    if scales is not None:
        tile *= tl.load(scales + rows * ((WIDTH + COLUMNS - 1) // COLUMNS) + block, live, 0.0)[:, None]
    return tile


@triton.jit
def store_block(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """The inverse of `load_block`. Columns of `tile` past WIDTH must be zero."""
    COLUMNS: tl.constexpr = tile.shape[1]
    if scales is not None:
        tl.static_assert(COLUMNS == FP8_BLOCK)
        scale, inverse = scale_for(tl.max(magnitude_bits(tile), 1))
        tl.store(scales + rows * ((WIDTH + COLUMNS - 1) // COLUMNS) + block, scale, live)
        tile = to_fp8(tile * inverse[:, None])
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    inside = live[:, None] & (columns < WIDTH)[None, :]
    tl.store(values + rows[:, None] * WIDTH + columns[None, :], tile.to(values.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def _convert_rows(
    source: tl.tensor,
    source_scales: tl.tensor,
    target: tl.tensor,
    target_scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
    block = tl.program_id(0) % BLOCKS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = load_block(source, source_scales, rows, rows < count, block, WIDTH, FP8_BLOCK)
    store_block(target, target_scales, rows, rows < count, block, WIDTH, tile)


def convert_rows(source: Operand, target: Operand) -> None:
    width, rows = source.values.shape[-1], 32
    if count := source.values.numel() // width:
        _convert_rows[(triton.cdiv(count, rows) * count_blocks(width),)](*source, *target, count, width, rows)


@triton.jit
def _quantize_weights(
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    transposed: tl.tensor,
    PARTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each scale of weights [experts, PARTS * HEIGHT, WIDTH]."""
    DOWN: tl.constexpr = (HEIGHT + FP8_BLOCK - 1) // FP8_BLOCK
    ACROSS: tl.constexpr = (WIDTH + FP8_BLOCK - 1) // FP8_BLOCK
    program = tl.program_id(0)
    part = program // (DOWN * ACROSS)
    start = (part // PARTS).to(tl.int64) * (PARTS * HEIGHT * WIDTH)
    rows = program // ACROSS % DOWN * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[:, None]
    columns = program % ACROSS * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    rows += part % PARTS * HEIGHT
    tile = tl.load(weights + start + (rows * WIDTH + columns), inside, 0.0).to(tl.float32)
    scale, inverse = scale_for(tl.max(magnitude_bits(tile)))
    codes = to_fp8(tile * inverse)
    tl.store(scales + program, scale)
    tl.store(values + start + (rows * WIDTH + columns), codes, inside)
    tl.store(transposed + start + (columns * (PARTS * HEIGHT) + rows), codes, inside)


def quantize_weights(weights: Tensor, parts: int, values: Tensor, scales: Tensor, transposed: Tensor) -> None:
    _, rows, width = weights.shape
    _quantize_weights[(scales.numel(),)](weights, values, scales, transposed, parts, rows // parts, width, num_warps=8)
