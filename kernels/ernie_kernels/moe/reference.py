"""The router and the experts in plain PyTorch, for tests and benchmarks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def route(
    logits: Tensor, bias: Tensor, top_k: int, *, expert_mask: Tensor | None = None, forced_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    probabilities = logits.softmax(dim=1)
    if forced_ids is None:
        scores = probabilities + bias
        if expert_mask is not None:
            scores = scores.masked_fill(~expert_mask, -torch.inf)
        scores, ids = scores.sort(dim=1, descending=True, stable=True)
        ids = ids.masked_fill(scores == -torch.inf, -1)[:, :top_k]
    else:
        ids = forced_ids.long().masked_fill((forced_ids < 0) | (forced_ids >= logits.shape[1]), -1)
    chosen = probabilities.gather(1, ids.clamp(min=0)) * (ids >= 0)
    return ids.int(), chosen / chosen.sum(dim=1, keepdim=True).clamp(min=1e-12)


def moe_experts(
    x: Tensor, expert_ids: Tensor, routing_weights: Tensor, w_gate_up: Tensor, w_down: Tensor, fp8: bool = False
) -> Tensor:
    """One expert at a time. With `fp8`, both passes round their operands to FP8 where the kernels do."""
    result = torch.zeros_like(x)
    run = _Fp8Expert.apply if fp8 else _expert
    for expert, (gate_up, down) in enumerate(zip(w_gate_up, w_down, strict=True)):
        tokens, choices = torch.where(expert_ids == expert)
        result = result.index_add(0, tokens, run(x[tokens], routing_weights[tokens, choices, None], gate_up, down))
    return result


def round_to_fp8(matrix: Tensor, block: tuple[int, int] = (1, 128)) -> Tensor:
    """`matrix` [..., rows, columns] after a round trip through E4M3, with one power-of-two scale for each block."""
    rows, columns = matrix.shape[-2:]
    padded = F.pad(matrix.float(), (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.unflatten(-1, (-1, block[1])).unflatten(-3, (padded.shape[-2] // block[0], block[0]))
    largest = blocks.abs().amax(dim=(-3, -1), keepdim=True).double()
    scales = (largest / 448).log2().ceil().clamp(min=-100).exp2().float()
    rounded = (blocks / scales).to(torch.float8_e4m3fn).float() * scales
    return rounded.reshape(padded.shape)[..., :rows, :columns].to(matrix.dtype)


def _expert(x: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return _swiglu(x @ gate_up.T, routing) @ down.T


def _swiglu(hidden: Tensor, routing: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=1)
    return F.silu(gate) * up * routing


def _round_halves(matrix: Tensor, dim: int, block: tuple[int, int] = (1, 128)) -> Tensor:
    return torch.cat([round_to_fp8(half, block) for half in matrix.chunk(2, dim)], dim)


class _Fp8Expert(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        x, gate_up, down = round_to_fp8(x), _round_halves(gate_up, 0, (128, 128)), round_to_fp8(down, (128, 128))
        hidden = x @ gate_up.T
        ctx.save_for_backward(x, routing, gate_up, down, _round_halves(hidden, 1))
        return round_to_fp8(_swiglu(hidden, routing)) @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, routing, gate_up, down, hidden = ctx.saved_tensors
        grad = round_to_fp8(grad)
        activations, (grad_hidden, grad_routing) = torch.autograd.functional.vjp(
            _swiglu, (hidden, routing), grad @ down
        )
        activations, grad_hidden = round_to_fp8(activations), _round_halves(grad_hidden, 1)
        grad_gate_up = round_to_fp8(grad_hidden.T) @ round_to_fp8(x.T).T
        grad_down = round_to_fp8(grad.T) @ round_to_fp8(activations.T).T
        return grad_hidden @ gate_up, grad_routing, grad_gate_up, grad_down
