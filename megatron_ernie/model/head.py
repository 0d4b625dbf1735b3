"""The vocabulary's head in three matrix products, for a loss whose weights are known in forward.

Backward needs the logits, and all of them would not fit. So it must either compute them again or, as here, follow at
once on each part of the rows.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.sharding import Weight
from megatron_ernie.parallel.tensor import score, split_for_scoring

KEPT_LOGITS = 1 << 28
"""The most that a rank holds at once: 1 GiB."""


def kept_rows(vocab_size: int, tp: int, most_rows: int) -> int:
    """The most rows of a part."""
    return min(most_rows, max(1, KEPT_LOGITS * tp // max(1, vocab_size)))


def foreseen_log_probs(
    hidden: Tensor, targets: Tensor, grads: Tensor, group: Group, head: Weight, most_rows: int
) -> Tensor:
    """The `log_probs` of `score`, given the `grads` [own rows] that backward will bring for them.

    The head's gradient is added now. That of `hidden` is held for backward, which ignores what it is brought.
    """
    parts = split_for_scoring(hidden.detach(), targets, group, kept_rows(head.sharding.shape[0], group.size, most_rows))
    results = []
    for (rows, ids), grad in zip(parts, grads.split(len(parts[0][0])), strict=True):
        log_probs = score(rows.requires_grad_(), ids, group, head, keep_logits=True).log_probs
        (log_probs * grad).sum().backward()  # The same bits as `backward(grad)`, for which torch imports sympy.
        results.append((log_probs.detach(), rows.grad))
    return _Foreseen.apply(hidden, head, *map(torch.cat, zip(*results, strict=True)))


class _Foreseen(torch.autograd.Function):
    """The head is an argument only so that there is a backward pass when `hidden` needs no gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, log_probs: Tensor, grad_hidden: Tensor) -> Tensor:
        ctx.save_for_backward(grad_hidden)
        return log_probs

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.saved_tensors, None, None, None
