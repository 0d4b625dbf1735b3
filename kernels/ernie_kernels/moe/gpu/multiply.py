"""The main loop of the products of rows with their experts' weights. A program has one tile of one expert's rows."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ernie_kernels.moe.gpu.permutation import count_tiles, find_tile
from ernie_kernels.moe.gpu.tiles import describe, load_tile
from ernie_kernels.moe.operands import Layout, Operand

GROUP = tl.constexpr(8)
"""This many tiles of rows go through the columns together, and so find each other's weights in the L2 cache."""


@dataclass(frozen=True)
class Product:
    """All that a kernel is compiled for: rows [., parts, depth] times matrices [width, parts * depth], transposed."""

    experts: int
    width: int
    parts: int
    depth: int
    backward: bool
    """Whatever has no transposed copy for backward (plain weights, and the scales of FP8) is then a view."""
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    matrices: int = 1
    """With 2, a program takes the same columns of the next matrix too, in one product of twice the width."""

    @property
    def blocks(self) -> int:
        return -(-self.width // self.columns)

    @property
    def steps(self) -> int:
        """In each part."""
        return -(-self.depth // self.step)

    def launch(self, kernel: triton.JITFunction, layout: Layout, *arguments: object) -> None:
        if len(layout.slots):
            programs = triton.cdiv(count_tiles(layout, self.rows), GROUP.value) * GROUP.value * self.blocks
            kernel[(programs,)](*arguments, layout.offsets, self, num_warps=self.warps, num_stages=self.stages)

    def describe_rows(self, values: Tensor) -> Tensor | TensorDescriptor:
        """For rows that are read in order. Hopper's TMA cannot gather."""
        by_part = values.view(len(values), self.parts, self.depth).transpose(0, 1)
        return describe(by_part, [1, self.rows, self.step])

    def describe_weights(self, weights: Operand) -> Tensor | TensorDescriptor:
        if self.backward and weights.scales is None:
            return describe(weights.values.mT, [1, self.step, self.columns])
        matrices = weights.values.view(-1, self.width, self.parts * self.depth)
        return describe(matrices, [self.matrices, self.columns, self.step], self.depth)


@triton.jit
def find_work(offsets: tl.tensor, product: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's expert, block of columns and first row, and the end of that expert's rows."""
    program = tl.program_id(0)
    tile = program // (GROUP * product.blocks) * GROUP + program % GROUP
    expert, begin, end = find_tile(offsets, tile, product.experts, product.rows)
    return expert, program // GROUP % product.blocks, begin, end


@triton.jit
def _load_rows(
    source: tl.tensor, begin: tl.tensor, rows: tl.tensor, part: tl.tensor, start: tl.tensor, product: tl.constexpr
) -> tl.tensor:
    if isinstance(source, tl.tensor_descriptor):
        # Rows past the expert's end may hold anything. They reach only their own rows of the product.
        tile = source.load([part, begin, start]).reshape(product.rows, product.step)
    else:
        terms = tl.arange(0, product.step)[None, :]
        places = source + (rows[:, None] * (product.parts * product.depth) + terms) + (part * product.depth + start)
        tile = (
            tl.load(places)
            if product.depth % product.step == 0
            else tl.load(places, start + terms < product.depth, 0.0)
        )
    return tile


@triton.jit
def multiply(
    left: tl.tensor, left_scales: tl.tensor, begin: tl.tensor, rows: tl.tensor,
    weights: tl.tensor, weight_scales: tl.tensor, matrix: tl.tensor, block: tl.tensor, product: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` of `left` times a block of columns of weights[matrix], in fp32. TMA takes the rows from `begin`."""
    STEPS: tl.constexpr = product.parts * product.steps
    DEPTH: tl.constexpr = product.parts * product.depth
    total = tl.full([product.rows, product.matrices * product.columns], 0, tl.float32)
    for step in tl.range(STEPS, num_stages=product.stages):
        part = 0 if product.parts == 1 else step // product.steps
        start = (step - part * product.steps) * product.step
        # A part's last step may take weights from the next part. The rows have zeros there.
        term, column = part * product.depth + start, block * product.columns
        a = _load_rows(left, begin, rows, part, start, product)
        if product.backward and weight_scales is None:
            b = load_tile(weights, (matrix, term, column), DEPTH, product.width, 1, product.step, product.columns)
        else:
            b = load_tile(
                weights, (matrix, column, term), product.width, DEPTH, product.matrices, product.columns, product.step
            ).T
        if weight_scales is None:
            total = tl.dot(a, b, total, input_precision="ieee")
        else:
            place = step * product.blocks + block if product.backward else block * STEPS + step
            scale = tl.load(weight_scales + matrix.to(tl.int64) * (product.blocks * STEPS) + place)
            total += tl.dot(a, b) * (tl.load(left_scales + rows * STEPS + step) * scale)[:, None]
    return total
