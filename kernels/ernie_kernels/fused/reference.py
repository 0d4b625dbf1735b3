"""The fused layers in plain PyTorch, computed in fp32 or wider."""

import torch
from torch import Tensor
from torch.nn import functional

from ernie_kernels.fused.statistics import TokenScores


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = _widen(x)
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps).to(x.dtype), total


def uni_rope(x: Tensor, table: Tensor) -> Tensor:
    even, odd = _widen(x).unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table.unsqueeze(-3).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = _widen(gate_up).chunk(2, -1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, *, temperature: float = 1.0) -> TokenScores:
    log_probs = (_widen(hidden) @ _widen(weight).T / temperature).log_softmax(-1)
    chosen = log_probs.gather(-1, targets.clamp(min=0).long()[..., None])[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return TokenScores(chosen.masked_fill(targets < 0, 0), entropy.masked_fill(targets < 0, 0))
