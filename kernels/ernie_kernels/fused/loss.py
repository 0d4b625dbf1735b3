"""The output projection and cross-entropy as one op, which by default holds only a tile of the logits at a time."""

import math
from typing import Any

import torch
from torch import Tensor

from ernie_kernels import backend
from ernie_kernels.fused.recycling import recycled_floats
from ernie_kernels.fused.statistics import TokenScores, merge_statistics
from ernie_kernels.inputs import (
    check_accumulator,
    check_floats,
    check_ids,
    check_one_device,
    check_one_dtype,
    follow_autocast,
)
from ernie_kernels.library import define_op

ALIGNMENT = 64
"""Kept logits have room for a multiple of this many tokens and words. Each kernel lays them out as suits it."""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    accumulate_into: Tensor | None = None,
    keep_logits: bool = False,
) -> TokenScores:
    """Scores integer targets [...] under `softmax(hidden @ weight.T / temperature)`.

    `hidden` is [..., width] and `weight` is [vocabulary, width]. A token with a negative target gives no gradient.
    Given `accumulate_into`, contiguous fp32 of the weight's shape, backward adds the weight's gradient to that instead.
    With `keep_logits`, all logits are saved in fp32, which spares backward one of its three products.
    """
    statistics = _checked_statistics(hidden, weight, targets, None, temperature, accumulate_into, keep_logits)
    return merge_statistics(statistics[None])


def logit_statistics(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    vocab_start: int = 0,
    temperature: float = 1.0,
    accumulate_into: Tensor | None = None,
    keep_logits: bool = False,
) -> Tensor:
    """As `linear_cross_entropy`, for the shard of a vocabulary that begins at the id `vocab_start`.

    Returns fp32 [..., 3]: the log-sum-exp of the shard's logits, the target's logit (0 if it is in another shard), and
    the logits' mean under their softmax. A token with a negative target has no logits: (-inf, 0, 0).
    """
    if vocab_start < 0:
        raise ValueError(f"vocab_start is {vocab_start}; it must be the id of the weight's first row")
    return _checked_statistics(hidden, weight, targets, vocab_start, temperature, accumulate_into, keep_logits)


def _checked_statistics(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_start: int | None,
    temperature: float,
    bucket: Tensor | None,
    keep: bool,
) -> Tensor:
    check_floats(hidden=hidden, weight=weight)
    check_one_device(hidden=hidden, targets=targets)
    check_ids("targets", targets)
    hidden, weight = follow_autocast(hidden, weight)
    check_one_dtype(hidden=hidden, weight=weight)
    if weight.ndim != 2 or weight.numel() == 0 or hidden.shape != (*targets.shape, weight.shape[1]):
        shapes = f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}"
        raise ValueError(f"hidden must be [..., width], weight [vocabulary, width] and targets [...], not {shapes}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; it must be positive and finite")
    if bucket is not None:
        check_accumulator(bucket, weight)
    keep = keep and torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    inputs = (hidden.reshape(-1, weight.shape[1]), weight, targets.reshape(-1), vocab_start, temperature, keep)
    statistics = _logit_statistics(*inputs)[0] if bucket is None else _Accumulating.apply(bucket, *inputs)
    return statistics.view(*targets.shape, 3)


def _refuse_unknown(targets: Tensor, vocabulary: int) -> None:
    message = f"a target is not below the vocabulary's size, {vocabulary}; to ignore a token, make its target negative"
    known = (targets < vocabulary).all()
    if not targets.is_cpu:
        torch._assert_async(known, message)
    elif not known:
        raise ValueError(message)


def _local_targets(targets: Tensor, vocab_start: int | None, weight: Tensor) -> Tensor:
    """Each target's row of `weight`, in int32. Those of other shards stay out of range."""
    return (targets - (vocab_start or 0)).clamp(-1, len(weight)).int()


def _kept_shape(hidden: Tensor, weight: Tensor) -> list[int]:
    return [(size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT for size in (hidden.shape[0], weight.shape[0])]


def _allocate(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_start: int | None, temperature: float, keep: bool
) -> list[Tensor]:
    shapes = [[hidden.shape[0], 3], _kept_shape(hidden, weight)]
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in shapes[: 1 + keep]]


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    hidden, weight, targets, ctx.vocab_start, ctx.temperature, _ = inputs
    ctx.save_for_backward(hidden, weight, targets, *output)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _save_operands(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, saved: tuple[Tensor, ...], grad_weight: Tensor | None) -> Tensor:
    return _logit_statistics_backward(grad, *saved[:4], ctx.vocab_start, ctx.temperature, grad_weight, *saved[4:])


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if (grad := grads[0]) is None:
        return (None,) * 6
    _, weight, *_ = saved = ctx.saved_tensors
    sums = weight.new_zeros(weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
    return _backward(ctx, grad, saved, sums), None if sums is None else sums.to(weight.dtype), None, None, None, None


@define_op(_allocate, save=_save, backward=_gradients)
def _logit_statistics(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_start: int | None, temperature: float, keep: bool
) -> list[Tensor]:
    """The statistics, and with `keep` the logits. With no `vocab_start`, the weight is the whole vocabulary."""
    if vocab_start is None:
        _refuse_unknown(targets, len(weight))
    statistics = hidden.new_empty(len(hidden), 3, dtype=torch.float32)
    kept = [recycled_floats(hidden, _kept_shape(hidden, weight))] if keep else []
    local = _local_targets(targets, vocab_start, weight)
    kernels = backend.kernels_for(hidden, "fused")
    kernels.statistics_forward(hidden.contiguous(), weight.contiguous(), local, statistics, 1 / temperature, *kept)
    ignored = targets < 0
    statistics.masked_fill_(ignored[:, None], 0)[:, 0].masked_fill_(ignored, -math.inf)
    return [statistics, *kept]


@define_op(lambda grad, hidden, *_: hidden.new_empty(hidden.shape), mutates=["grad_weight"])
def _logit_statistics_backward(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    statistics: Tensor,
    vocab_start: int | None,
    temperature: float,
    grad_weight: Tensor | None,
    kept: Tensor | None = None,
) -> Tensor:
    """Returns the gradient of `hidden`, and adds that of `weight` to the fp32 `grad_weight`, if there is one."""
    # The gradient of the product behind a logit z is exp(z - log_sum) * (base + slope * z), plus `hit` at the target.
    ignored, (log_sum, _, mean) = targets < 0, statistics.unbind(1)
    pull, hit, slope = (grad / temperature).masked_fill(ignored[:, None], 0).unbind(1)
    terms = torch.stack([log_sum.masked_fill(ignored, math.inf), pull + slope * (1 - mean), slope, hit])
    local = _local_targets(targets, vocab_start, weight)
    grad_hidden, sums = hidden.new_empty(hidden.shape), hidden.new_zeros(hidden.shape, dtype=torch.float32)
    kernels = backend.kernels_for(hidden, "fused")
    kernels.statistics_backward(
        hidden.contiguous(), weight.contiguous(), local, terms, sums, grad_weight, 1 / temperature, kept
    )
    return grad_hidden.copy_(sums)


class _Accumulating(torch.autograd.Function):
    """`_logit_statistics`, with the weight's gradient added to a bucket.

    The bucket changes between forward and backward, which autograd refuses for a saved tensor. `torch.compile` saves
    whatever an op's own backward uses, but exempts an attribute of a Function's context.
    """

    @staticmethod
    def forward(ctx: Any, bucket: Tensor, *inputs: Any) -> Tensor:
        ctx.bucket, output = bucket, _logit_statistics(*inputs)
        _save_operands(ctx, inputs, output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, _backward(ctx, grad, ctx.saved_tensors, ctx.bucket), None, None, None, None, None
