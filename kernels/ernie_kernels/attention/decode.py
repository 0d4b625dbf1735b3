"""Attention of single queries over a paged KV cache, for generation."""

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.attention.heads import check_heads, checked_scale
from ernie_kernels.inputs import check_floats, check_one_device, check_one_dtype
from ernie_kernels.library import define_op


def decode_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """Each row of q [rows, heads, dim] attends to the first `lengths[row]` keys of the pages `page_table[row]`.

    The caches are [pages, page_size, kv_heads, dim], `page_table` is int32 [rows, max_pages] and `lengths` is int32
    [rows]. Nothing past a row's length is read, in the caches or in the table, and a length of 0 gives zeros.
    A row's result depends neither on the other rows nor on `max_pages`. There are no gradients.
    """
    check_floats(q=q, key_cache=key_cache, value_cache=value_cache)
    check_one_device(q=q, page_table=page_table, lengths=lengths)
    if torch.is_autocast_enabled(q.device.type):
        q = q.to(key_cache.dtype)
    if q.ndim != 3 or key_cache.ndim != 4 or key_cache.shape != value_cache.shape or q.shape[2] != key_cache.shape[3]:
        raise ValueError(
            "q must be [rows, heads, dim], and both caches [pages, page_size, kv_heads, dim], "
            f"not {list(q.shape)}, {list(key_cache.shape)} and {list(value_cache.shape)}"
        )
    check_heads(q, key_cache)
    check_one_dtype(q=q, key_cache=key_cache, value_cache=value_cache)
    if key_cache.shape[1] == 0 or key_cache.stride(3) != 1 or value_cache.stride(3) != 1:
        raise ValueError("the caches need a page_size of at least 1, and a stride of 1 in their last dimension")
    if page_table.ndim != 2 or page_table.shape[0] != q.shape[0] or lengths.shape != q.shape[:1]:
        raise ValueError(
            f"page_table must be [{q.shape[0]}, max_pages] and lengths [{q.shape[0]}], "
            f"not {list(page_table.shape)} and {list(lengths.shape)}"
        )
    if page_table.dtype != torch.int32 or lengths.dtype != torch.int32:
        raise ValueError(f"page_table and lengths must be int32, not {page_table.dtype} and {lengths.dtype}")
    return _decode_attention(q, key_cache, value_cache, page_table, lengths, checked_scale(scale, q.shape[2]))


@define_op(lambda q, *_: q.new_empty(q.shape))
def _decode_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    out = q.new_empty(q.shape)
    inputs = q.contiguous(), key_cache, value_cache, page_table.contiguous(), lengths.contiguous(), scale
    backend.kernels_for(q, "attention").decode_attention(*inputs, out)
    return out
