"""ZeRO-1: weights and fp32 gradients lie in flat buckets, and each rank keeps the AdamW state of one slice of each."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megatron_ernie.parallel.group import Group, Pending
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.sharding import Box, Weight, boxes_of_range

ALIGNMENT = 128
"""Weights and slices begin at multiples of this many elements, as TMA and vector loads need."""
MOMENTS = ("exp_avg", "exp_avg_sq")
FIELDS = ("master", "grad", *MOMENTS)


@dataclass(frozen=True)
class Piece:
    """The part of one weight that this rank owns: its elements from `start` on."""

    name: str
    weight: Weight
    start: int
    fields: dict[str, Tensor]
    """Flat fp32 views by the names in `FIELDS`. A frozen weight has only its master."""

    def boxes(self, field: str) -> Iterator[Box]:
        """One of the fields, as views in the shape of the model."""
        flat, sharding = self.fields[field], self.weight.sharding
        for offsets, sizes in boxes_of_range(tuple(self.weight.shape), self.start, self.start + len(flat)):
            values, flat = flat.tensor_split([math.prod(sizes)])
            offsets = tuple(inner + outer for inner, outer in zip(offsets, sharding.offsets, strict=True))
            yield Box(self.name, sharding.shape, offsets, values.view(sizes))


class Bucket:
    """Weights alike in dtype, copies and being trained. It moves them, and their `.grad`, into flat storage."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        first = next(iter(weights.values()))
        self.copies, self.trained = first.sharding.copies, first.requires_grad
        spans = [round_up(weight.numel(), ALIGNMENT) for weight in weights.values()]
        share = round_up(sum(spans), ALIGNMENT * self.copies.size) // self.copies.size
        self.own = slice(self.copies.index * share, (self.copies.index + 1) * share)
        self.weights = first.new_zeros(share * self.copies.size)
        self.fields = {"master": self.weights[self.own].float()}  # The same memory, if the weights are fp32.
        if self.trained:
            self.grads = torch.zeros_like(self.weights, dtype=torch.float32)
            self.fields |= {"grad": self.grads[self.own], **{name: self.grads.new_zeros(share) for name in MOMENTS}}
        self.pieces: list[Piece] = []
        for position, (name, weight) in enumerate(weights.items()):
            self._adopt(name, weight, sum(spans[:position]))

    def _adopt(self, name: str, weight: Weight, offset: int) -> None:
        span = slice(offset, offset + weight.numel())
        weight.data = self.weights[span].view_as(weight)
        if self.trained:
            weight.grad_dtype = torch.float32
            weight.grad = self.grads[span].view_as(weight)
        start, stop = max(span.start, self.own.start), min(span.stop, self.own.stop)
        if start < stop:
            part = slice(start - self.own.start, stop - self.own.start)
            fields = {field: flat[part] for field, flat in self.fields.items()}
            self.pieces.append(Piece(name, weight, start - offset, fields))

    def reduce(self) -> Pending[Tensor]:
        return self.copies.reduce_scatter(self.grads, out=self.fields["grad"])

    def publish(self) -> Pending[Tensor]:
        if self.weights.dtype != torch.float32:
            self.weights[self.own] = self.fields["master"]
        return self.copies.all_gather(self.weights[self.own], out=self.weights)


class ZeroAdamW:
    """AdamW on fp32 master weights. Each element of the model is updated by exactly one rank.

    `units` names the sets of weights whose gradients become final together, such as a layer's.
    """

    def __init__(self, units: Mapping[str, Mapping[str, Weight]], mesh: Mesh) -> None:
        self.mesh = mesh
        self.units = {unit: _buckets(weights) for unit, weights in units.items()}
        self.buckets = [bucket for buckets in self.units.values() for bucket in buckets]
        self.trained = [bucket for bucket in self.buckets if bucket.trained]
        self.pieces = [piece for bucket in self.buckets for piece in bucket.pieces]
        self.reducing: dict[str, list[Pending[Tensor]]] = {}

    def boxes(self, field: str) -> list[Box]:
        """This rank's part of one of the `FIELDS`."""
        return [box for piece in self.pieces if field in piece.fields for box in piece.boxes(field)]

    def tensors(self) -> Iterator[Tensor]:
        """All that it holds. Some are views of others."""
        for bucket in self.buckets:
            yield from (bucket.weights, *bucket.fields.values())

    def zero_grad(self) -> None:
        for bucket in self.trained:
            bucket.grads.zero_()

    def reduce(self, unit: str) -> None:
        """Start to sum a unit's gradients, once. All of its copies must reduce their units in the same order."""
        if unit not in self.reducing:
            self.reducing[unit] = [bucket.reduce() for bucket in self.units[unit] if bucket.trained]

    def finish_reducing(self) -> Tensor:
        """Sum the remaining gradients, and return the L2 norm of the whole model's."""
        for unit in self.units:
            self.reduce(unit)
        while self.reducing:
            for wait in self.reducing.popitem()[1]:
                wait()
        squares = torch.zeros((), dtype=torch.float64, device=self.mesh.device)
        for bucket in self.trained:
            squares += _sum_of_squares(bucket.fields["grad"])
        return self.mesh.sum(squares).sqrt().float()

    def update(
        self,
        number: Tensor,
        lr: Callable[[str], float],
        *,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        grad_scale: Tensor | None,
        skip: Tensor,
    ) -> None:
        """Take update `number` (from 1), at each weight's `lr` by name, with gradients divided by `grad_scale`.

        Nothing changes if `skip` is 1. The tensors are fp32 scalars on the device, so the host waits for none.
        """
        alike: dict[tuple[float, float], list[Piece]] = {}
        for piece in (piece for bucket in self.trained for piece in bucket.pieces):
            alike.setdefault((lr(piece.name), weight_decay * piece.weight.sharding.is_matrix), []).append(piece)
        for (rate, decay), pieces in alike.items():
            masters, grads, exp_avgs, exp_avg_sqs = ([piece.fields[name] for piece in pieces] for name in FIELDS)
            steps = list((number - 1).repeat(len(pieces)))
            adamw(
                masters, grads, exp_avgs, exp_avg_sqs, [], steps, fused=True, grad_scale=grad_scale, found_inf=skip,
                lr=rate, beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=decay, amsgrad=False, maximize=False,
            )  # fmt: skip
        _publish(self.trained)

    def publish(self) -> None:
        """Give every copy of the weights the values of the master weights."""
        _publish(self.buckets)


def _publish(buckets: list[Bucket]) -> None:
    for wait in [bucket.publish() for bucket in buckets]:
        wait()


def _buckets(weights: Mapping[str, Weight]) -> list[Bucket]:
    kinds: dict[tuple[Group, torch.dtype, bool], dict[str, Weight]] = {}
    for name, weight in weights.items():
        kinds.setdefault((weight.sharding.copies, weight.dtype, weight.requires_grad), {})[name] = weight
    return [Bucket(kind) for kind in kinds.values()]


def _sum_of_squares(flat: Tensor) -> Tensor:
    # In two levels: one fp32 sum over millions of elements is inexact enough for the layout to show in it.
    return torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1).double().square().sum()


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
