"""The block sizes of the Triton kernels, by card and head size."""

import functools
from dataclasses import dataclass
from typing import Literal

from ernie_kernels.attention.plan import TILE

Kernel = Literal["forward", "grad_q", "grad_kv"]

# (block, step, warps, stages) for each kernel, by the largest head size that the row serves.
_HOPPER = {
    64: {"forward": (128, 64, 8, 3), "grad_q": (128, 64, 8, 3), "grad_kv": (128, 64, 8, 3)},
    128: {"forward": (128, 128, 8, 3), "grad_q": (128, 64, 8, 3), "grad_kv": (128, 64, 8, 3)},
    256: {"forward": (128, 32, 8, 3), "grad_q": (128, 16, 8, 3), "grad_kv": (64, 16, 8, 3)},
}
_A100 = {
    64: {"forward": (128, 64, 4, 3), "grad_q": (128, 64, 8, 3), "grad_kv": (128, 64, 8, 3)},
    128: {"forward": (128, 64, 8, 3), "grad_q": (128, 32, 8, 3), "grad_kv": (128, 16, 8, 3)},
    256: {"forward": (64, 32, 8, 3), "grad_q": (32, 32, 8, 3), "grad_kv": (32, 32, 8, 3)},
}
# These fit in 99 KiB of shared memory, which every card since Ampere has.
_OTHERS = {
    64: _A100[64],
    128: {**_A100[128], "forward": (128, 32, 8, 3)},
    256: {"forward": (64, 32, 8, 2), "grad_q": (32, 32, 8, 2), "grad_kv": (32, 32, 8, 2)},
}
# True fp32 has no tensor cores, and holds both operands of a product in registers.
_FP32 = {
    64: dict.fromkeys(("forward", "grad_q", "grad_kv"), (32, 16, 8, 1)),
    256: dict.fromkeys(("forward", "grad_q", "grad_kv"), (16, 16, 8, 1)),
}


@dataclass(frozen=True)
class Tiling:
    """All that a kernel is compiled for. A program owns `block` rows, and walks the others `step` at a time."""

    dim: int
    width: int
    """`dim` rounded up to a power of two that tensor cores take."""
    group: int
    """Query heads per KV head."""
    ranges: int
    """Intervals per key."""
    tma: bool
    block: int
    step: int
    warps: int
    stages: int

    @property
    def steps_per_tile(self) -> int:
        return TILE // self.step


@functools.cache
def choose_tiling(kernel: Kernel, capability: int, fp32: bool, dim: int, group: int, ranges: int) -> Tiling:
    table = _FP32 if fp32 else {90: _HOPPER, 80: _A100}.get(capability, _OTHERS)
    block, step, warps, stages = table[min(size for size in table if size >= dim)][kernel]
    if ranges > 1:
        step = min(step, 64)  # Beside three stages of whole tiles, shared memory has room for one interval per key.
    width = max(16, 1 << (dim - 1).bit_length())
    return Tiling(dim, width, group, ranges, table is _HOPPER, block, step, warps, stages)
