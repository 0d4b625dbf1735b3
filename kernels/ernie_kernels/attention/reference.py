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
