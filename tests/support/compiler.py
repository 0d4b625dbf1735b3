"""Compiles the kernels that some code launches, for a card that need not be present.

The code runs on CPU tensors in one long-lived worker process, where Triton is not interpreted and a launch stops
after compiling. So the specialisations checked are exactly those that the launch code picks.
"""

import functools
import inspect
import multiprocessing
import os
import pkgutil
import re
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from ernie_kernels import backend
from tests.support.interpreter import has_triton

ROOT = Path(__file__).resolve().parents[2]
CAPABILITIES = (80, 89, 90)
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


@dataclass(frozen=True)
class Compiled:
    name: str
    shared: int
    """Bytes of shared memory."""
    spills: int
    """Bytes of stack per thread."""
    registers: int
    sass: str = field(repr=False)

    @property
    def uses_tensor_cores(self):
        return re.search(r"\b[HQI]G?MMA\b", self.sass) is not None


def compile_launches(function, capability, *args):
    """Runs the module-level `function(*args)` as if on that card; returns a `Compiled` per distinct kernel launched.

    Kernels write nothing, so their outputs hold whatever `torch.empty` left there.
    """
    if not has_triton():
        pytest.skip("needs Triton")
    # pytest's name for a test module need not be one that can be imported.
    module = ".".join(Path(inspect.getfile(function)).resolve().relative_to(ROOT).with_suffix("").parts)
    kernels = _worker().submit(_run, f"{module}:{function.__name__}", capability, args).result()
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability], f"{kernel} needs more shared memory than sm_{capability} has"
    return kernels


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start)


class _Card:
    """Stands in for Triton's driver. Triton keeps kernels by device number, so the capability serves as that."""

    def __init__(self):
        self.capability, self.launched = 90, {}

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


_card = _Card()


def _start():
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    launch = triton.JITFunction.run

    def warm_up(self, *args, grid, warmup, **kwargs):
        if not callable(grid):
            assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)), f"{grid} is too large"
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        _card.launched[kernel.hash] = kernel
        return kernel

    triton.JITFunction.run = warm_up
    triton.runtime.driver.set_active(_card)
    backend.uses_triton = lambda device: True
    backend.capability = lambda device: _card.capability


def _run(name, capability, args):
    _card.capability, _card.launched = capability, {}
    try:
        pkgutil.resolve_name(name)(*args)
    except Exception:
        # Triton's errors do not all survive the trip between processes.
        raise RuntimeError(traceback.format_exc()) from None
    return [_describe(kernel) for kernel in _card.launched.values()]


@functools.cache
def _describe(kernel):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        dump = subprocess.run([tool, "-res-usage", "-sass", file.name], check=True, capture_output=True, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", dump.stdout).groups()
    return Compiled(kernel.name, kernel.metadata.shared, int(stack), int(registers), dump.stdout)
