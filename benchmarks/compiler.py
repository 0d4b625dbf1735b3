"""Compiles the kernels that some code launches, for a card that need not be present, and reads their machine code.

The code runs on CPU tensors in one long-lived worker process, where Triton is not interpreted and a launch stops
after compiling. So the specialisations are exactly those that the launch code picks.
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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ernie_kernels import backend

ROOT = Path(__file__).resolve().parents[1]
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}
"""The bytes that one program may have. Each also takes 1 KiB for the driver, and a core has that much more."""
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
TENSOR_CORES = r"\b[HQI]G?MMA\b"


class Loop(NamedTuple):
    """A main loop's instructions: all, and those of each kind."""

    instructions: int
    wgmma: int
    waits: int
    """For wgmma to finish."""
    tma: int
    async_copies: int
    blocking_loads: int
    spills: int

    @classmethod
    def of(cls, sass: str) -> "Loop":
        kinds = ";", "[HQ]GMMA", r"WARPGROUP\.DEPBAR", "UTMALDG", "LDGSTS", r"\bLDG\.", r"\b(LDL|STL)\b"
        return cls(*(len(re.findall(kind, sass)) for kind in kinds))


@dataclass(frozen=True)
class Compiled:
    name: str
    warps: int
    registers: int
    spills: int
    """Bytes of stack per thread."""
    shared: int
    """Bytes of shared memory."""
    stages: int
    """How many steps' operands the deepest of its pipelines holds in shared memory."""
    sass: str = field(repr=False)

    @property
    def uses_tensor_cores(self) -> bool:
        return re.search(TENSOR_CORES, self.sass) is not None

    @property
    def loops(self) -> list[Loop]:
        """Those that use tensor cores. Where ptxas has unrolled them, the stretch from the first use to the last."""
        bodies = []
        for branch in re.finditer(r"/\*(\w+)\*/[^;]* BRA[^;]* 0x(\w+) ?;", self.sass):
            if int(branch[2], 16) < int(branch[1], 16):
                bodies.append(self.sass[self.sass.index(f"/*{branch[2]:0>4}*/") : branch.end()])
        # Waiting for a barrier jumps past the kernel's end and back, which is no loop.
        bodies = [body for body in bodies if re.search(TENSOR_CORES, body) and "EXIT" not in body]
        unrolled = re.findall(f"{TENSOR_CORES}.*{TENSOR_CORES}", self.sass, re.DOTALL)
        return [Loop.of(body) for body in bodies or unrolled]

    def widest(self, instruction: str) -> int:
        """The most bytes that a thread moves by one such instruction, LDG or STG; 0 if there is none."""
        found = re.findall(rf"\b{instruction}(?:STS)?\.E\S*?(?:\.U?(8|16|64|128)\S*)? ", self.sass)
        return max((int(bits or 32) // 8 for bits in found), default=0)

    def programs_per_core(self, capability: int) -> int:
        by_registers = 2**16 // (-(-self.registers // 8) * 8 * 32) // self.warps
        by_warps = (48 if capability in (86, 89) else 64) // self.warps
        return min(by_registers, by_warps, (SHARED_MEMORY[capability] + 1024) // (self.shared + 1024))


def compile_launches(function: Callable[..., object], capability: int, *args: object) -> list[Compiled]:
    """Runs the module-level `function(*args)` as if on that card, and returns each distinct kernel that it launches.

    Kernels write nothing, so their outputs hold whatever `torch.empty` left there.
    """
    # pytest's name for a test module need not be one that can be imported.
    module = ".".join(Path(inspect.getfile(function)).resolve().relative_to(ROOT).with_suffix("").parts)
    return _worker().submit(_run, f"{module}:{function.__name__}", capability, args).result()


@functools.cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start)


@dataclass
class _Card:
    """Stands in for Triton's driver. Triton keeps kernels by device number, so the capability serves as that."""

    capability: int = 90
    launched: dict[str, Any] = field(default_factory=dict)

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> object:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


_card = _Card()


def _start() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    launch = triton.JITFunction.run

    def warm_up(self: object, *args: object, grid: tuple[int, ...], warmup: bool, **kwargs: object) -> object:
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise ValueError(f"the grid {grid} is too large")
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        _card.launched[kernel.hash] = kernel
        return kernel

    triton.JITFunction.run = warm_up
    triton.runtime.driver.set_active(_card)
    backend.uses_triton = lambda device: True
    backend.capability = lambda device: _card.capability


def _run(name: str, capability: int, args: tuple[object, ...]) -> list[Compiled]:
    _card.capability, _card.launched = capability, {}
    try:
        pkgutil.resolve_name(name)(*args)
    except Exception:
        # Triton's errors do not all survive the trip between processes.
        raise RuntimeError(traceback.format_exc()) from None
    return [_describe(kernel) for kernel in _card.launched.values()]


@functools.cache
def _describe(kernel: Any) -> Compiled:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", dump)[0])
    # A pipeline picks each step's buffer by an index into the first dimension.
    buffers = re.findall(r"memdesc_index [^\n]*? : !ttg\.memdesc<(\d+)x[\dx]+b?f", kernel.asm["ttgir"])
    stages, metadata = max(map(int, buffers), default=1), kernel.metadata
    return Compiled(kernel.name, metadata.num_warps, registers, stack, metadata.shared, stages, dump)
