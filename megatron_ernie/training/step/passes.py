"""One step's passes through this rank's stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from megatron_ernie.memory.keeper import PLAIN, Keeper
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.subnet import WHOLE, Subnet
from megatron_ernie.model.terms import loss_terms
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.pipeline import Pipeline
from megatron_ernie.parallel.schedule import Compute, build_schedule
from megatron_ernie.sequence.batch import Batch


class Loss(Protocol):
    """Takes the place of the model's own losses at the last stage."""

    @property
    def terms(self) -> Sequence[str]: ...

    def __call__(self, model: Backbone, hidden: Tensor, rows: Rows) -> None:
        """From the last stage's output, add sums over own rows to `rows.losses`."""


class Passes:
    """Runs a batch through the pipeline, in micro-batches.

    With `scales` for the terms of the loss, it also takes the gradient of their sums times those, and tells `on_grads`
    each layer whose gradients are final.
    """

    def __init__(
        self,
        model: Backbone,
        mesh: Mesh,
        batches: Sequence[Batch],
        subnet: Subnet = WHOLE,
        scales: Mapping[str, Tensor] | None = None,
        on_grads: Callable[[str], None] | None = None,
        keeper: Keeper = PLAIN,
        loss: Loss | None = None,
    ) -> None:
        self.model, self.mesh, self.scales, self.on_grads = model, mesh, scales or {}, on_grads
        self.rows = {number: Rows(batch, model.settings, mesh, subnet, keeper) for number, batch in enumerate(batches)}
        self.actions = build_schedule(mesh.layout.pp, mesh.layout.vp, len(batches), bool(scales))[mesh.pp.index]
        self.turns = {action: number for number, action in enumerate(self.actions)}
        self.counts = [rows.count for rows in self.rows.values()]
        self.add_losses: Callable[[Backbone, Tensor, Rows], None] = loss or Backbone.add_losses
        terms = loss.terms if loss else loss_terms(model.settings)
        self.sums = dict.fromkeys(terms, torch.zeros((), dtype=torch.float64, device=mesh.device))

    def run(self) -> Tensor:
        """This rank's part of each term's sum, fp64 [terms]."""
        with torch.set_grad_enabled(bool(self.scales)):
            Pipeline(self.mesh.pp, self).run(self.actions)
        return torch.stack(list(self.sums.values()))

    def buffer(self, micro_batch: int) -> Tensor:
        shape = self.counts[micro_batch], self.model.settings.hidden
        return torch.empty(shape, dtype=self.model.dtype, device=self.mesh.device)

    def forward(self, stage: int, micro_batch: int, hidden: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        stages_after = len(self.model.stage_layers) - 1 - stage
        # This rank's last stage lets go of the mask and the rotary table.
        rows = self.rows[micro_batch] if stages_after >= self.mesh.pp.size else self.rows.pop(micro_batch)
        rows.keeper.begin(due=self.turns.get(Compute(stage, micro_batch, backward=True), 0))
        hidden = self.model(rows, stage, hidden, self.on_grads if self._is_last(micro_batch) else None)
        if not stages_after:
            rows.scales = self.scales
            self.add_losses(self.model, hidden, rows)
        losses, rows.losses = rows.losses, {}
        for term, value in losses.items():
            self.sums[term] = self.sums[term] + value.detach()
        scaled = [value * self.scales[term] for term, value in losses.items() if term in self.scales]
        return hidden if stages_after else None, torch.stack(scaled).sum() if scaled else None

    def after_backward(self, stage: int, micro_batch: int) -> None:
        if self.on_grads and self._is_last(micro_batch):
            for layer in self.model.stage_layers[stage][:1]:
                self.on_grads(f"layers.{layer}")

    def _is_last(self, micro_batch: int) -> bool:
        return micro_batch == len(self.counts) - 1
