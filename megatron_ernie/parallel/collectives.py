"""Differentiable collectives. A collective is linear, so its gradient is another collective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_ernie.parallel.group import Group, Pending

Transfer = Callable[..., Pending[Any]]
"""Takes tensors and starts to move them. The result is a tensor or a tuple of tensors."""


def start_transfer(forward: Transfer, backward: Transfer, *tensors: Tensor) -> Pending[Any]:
    """Start `forward(*tensors)`, whose gradient is `backward` of the gradients of its floating-point results.

    Whatever is computed between this call and the wait overlaps with the transfer, in both passes.
    """
    flight = _Flight(forward, backward)
    ticket = _Start.apply(flight, *tensors)
    return lambda: _Wait.apply(flight, ticket)


def gather_rows(part: Tensor, group: Group) -> Tensor:
    """All ranks' rows, in rank order."""
    return part if group.size == 1 else start_transfer(group.all_gather, group.reduce_scatter, part)()


def sum_and_split_rows(whole: Tensor, group: Group) -> Tensor:
    """This rank's rows of the sum over ranks."""
    return whole if group.size == 1 else start_transfer(group.reduce_scatter, group.all_gather, whole)()


def swap_rows(rows: Tensor, group: Group) -> Tensor:
    """Each rank's i-th share of `rows`, on rank i."""
    return rows if group.size == 1 else start_transfer(group.all_to_all, group.all_to_all, rows)()


@dataclass
class _Flight:
    forward: Transfer
    backward: Transfer
    pending: Pending[Any] | None = None

    def land(self) -> Any:
        pending, self.pending = self.pending, None
        assert pending is not None
        return pending()


class _Start(torch.autograd.Function):
    """Starts the forward transfer, and waits for the backward one. The empty ticket ties it to its `_Wait`."""

    @staticmethod
    def forward(ctx: Any, flight: _Flight, *tensors: Tensor) -> Tensor:
        ctx.flight, flight.pending = flight, flight.forward(*tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.flight.land()
        return (None, grads) if isinstance(grads, Tensor) else (None, *grads)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, ticket: Tensor) -> Any:
        ctx.flight = flight
        return flight.land()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.flight.pending = ctx.flight.backward(*(grad for grad in grads if grad.is_floating_point()))
        return None, grads[0].new_empty(0)
