"""Choosing each token's experts, and counting the choices."""

from typing import Any

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.inputs import check_floats, check_ids, check_one_device
from ernie_kernels.library import define_op

FLOOR = 1e-12
"""The least sum by which the chosen probabilities are divided."""
MAX_EXPERTS = 4096


def route(
    logits: Tensor, bias: Tensor, top_k: int, *, expert_mask: Tensor | None = None, forced_ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Expert ids (int32) and routing weights (fp32), both [T, top_k], from logits [T, E]. Differentiable in logits.

    The experts with the highest softmax probability + bias [E] are chosen, best first, ties to the lower id. Their
    weights are their probabilities without the bias, renormalised. Only experts that `expert_mask` (bool [E]) allows
    are chosen, and if those run out the remaining ids are -1. `forced_ids` [T, top_k] replaces the choice; ids there
    that are out of range come back as -1. An id of -1 has weight 0.
    """
    check_floats(logits=logits)
    check_one_device(logits=logits, bias=bias, expert_mask=expert_mask, forced_ids=forced_ids)
    if logits.ndim != 2 or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        raise ValueError(f"logits must be [T, E] with 1 to {MAX_EXPERTS} experts, not {list(logits.shape)}")
    tokens, experts = logits.shape
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k is {top_k}; with {experts} experts it must be from 1 to {experts}")
    if bias.shape != (experts,) or bias.dtype != torch.float32:
        raise ValueError(f"bias must be float32 [{experts}], not {bias.dtype} {list(bias.shape)}")
    if expert_mask is not None and (expert_mask.shape != (experts,) or expert_mask.dtype != torch.bool):
        raise ValueError(f"expert_mask must be bool [{experts}], not {expert_mask.dtype} {list(expert_mask.shape)}")
    if forced_ids is not None:
        check_ids("forced_ids", forced_ids)
        if forced_ids.shape != (tokens, top_k):
            raise ValueError(f"forced_ids must be [{tokens}, {top_k}], not {list(forced_ids.shape)}")
    weights, ids = _route(logits.float(), bias.detach(), top_k, expert_mask, forced_ids)
    return ids, weights


def count_experts(expert_ids: Tensor, experts: int) -> Tensor:
    """How often each id in [0, experts) occurs in `expert_ids`, as int64 [experts]. Other ids are ignored."""
    check_ids("expert_ids", expert_ids)
    if experts < 1:
        raise ValueError(f"experts is {experts}; it must be at least 1")
    return _count_experts(expert_ids, experts)


def _empty_choice(logits: Tensor, bias: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], top_k), logits.new_empty(logits.shape[0], top_k, dtype=torch.int32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])


def _gradients(ctx: Any, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _route_backward(*ctx.saved_tensors, grad_weights), None, None, None, None


@define_op(_empty_choice, save=_save, backward=_gradients)
def _route(
    logits: Tensor, bias: Tensor, top_k: int, expert_mask: Tensor | None, forced_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    weights, ids = _empty_choice(logits, bias, top_k)
    allowed = None if expert_mask is None else expert_mask.contiguous()
    forced = None if forced_ids is None else forced_ids.long().contiguous()
    kernels = backend.kernels_for(logits, "moe")
    kernels.route(logits.contiguous(), bias.contiguous(), allowed, forced, FLOOR, ids, weights)
    return weights, ids


def _empty_gradient(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


@define_op(_empty_gradient)
def _route_backward(logits: Tensor, ids: Tensor, grad_weights: Tensor) -> Tensor:
    grad_logits = _empty_gradient(logits)
    kernels = backend.kernels_for(logits, "moe")
    kernels.route_backward(logits.contiguous(), ids.contiguous(), grad_weights.contiguous(), FLOOR, grad_logits)
    return grad_logits


def _empty_counts(expert_ids: Tensor, experts: int) -> Tensor:
    return expert_ids.new_empty(experts, dtype=torch.int64)


@define_op(_empty_counts)
def _count_experts(expert_ids: Tensor, experts: int) -> Tensor:
    counts = _empty_counts(expert_ids, experts)
    backend.kernels_for(expert_ids, "moe").count(expert_ids.contiguous(), counts)
    return counts
