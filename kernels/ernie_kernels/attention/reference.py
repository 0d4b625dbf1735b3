"""Attention written plainly, holding every score."""

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None = None) -> tuple[Tensor, Tensor]:
    """The output and lse of `flashmask_attention` for `visible` [batch, queries, keys], in the inputs' precision."""
    group = q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    sees_any = visible.any(-1)[:, None, :, None]
    # A row of nothing but -inf would put NaN in the gradients, so such rows are left whole and dropped afterwards.
    scores = scores.masked_fill(sees_any & ~visible[:, None], -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1) * sees_any, v)
    return out, scores.logsumexp(-1).masked_fill(~sees_any[..., 0], -torch.inf)


def decode_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float | None = None
) -> Tensor:
    rows = []
    for query, pages, length in zip(q, page_table, lengths.tolist(), strict=True):
        used = pages[: -(-length // key_cache.shape[1])]
        k, v = (cache[used].flatten(0, 1)[None, :length] for cache in (key_cache, value_cache))
        rows.append(attention(query[None, None], k, v, q.new_ones(1, 1, length, dtype=torch.bool), scale)[0][0, 0])
    return torch.stack(rows)
