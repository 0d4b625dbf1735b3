"""What the fused ops share: checking their inputs, and finding the kernels that fill their outputs."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ernie_kernels import backend


@contextlib.contextmanager
def kernels_for(tensor: Tensor, family: str) -> Iterator[ModuleType]:
    """The module `family`_triton or the C++ one, whose functions have the same names and arguments."""
    if backend.uses_triton(tensor.device):
        # Triton launches on the current device, wherever its arguments are.
        with torch.cuda.device_of(tensor):
            yield importlib.import_module(f"ernie_kernels.fused.{family}_triton")
    else:
        yield backend.native()


def check_floats(**tensors: Tensor) -> None:
    """Refuses a dtype that the kernels lack, or tensors on different devices."""
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"{name} is {tensor.dtype}; cast it to float32, bfloat16 or float16")
    check_one_device(**tensors)


def check_one_device(**tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {first.device}; move one of them")
