"""The router's kernels. A program holds all the logits of a few tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# An expert that is masked or taken scores below all others, even those whose score is NaN.
BARRED, LOWEST = tl.constexpr(float("-inf")), tl.constexpr(-3e38)


@triton.jit
def _softmax(
    logits: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tokens [TOKENS, 1], the experts [1, padded], and the probabilities, which are zero in padding."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    values = tl.load(logits + token * EXPERTS + experts, (token < tokens) & (experts < EXPERTS), BARRED)
    powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
    return token, experts, powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0.0), 1, keep_dims=True)


@triton.jit(do_not_specialize=["expert_mask", "is_masked", "tokens", "top_k"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_mask: tl.tensor,
    is_masked: tl.tensor,
    forced_ids: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    FLOOR: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, experts, probabilities = _softmax(logits, tokens, EXPERTS, TOKENS)
    allowed = experts < EXPERTS
    allowed &= tl.load(expert_mask + experts, allowed & (is_masked != 0), 1) != 0
    scores = probabilities + tl.load(bias + experts, allowed, 0.0)
    scores = tl.where(allowed, tl.where(scores > LOWEST, scores, LOWEST), BARRED)
    # Choice c is kept in column c until the sum is known.
    all_ids, gates = tl.zeros(scores.shape, tl.int32), tl.zeros(scores.shape, tl.float32)
    for choice in range(top_k):
        if forced_ids is None:
            best = tl.max(scores, 1, keep_dims=True)
            expert = tl.min(tl.where(scores == best, experts, EXPERTS), 1, keep_dims=True)
            expert = tl.where(best > BARRED, expert, -1)
            scores = tl.where(experts == expert, BARRED, scores)
        else:
            forced = tl.load(forced_ids + token * top_k + choice, token < tokens, -1)
            expert = tl.where((forced >= 0) & (forced < EXPERTS), forced, -1).to(tl.int32)
        all_ids = tl.where(experts == choice, expert, all_ids)
        gates = tl.where(experts == choice, _pick(probabilities, experts == expert), gates)
    gates = tl.div_rn(gates, tl.maximum(tl.sum(gates, 1, keep_dims=True), FLOOR))
    inside = (token < tokens) & (experts < top_k)
    tl.store(ids + token * top_k + experts, all_ids, inside)
    tl.store(weights + token * top_k + experts, tl.where(all_ids >= 0, gates, 0.0), inside)


@triton.jit(do_not_specialize=["tokens", "top_k"])
def _route_backward(
    logits: tl.tensor,
    ids: tl.tensor,
    grad_weights: tl.tensor,
    grad_logits: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    FLOOR: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The weights are a softmax over the chosen experts alone, or over all experts where the floor divides."""
    token, experts, probabilities = _softmax(logits, tokens, EXPERTS, TOKENS)
    times, grads = tl.zeros(probabilities.shape, tl.float32), tl.zeros(probabilities.shape, tl.float32)
    for choice in range(top_k):
        chosen = experts == tl.load(ids + token * top_k + choice, token < tokens, -1)
        times += chosen.to(tl.float32)
        grads += tl.where(chosen, tl.load(grad_weights + token * top_k + choice, token < tokens, 0.0), 0.0)
    total = tl.sum(probabilities * times, 1, keep_dims=True)
    weights = tl.div_rn(probabilities, tl.maximum(total, FLOOR))
    mean = tl.sum(weights * grads, 1, keep_dims=True)
    result = weights * grads - mean * tl.where(total < FLOOR, probabilities, weights * times)
    tl.store(grad_logits + token * EXPERTS + experts, result, (token < tokens) & (experts < EXPERTS))


def _launch(kernel: triton.JITFunction, logits: Tensor, *inputs: Tensor | int | None, top_k: int, floor: float) -> None:
    tokens, experts = logits.shape
    block = max(1, 1024 // triton.next_power_of_2(experts))
    kernel[(triton.cdiv(tokens, block),)](logits, *inputs, tokens, top_k, floor, experts, block)


def route(
    logits: Tensor, bias: Tensor, mask: Tensor | None, forced: Tensor | None, floor: float, ids: Tensor, weights: Tensor
) -> None:
    # One kernel serves steps with and without a mask. The stand-in is never read.
    masking = (bias.view(torch.bool), 0) if mask is None else (mask, 1)
    _launch(_route, logits, bias, *masking, forced, ids, weights, top_k=ids.shape[1], floor=floor)


def route_backward(logits: Tensor, ids: Tensor, grad_weights: Tensor, floor: float, grad_logits: Tensor) -> None:
    _launch(_route_backward, logits, ids, grad_weights, grad_logits, top_k=ids.shape[1], floor=floor)
