"""One step's passes through this rank's stages."""

from collections.abc import Callable

import torch
from torch import Tensor

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.pipeline import Pipeline
from megatron_ernie.parallel.schedule import build_schedule
from megatron_ernie.sequence.batch import Batch


class Passes:
    """Runs a batch through the pipeline, in micro-batches.

    With `scales` [1 + MTP depth] it also takes the gradient of the weighted loss sums times those, and tells
    `on_grads` each layer whose gradients are final.
    """

    def __init__(
        self,
        model: Backbone,
        mesh: Mesh,
        batches: list[Batch],
        scales: Tensor | None = None,
        on_grads: Callable[[str], None] | None = None,
    ) -> None:
        self.model, self.mesh, self.scales, self.on_grads = model, mesh, scales, on_grads
        self.rows = {number: Rows(batch, model.settings, mesh) for number, batch in enumerate(batches)}
        self.counts = [rows.count for rows in self.rows.values()]
        self.sums = batches[0].weights.new_zeros(batches[0].weights.shape[-1], dtype=torch.float64)

    def run(self) -> Tensor:
        """This rank's part of the weighted loss sums [1 + MTP depth]."""
        layout, training = self.mesh.layout, self.scales is not None
        actions = build_schedule(layout.pp, layout.vp, len(self.counts), training)[self.mesh.pp.index]
        with torch.set_grad_enabled(training):
            Pipeline(self.mesh.pp, self).run(actions)
        return self.sums

    def buffer(self, micro_batch: int) -> Tensor:
        shape = self.counts[micro_batch], self.model.settings.hidden
        return torch.empty(shape, dtype=self.model.dtype, device=self.mesh.device)

    def forward(self, stage: int, micro_batch: int, hidden: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        stages_after = len(self.model.stage_layers) - 1 - stage
        # This rank's last stage lets go of the mask and the rotary table.
        rows = self.rows[micro_batch] if stages_after >= self.mesh.pp.size else self.rows.pop(micro_batch)
        hidden = self.model(rows, stage, hidden, self.on_grads if self._is_last(micro_batch) else None)
        if stages_after:
            return hidden, None
        sums = (self.model.losses(hidden, rows) * rows.own.weights[0]).sum(0)
        self.sums += sums.detach()
        return None, None if self.scales is None else sums @ self.scales

    def after_backward(self, stage: int, micro_batch: int) -> None:
        if self.on_grads and self._is_last(micro_batch):
            for layer in self.model.stage_layers[stage][:1]:
                self.on_grads(f"layers.{layer}")

    def _is_last(self, micro_batch: int) -> bool:
        return micro_batch == len(self.counts) - 1
