"""What the public functions do to their inputs first: refusing what no kernel takes, and following autocast."""

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_floats(**tensors: Tensor) -> None:
    """Refuses a dtype that the kernels lack, or tensors on different devices."""
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_TYPES:
            raise ValueError(f"{name} is {tensor.dtype}; cast it to float32, bfloat16 or float16")
    if len(tensors) > 1:
        check_one_device(**tensors)


def check_one_device(**tensors: Tensor | None) -> None:
    first, device = None, None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but {first} is on {device}; move them to one device")


def check_one_dtype(**tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise ValueError(f"{found}; give them one type, or use autocast")


def check_ids(name: str, ids: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {ids.dtype}; it must be ids in int32 or int64")
    if ids.numel() > 2**30:
        raise ValueError(f"{name} has {ids.numel()} entries, and the limit is 2^30; split the batch")


def check_accumulator(total: Tensor, weight: Tensor) -> None:
    """`total` is where backward will add the gradient of `weight`."""
    check_one_device(weight=weight, accumulate_into=total)
    if total.dtype != torch.float32 or total.shape != weight.shape or not total.is_contiguous() or total.requires_grad:
        raise ValueError(
            f"accumulate_into must be contiguous float32 of its weight's shape, {list(weight.shape)}, "
            "and need no gradient"
        )


def follow_autocast(*factors: Tensor) -> tuple[Tensor, ...]:
    """The factors of a product, in autocast's type if it is on."""
    kind = factors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return factors
    return tuple(factor.to(torch.get_autocast_dtype(kind)) for factor in factors)
