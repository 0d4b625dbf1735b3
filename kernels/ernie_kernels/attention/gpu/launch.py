"""Launching the Triton kernels. The arguments are those of the ops, followed by the tensors to fill."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ernie_kernels import backend
from ernie_kernels.attention.gpu.backward import differentiate_keys, differentiate_queries
from ernie_kernels.attention.gpu.forward import attend
from ernie_kernels.attention.gpu.tiling import Kernel, Tiling, choose_tiling
from ernie_kernels.attention.plan import TILE

CACHED_BYTES = 24 * 2**20
"""Heads run side by side only while the rows that they walk fit in this much of the L2 cache."""

_KERNELS = {"forward": attend, "grad_q": differentiate_queries, "grad_kv": differentiate_keys}


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, by_query: Tensor, scale: float, out: Tensor, lse: Tensor
) -> None:
    _launch("forward", [_align(q), _align(k), _align(v)], [out, lse], bounds, by_query, scale)


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, by_query: Tensor, by_key: Tensor, scale: float,
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor,
) -> None:  # fmt: skip
    views = [_align(x) for x in (q, k, v, grad_out)]
    summaries = lse.new_empty(*lse.shape[:2], 2, by_query.shape[1] * TILE)
    _launch("grad_q", views, [out, lse, grad_lse, summaries, grad_q], bounds, by_query, scale)
    _launch("grad_kv", views, [summaries, grad_k, grad_v], bounds, by_key, scale)


def _launch(
    kernel: Kernel, views: list[Tensor], dense: list[Tensor], bounds: Tensor, lists: Tensor, scale: float
) -> None:
    """`views` are q, k, v and perhaps grad_out, which have strides of their own. `dense` are contiguous."""
    q, k = views[:2]
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    tiling = choose_tiling(kernel, backend.capability(q.device), q.dtype == torch.float32, dim, group, bounds.shape[1])
    if kernel == "grad_kv":
        own_heads, walked_rows, query_rows, key_rows = kv_heads, queries * group, tiling.step, tiling.block
    else:
        own_heads, walked_rows, query_rows, key_rows = heads, keys, tiling.block, tiling.step
    cached_kv_heads = max(1, CACHED_BYTES // (2 * walked_rows * dim * q.element_size()))
    together = min(cached_kv_heads, batch * kv_heads) * own_heads // kv_heads
    counts = query_rows, key_rows, key_rows, query_rows
    sources = [part for view, count in zip(views, counts, strict=False) for part in _describe(view, count, tiling)]
    grid = (batch * own_heads * lists.shape[1] * TILE // tiling.block,)
    if q.is_cuda:
        # Triton encodes descriptors before it makes sure of a CUDA context, and autograd's thread may have none yet.
        torch.cuda.set_device(q.device)
    _KERNELS[kernel][grid](
        *sources, *dense, bounds, lists, scale, queries, keys, heads, len(bounds), together, tiling,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _align(x: Tensor) -> Tensor:
    """`x`, or a copy if TMA and wide loads cannot read it. Triton also compiles anew for strides off 16."""
    *outer, inner = x.stride()
    if inner == 1 and x.data_ptr() % 16 == 0 and all(stride > 0 and stride % 16 == 0 for stride in outer):
        return x
    dim = x.shape[3]
    return x.new_empty(*x.shape[:3], triton.cdiv(dim, 16) * 16)[..., :dim].copy_(x)


def _describe(x: Tensor, rows: int, tiling: Tiling) -> tuple[Tensor | TensorDescriptor, tuple[int, ...] | None]:
    """The source and strides from which `load_rows` takes `rows` rows at a time."""
    if not tiling.tma:
        return x, x.stride()[:3]
    return TensorDescriptor.from_tensor(x.transpose(1, 2), [1, 1, rows, tiling.width]), None
