"""Small Triton kernels that test the harness itself."""

import triton
import triton.language as tl


@triton.jit
def multiply_add(x, y, out, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(out + index, tl.load(x + index) * tl.load(y + index) + 1.5)


@triton.jit
def copy(x, out, count, size: tl.constexpr):
    index = tl.arange(0, size)
    tl.store(out + index, tl.load(x + index, index < count))


@triton.jit
def product(left, right, out, depth, size: tl.constexpr, precision: tl.constexpr):
    """`left` is a descriptor of [size, depth]; `right` points to [size, depth]."""
    right = tl.make_tensor_descriptor(right, [size, depth], [depth, 1], [size, 32])
    total = tl.zeros((size, size), tl.float32)
    for start in range(0, depth, 32):
        total = tl.dot(left.load([0, start]), right.load([0, start]).T, total, input_precision=precision)
    index = tl.arange(0, size)
    tl.store(out + index[:, None] * size + index[None, :], total)
