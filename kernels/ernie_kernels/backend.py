"""Which implementation an op runs: Triton on a GPU, C++ on a CPU."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_stand_in: ContextVar[Callable[[str], Any] | None] = ContextVar("stand_in", default=None)


def kernels_for(tensor: Tensor, family: str) -> Any:
    """A family's Triton or C++ kernels, which have the same names and arguments. Triton is imported only here."""
    if uses_triton(tensor.device):
        return importlib.import_module(f"ernie_kernels.{family}.gpu")
    stand_in = _stand_in.get()
    return stand_in(family) if stand_in else getattr(native(), family)


@contextmanager
def standing_in(families: Callable[[str], Any]) -> Iterator[None]:
    """In this block and on this thread, `families(name)` takes the place of a family's C++ kernels."""
    before = _stand_in.set(families)
    try:
        yield
    finally:
        _stand_in.reset(before)


def uses_triton(device: torch.device) -> bool:
    """True on a GPU, and on a CPU under Triton's interpreter (`TRITON_INTERPRET=1`)."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def capability(device: torch.device) -> int:
    """The card's compute capability, such as 90 for an H100. The interpreter takes that card's paths."""
    if device.type != "cuda":
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def instruction_set() -> str:
    """The best build of the CPU kernels for this processor. Like PyTorch's, it obeys `ATEN_CPU_CAPABILITY`."""
    level = torch.backends.cpu.get_cpu_capability()
    if level == "AVX512" and _build("baseline").cpu_has_avx512_bf16():
        return "avx512"
    return "avx2" if level in ("AVX2", "AVX512") else "baseline"


def native() -> ModuleType:
    """The C++ kernels."""
    return _build(instruction_set())


@functools.cache
def _build(name: str) -> ModuleType:
    return importlib.import_module(f"ernie_kernels._cpu_{name}")
