"""The mixture-of-experts layer: a router balanced by a bias, routed experts, and shared ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ernie_kernels import QuantizedExperts, count_experts, moe_experts, quantize_experts, route, swiglu
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.expert import Dispatch
from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.sharding import Placement

MASKED_LOGIT = -1e30


class Router(nn.Module):
    """Chooses each token's experts, in fp32. In training it counts its choices, for `rebalance`."""

    bias: Tensor
    counts: Tensor

    def __init__(self, settings: ModelSettings, place: Placement, number: int) -> None:
        """`number` counts the MoE layers of the whole model."""
        super().__init__()
        self.number = number
        self.weight = place.whole(settings.experts, settings.hidden, dtype=torch.float32)
        self.register_buffer("bias", self.weight.new_zeros(settings.experts))
        # Not `zeros_like`, which imports sympy on the meta device, where each launch first builds the model.
        self.register_buffer("counts", self.bias.new_zeros(settings.experts, dtype=torch.int64), persistent=False)

    def forward(
        self, x: Tensor, real: Tensor, top_k: int, expert_mask: Tensor | None = None, forced_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Expert ids and routing weights, both [rows, k]. Rows that are not `real` get the id -1."""
        expert_ids, weights = self.choose(x, top_k, expert_mask, forced_ids)
        expert_ids = torch.where(real[:, None], expert_ids, -1)
        if self.training:
            self.counts += count_experts(expert_ids, len(self.counts))
        return expert_ids, weights

    def choose(
        self, x: Tensor, top_k: int, expert_mask: Tensor | None, forced_ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits = F.linear(x.float(), self.weight)
        if expert_mask is not None:
            # Before the softmax, so that the choice is that of a model from which the others were cut.
            logits = logits.masked_fill(~expert_mask, MASKED_LOGIT)
        return route(logits, self.bias, top_k, expert_mask=expert_mask, forced_ids=forced_ids)


def rebalance(routers: Sequence[Router], group: Group, speed: float | Tensor, allowed: Tensor | None = None) -> Tensor:
    """Nudge each bias toward the experts that `group` has underused. Returns and resets the counts [routers, E].

    Only the experts that were `allowed`, bool [routers, E], are compared and moved.
    """
    counts = group.all_reduce(torch.stack([router.counts for router in routers]))()
    # Compared as integers: a float mean would hide a difference of one token in a large batch.
    allowed = torch.ones_like(counts, dtype=torch.bool) if allowed is None else allowed
    nudges = speed * allowed * torch.sign(counts.sum(1, keepdim=True) - counts * allowed.sum(1, keepdim=True))
    torch._foreach_add_([router.bias for router in routers], list(nudges))
    torch._foreach_zero_([router.counts for router in routers])
    return counts


class RoutedExperts(nn.Module):
    """This rank's experts."""

    def __init__(self, settings: ModelSettings, place: Placement) -> None:
        super().__init__()
        self.fp8 = place.fp8
        self.gate_up = place.experts(settings.experts, 2 * settings.expert_width, settings.hidden)
        self.down = place.experts(settings.experts, settings.hidden, settings.expert_width)
        self.quantized: QuantizedExperts | None = None
        """The FP8 weights, kept until the weights change."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, choices: int | None) -> Tensor:
        if self.fp8 and self.quantized is None:
            self.quantized = quantize_experts(self.gate_up.detach(), self.down.detach())
        grads = None if self.gate_up.grad is None or self.down.grad is None else (self.gate_up.grad, self.down.grad)
        inputs = x, expert_ids, weights, self.gate_up, self.down
        return moe_experts(*inputs, self.fp8, quantized=self.quantized, accumulate_into=grads, max_choices=choices)


class SharedExperts(nn.Module):
    """One SwiGLU as wide as all shared experts. It is whole on each rank, so it can run while tokens are in flight."""

    def __init__(self, settings: ModelSettings, place: Placement) -> None:
        super().__init__()
        width = settings.shared_experts * settings.expert_width
        self.gate_up = place.whole(2, width, settings.hidden)
        self.down = place.whole(settings.hidden, width)

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        return F.linear(rows.keeper.remade(swiglu, F.linear(x, self.gate_up.flatten(0, 1))), self.down)


class MixtureOfExperts(nn.Module):
    def __init__(self, settings: ModelSettings, place: Placement, number: int) -> None:
        super().__init__()
        self.settings, self.place = settings, place
        self.router = Router(settings, place, number)
        self.experts = RoutedExperts(settings, place)
        self.shared = SharedExperts(settings, place) if settings.shared_experts else None

    def forward(self, x: Tensor, rows: Rows) -> Tensor:
        expert_ids, weights = self._route(rows.keeper.widened(x), rows)
        dispatch = Dispatch(self.place.mesh, self.settings.experts, self.place.fp8, rows.keeper.expect)
        arriving = dispatch.send(x, expert_ids, weights)
        shared = self.shared(x, rows) if self.shared else None
        routed = dispatch.combine(self._run_experts(arriving(), dispatch, expert_ids.numel(), rows))
        return routed if shared is None else routed + shared

    def _route(self, x: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        number, subnet = self.router.number, rows.subnet
        top_k = subnet.experts_per_token or self.settings.experts_per_token
        allowed = None if subnet.experts is None else subnet.experts[number]
        if (chosen := rows.keeper.recall_choice()) is not None:  # In recomputation it stands, and has been counted.
            return self.router.choose(x, top_k, allowed, chosen)
        replayed = None if rows.own.experts is None else rows.own.experts[0, :, number, :top_k]
        expert_ids, weights = self.router(x, rows.own.real[0], top_k, allowed, replayed)
        rows.note_choice(expert_ids)
        return expert_ids, weights

    def _run_experts(self, arrived: tuple[Tensor, ...], dispatch: Dispatch, even_load: int, rows: Rows) -> Tensor:
        """An oversized batch runs in parts, which bounds the workspace and lets offload move what each has saved."""
        count = rows.keeper.settings.expert_parts(dispatch.choices, even_load)
        if count == 1:
            return self.experts(*arrived, dispatch.choices)
        x, ids, weights = (tensor.chunk(count) for tensor in arrived)
        return torch.cat([self.experts(*part) for part in zip(x, ids, weights, dispatch.choices_in(ids), strict=True)])
