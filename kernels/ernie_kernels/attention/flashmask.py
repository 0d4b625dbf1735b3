"""FlashMask attention as PyTorch ops."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.attention.heads import check_heads, checked_scale
from ernie_kernels.attention.mask import ColumnMask
from ernie_kernels.inputs import check_floats, check_one_device, check_one_dtype, follow_autocast
from ernie_kernels.library import define_op


@overload
def flashmask_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ColumnMask, *, scale: float | None = None, return_lse: Literal[False] = False
) -> Tensor: ...
@overload
def flashmask_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ColumnMask, *, scale: float | None = None, return_lse: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def flashmask_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: ColumnMask, *, scale: float | None = None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q k^T) v over the pairs that `mask` shows. `scale` defaults to 1 / sqrt(dim).

    q is [batch, queries, heads, dim]; k and v are [batch, keys, kv_heads, dim], and each of their heads serves
    heads / kv_heads adjacent heads of q. The output is like q, and contiguous. With `return_lse`, each query's
    log-sum-exp of scaled scores follows it: fp32 [batch, heads, queries], and differentiable.
    A query that sees no key gives zeros, an lse of -inf, and no gradient.
    """
    check_floats(q=q, k=k, v=v)
    q, k, v = follow_autocast(q, k, v)
    _check_tensors(q, k, v)
    _check_mask(mask, q, k)
    scale = checked_scale(scale, q.shape[3])
    out, lse = _attention_forward(q, k, v, mask.bounds, mask.by_query, mask.by_key, scale)
    return (out, lse) if return_lse else out


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            "q must be [batch, queries, heads, dim], and k and v both [batch, keys, kv_heads, dim], "
            f"not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    check_heads(q, k)
    check_one_dtype(q=q, k=k, v=v)


def _check_mask(mask: ColumnMask, q: Tensor, k: Tensor) -> None:
    if not isinstance(mask, ColumnMask):
        raise ValueError(f"mask must be a ColumnMask, not {type(mask).__name__}; see ColumnMask.causal for one")
    check_one_device(q=q, mask=mask.bounds)
    if mask.queries != q.shape[1] or mask.keys != k.shape[1]:
        raise ValueError(
            f"the mask is for {mask.queries} queries and {mask.keys} keys, but q has {q.shape[1]} rows and k has "
            f"{k.shape[1]}; the layout is [batch, length, heads, dim]"
        )
    if mask.batch != 1 and mask.batch != q.shape[0]:
        raise ValueError(f"the mask's batch must be 1 or q's {q.shape[0]}, not {mask.batch}")


def _allocate_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, queries, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _gradients(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, out, lse = ctx.saved_tensors
    return *_attention_backward(*inputs, ctx.scale, out, lse, grad_out, grad_lse), None, None, None, None


@define_op(_allocate_outputs, save=_save, backward=_gradients)
def _attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, by_query: Tensor, by_key: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_outputs(q)
    if q.numel() == 0 or k.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf)
    inputs = *map(_dense_rows, (q, k, v)), bounds, by_query, scale
    backend.kernels_for(q, "attention").attention_forward(*inputs, out, lse)
    return out, lse


def _allocate_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@define_op(_allocate_gradients)
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    by_query: Tensor,
    by_key: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = grads = _allocate_gradients(q, k, v)
    if q.numel() == 0 or k.numel() == 0:
        return grad_q.zero_(), grad_k.zero_(), grad_v.zero_()
    results = out.contiguous(), lse.contiguous(), _dense_rows(grad_out), grad_lse.contiguous()
    inputs = *map(_dense_rows, (q, k, v)), bounds, by_query, by_key, scale
    backend.kernels_for(q, "attention").attention_backward(*inputs, *results, *grads)
    return grads


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()
