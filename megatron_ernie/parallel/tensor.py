"""Tensor parallelism. Between layers each TP rank holds its own rows; inside one it holds all rows and some columns."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ernie_kernels import TokenScores, logit_statistics, merge_statistics
from megatron_ernie.parallel.collectives import gather_rows, sum_and_split_rows, swap_rows
from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.sharding import Weight


def column_linear(x: Tensor, group: Group, *weights: Tensor) -> tuple[Tensor, ...]:
    """Own rows [rows / tp, hidden] to all rows [rows, own outputs], once for each weight [..., own outputs, hidden]."""
    return _ColumnLinear.apply(x, group, *(weight.flatten(0, -2) for weight in weights))


def row_linear(x: Tensor, group: Group, weight: Tensor) -> Tensor:
    """All rows [rows, own inputs] to own rows [rows / tp, hidden]."""
    return sum_and_split_rows(F.linear(x, weight), group)


def embed(tokens: Tensor, group: Group, table: Weight) -> Tensor:
    """All rows' ids [rows] to own rows' vectors [rows / tp, hidden], from a table split by vocabulary."""
    if group.size == 1:
        return look_up(tokens, table)
    local = tokens - table.sharding.offsets[0]
    held = local.clamp(0, len(table) - 1)
    return sum_and_split_rows(look_up(held, table) * (held == local)[:, None], group)


def look_up(rows: Tensor, table: Tensor) -> Tensor:
    """`table[rows]`, with a gradient that is reproducible and summed in fp32."""
    return _Lookup.apply(rows, table)


def score(
    hidden: Tensor, targets: Tensor, group: Group, head: Weight, most_rows: int | None = None, keep_logits: bool = False
) -> TokenScores:
    """Own rows' scores, from own rows' `hidden` and all rows' `targets`, in parts of about `most_rows` of those.

    No logit crosses ranks.
    """
    if most_rows and len(targets) > most_rows:
        parts = split_for_scoring(hidden, targets, group, most_rows)
        scores = (score(*part, group, head, keep_logits=keep_logits) for part in parts)
        return TokenScores(*map(torch.cat, zip(*scores, strict=True)))
    rows, first = gather_rows(hidden, group), head.sharding.offsets[0]
    own = logit_statistics(rows, head, targets, vocab_start=first, accumulate_into=head.grad, keep_logits=keep_logits)
    return merge_statistics(swap_rows(own, group).unflatten(0, (group.size, -1)))


def split_for_scoring(hidden: Tensor, targets: Tensor, group: Group, most_rows: int) -> list[tuple[Tensor, Tensor]]:
    """Parts of own rows' `hidden`, each with the targets of all ranks' rows in that part."""
    count = -(-len(targets) // most_rows)
    parts = zip(hidden.chunk(count), targets.view(group.size, -1).chunk(count, dim=1), strict=True)
    return [(rows, ids.flatten()) for rows, ids in parts]


class _ColumnLinear(torch.autograd.Function):
    """Saves only this rank's rows, and gathers them again in backward while the input's gradient is computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.save_for_backward(x, *weights)
        rows = group.all_gather(x)()
        return tuple(F.linear(rows, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        gathering = ctx.group.all_gather(x)
        grad_rows = grads[0] @ weights[0]
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            grad_rows.addmm_(grad, weight)
        reducing = ctx.group.reduce_scatter(grad_rows)
        rows = gathering()
        grad_weights = [
            grad.T @ rows if wanted else None for grad, wanted in zip(grads, ctx.needs_input_grad[2:], strict=True)
        ]
        return reducing(), None, *grad_weights


class _Lookup(torch.autograd.Function):
    """Adds each row's gradient into the table's fp32 gradient, where there is one, and so builds no second table."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.table = table
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        (rows,), table = ctx.saved_tensors, ctx.table
        total = torch.zeros_like(table, dtype=torch.float32) if table.grad is None else table.grad
        # Each of these sums repeated rows in a fixed order on its own device only.
        if grad.is_cuda:
            total.index_put_((rows,), grad.to(total.dtype), accumulate=True)
        else:
            total.index_add_(0, rows, grad.to(total.dtype))
        return None, total if table.grad is None else None
