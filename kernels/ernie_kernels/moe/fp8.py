"""Blockwise casts to FP8 (E4M3).

A block's scale is the least power of two, from 2^-100 up, that brings its largest magnitude to 448 or under. So a
value times its scale is exact in bf16. A block that holds an infinity or a NaN has a NaN scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import FLOAT_TYPES, check_floats, check_one_device
from ernie_kernels.library import define_op
from ernie_kernels.moe.operands import FP8, Operand, count_blocks


class QuantizedExperts(NamedTuple):
    """The experts' weights as FP8 bytes. Tensor cores read FP8 along one axis only, so backward has its own copy."""

    gate_up: Tensor
    gate_up_scales: Tensor
    gate_up_transposed: Tensor
    down: Tensor
    down_scales: Tensor
    down_transposed: Tensor


def quantize_experts(w_gate_up: Tensor, w_down: Tensor) -> QuantizedExperts:
    """Cast w_gate_up [E, 2n, d] and w_down [E, d, n] in blocks of 128x128, for `moe_experts(quantized=...)`.

    The result is a copy without gradients: make a new one whenever the weights change.
    """
    check_weights(w_gate_up, w_down)
    return QuantizedExperts(*_quantize_weights(w_gate_up.detach(), 2), *_quantize_weights(w_down.detach(), 1))


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Cast x [..., d] in blocks of 1x128: FP8 values [..., d] and fp32 scales [..., ceil(d / 128)], no gradients."""
    check_floats(x=x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must be [..., d] with d of at least 1, not {list(x.shape)}")
    values, scales = _quantize_rows(x.detach())
    return values.view(FP8), scales


def dequantize_rows(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """What the result of `quantize_rows` stands for, as `dtype` [..., d]."""
    if values.dtype != FP8 or scales.dtype != torch.float32:
        raise ValueError(f"values and scales must be {FP8} and torch.float32, not {values.dtype} and {scales.dtype}")
    if (
        values.ndim == 0
        or values.shape[-1] == 0
        or scales.shape != (*values.shape[:-1], count_blocks(values.shape[-1]))
    ):
        raise ValueError(
            f"values {list(values.shape)} and scales {list(scales.shape)} must be [..., d] and [..., ceil(d / 128)]"
        )
    if dtype not in FLOAT_TYPES:
        raise ValueError(f"dtype is {dtype}; it must be float32, bfloat16 or float16")
    check_one_device(values=values, scales=scales)
    return _dequantize_rows(values.view(torch.uint8), scales.detach(), dtype)


def check_weights(w_gate_up: Tensor, w_down: Tensor) -> None:
    check_floats(w_gate_up=w_gate_up, w_down=w_down)
    if w_down.ndim != 3 or w_gate_up.shape != (w_down.shape[0], 2 * w_down.shape[2], w_down.shape[1]):
        raise ValueError(
            f"w_gate_up {list(w_gate_up.shape)} and w_down {list(w_down.shape)} must be [E, 2n, d] and [E, d, n]"
        )
    if w_down.numel() == 0 or w_gate_up.shape[1] * w_gate_up.shape[2] >= 2**31:
        raise ValueError(f"w_gate_up is {list(w_gate_up.shape)}; no size may be 0, and 2n * d must be under 2^31")


def check_quantized(quantized: QuantizedExperts, w_gate_up: Tensor, w_down: Tensor) -> None:
    expected = (*_weight_shapes(w_gate_up, 2), *_weight_shapes(w_down, 1))
    for tensor, shape, dtype in zip(quantized, expected, (torch.uint8, torch.float32, torch.uint8) * 2, strict=True):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, w_down.device) or not tensor.is_contiguous():
            raise ValueError("quantized does not fit these weights; pass quantize_experts(w_gate_up, w_down)")


def check_card(device: torch.device) -> None:
    if backend.uses_triton(device) and (capability := backend.capability(device)) < 89:
        raise ValueError(f"FP8 needs a GPU of sm_89 or newer (Ada, Hopper), and this one is sm_{capability}; use bf16")


def as_operand(rows: Tensor, fp8: bool) -> Operand:
    """`rows` [..., d] as the products read them."""
    if not fp8:
        return Operand(rows.contiguous())
    check_card(rows.device)
    result = Operand.empty(rows, tuple(rows.shape), fp8)
    backend.kernels_for(rows, "moe").convert_rows(Operand(rows.contiguous()), result)
    return result


def _empty_codes(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(Operand.empty(x, tuple(x.shape), fp8=True).tensors())


@define_op(_empty_codes)
def _quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = as_operand(x, fp8=True).tensors()
    return values, scales


def _empty_rows(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@define_op(_empty_rows)
def _dequantize_rows(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    check_card(values.device)
    result = _empty_rows(values, scales, dtype)
    kernels = backend.kernels_for(values, "moe")
    kernels.convert_rows(Operand.from_tensors(values.contiguous(), scales.contiguous()), Operand(result))
    return result


def _empty_weights(weights: Tensor, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    values, scales, transposed = _weight_shapes(weights, parts)
    return (
        weights.new_empty(values, dtype=torch.uint8),
        weights.new_empty(scales, dtype=torch.float32),
        weights.new_empty(transposed, dtype=torch.uint8),
    )


@define_op(_empty_weights)
def _quantize_weights(weights: Tensor, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    check_card(weights.device)
    values, scales, transposed = _empty_weights(weights, parts)
    kernels = backend.kernels_for(weights, "moe")
    kernels.quantize_weights(weights.contiguous(), parts, values.view(FP8), scales, transposed.view(FP8))
    return values, scales, transposed


def _weight_shapes(weights: Tensor, parts: int) -> tuple[tuple[int, int, int], ...]:
    experts, rows, columns = weights.shape
    scales = (experts, parts * count_blocks(rows // parts), count_blocks(columns))
    return (experts, rows, columns), scales, (experts, columns, rows)
