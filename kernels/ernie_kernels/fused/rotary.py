"""Uni-RoPE: rotary embedding of positions (t, h, w)."""

import math
from typing import Any

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import check_floats
from ernie_kernels.library import define_op


def rotary_table(
    positions: Tensor, head_dim: int, base: float, scaling: tuple[float, float, float, int] | None = None
) -> Tensor:
    """The fp32 (cos, sin) [..., head_dim / 2, 2] of fp32 or integer positions [..., 3].

    Pair n turns with t, h or w by n mod 3, so equal coordinates give plain RoPE.

    `scaling` is Llama 3's (factor, low, high, length): pairs that turn fewer than `low` times in `length` positions are
    slowed by `factor`, those that turn more than `high` times are left alone, and those between are blended.
    """
    if positions.shape[-1:] != (3,):
        raise ValueError(f"positions must be [..., 3], one (t, h, w) each, not {list(positions.shape)}")
    if positions.dtype in (torch.bfloat16, torch.float16):
        raise ValueError(f"positions are {positions.dtype}, which cannot tell neighbours apart; make them in float32")
    if head_dim <= 0 or head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}; it must be positive and even")
    if not base > 0:
        raise ValueError(f"base is {base}; it must be positive")
    pairs = torch.arange(head_dim // 2, device=positions.device)
    frequencies = 1.0 / base ** (2 * pairs.float() / head_dim)
    if scaling is not None:
        factor, low, high, length = scaling
        if not (factor > 0 and low < high):
            raise ValueError(f"scaling is {tuple(scaling)}; its factor must be positive, and its low below its high")
        kept = ((frequencies * (length / math.tau) - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / factor, frequencies, kept)
    angles = positions.float().index_select(-1, pairs % 3) * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


def uni_rope(x: Tensor, table: Tensor) -> Tensor:
    """Turns the adjacent pairs of x [batch, length, heads, dim] by table [batch, length, dim / 2, 2].

    The table's batch may be 1 or absent, and so may that of x. A slice of a fused projection is read where it lies.
    """
    check_floats(x=x, table=table)
    if table.dtype != torch.float32 or table.requires_grad:
        raise ValueError("table must be float32 and need no gradient; make it with rotary_table")
    if x.ndim < 3 or x.shape[-1] % 2:
        raise ValueError(f"x must be [batch, length, heads, dim] with an even dim, not {list(x.shape)}")
    expected = (*x.shape[:-2], x.shape[-1] // 2, 2)
    if table.shape not in (expected, expected[-3:], (1, *expected[-3:])):
        raise ValueError(f"table has shape {list(table.shape)}; x of shape {list(x.shape)} needs {list(expected)}")
    return _uni_rope(x, table, False)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    _, table, ctx.inverse = inputs
    ctx.save_for_backward(table)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _uni_rope(grad, *ctx.saved_tensors, not ctx.inverse), None, None


@define_op(lambda x, *_: x.new_empty(x.shape), save=_save, backward=_gradients)
def _uni_rope(x: Tensor, table: Tensor, inverse: bool) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        tokens = (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, -3)
        kernels = backend.kernels_for(x, "fused")
        kernels.rotate_pairs(tokens, table.contiguous().view(-1, x.shape[-1]), out, -1.0 if inverse else 1.0)
    return out
