"""The heads and scales that both kinds of attention take."""

import math

from torch import Tensor

MAX_HEAD_DIM = 256


def checked_scale(scale: float | None, dim: int) -> float:
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    return 1 / math.sqrt(dim) if scale is None else scale


def check_heads(q: Tensor, k: Tensor) -> None:
    """For tensors whose last two dimensions are [heads, dim]."""
    heads, kv_heads, dim = q.shape[-2], k.shape[-2], q.shape[-1]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {kv_heads}; the layout is [..., heads, dim]")
    if not 0 < dim <= MAX_HEAD_DIM:
        raise ValueError(f"the head size must be from 1 to {MAX_HEAD_DIM}, not {dim}")
