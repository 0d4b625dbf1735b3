"""Compiling for a card that need not be present, and what the tests ask of the result."""

import pytest

from benchmarks import compiler
from tests.support.interpreter import has_triton

CAPABILITIES = (80, 89, 90)


def compile_launches(function, capability, *args):
    """As in `benchmarks.compiler`, for kernels that must all fit the card."""
    if not has_triton():
        pytest.skip("needs Triton")
    kernels = compiler.compile_launches(function, capability, *args)
    for kernel in kernels:
        assert kernel.shared <= compiler.SHARED_MEMORY[capability], f"{kernel} does not fit sm_{capability}"
    return kernels


def assert_hopper_loops(kernel):
    """Each main loop multiplies by wgmma that ptxas has left in flight, and has TMA load at least two steps ahead."""
    assert kernel.loops and kernel.stages >= 3, kernel
    for loop in kernel.loops:
        # ptxas serialises by waiting after each instruction. One wait is due for a whole product, which has 4 or more.
        assert 0 < 4 * loop.waits <= loop.wgmma, (kernel, loop)
        assert loop.tma and not loop.spills, (kernel, loop)
