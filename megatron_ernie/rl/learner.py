"""The trainer's side of a step. All ranks call each method, and only the leader has rollouts."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.subnet import WHOLE
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.world import World
from megatron_ernie.rl.experience import Experience, Response, pack
from megatron_ernie.rl.objective import PER_TOKEN, PolicyLoss, Scoring
from megatron_ernie.rl.settings import RLSettings
from megatron_ernie.training.step.trainer import Metrics, Trainer

log = logging.getLogger(__name__)


class Update(NamedTuple):
    batch: Experience
    """That of all ranks."""
    responses: int
    """What the objective is the mean over. Those without an advantage count, but need not be in `batch`."""


class Learner:
    def __init__(self, trainer: Trainer, settings: RLSettings) -> None:
        self.trainer, self.settings, self.mesh, model = trainer, settings, trainer.mesh, trainer.model
        alone = Mesh(ParallelSettings(), World(), torch.device("meta"), model.settings.kv_heads)
        self.blank = Backbone(model.settings, trainer.vocab_size, Placement(alone, model.dtype)).state_dict()

    def step(self, shares: Sequence[Sequence[Response]], step: int) -> Metrics:
        """An update on each share of the responses. The routers' biases stay as they are.

        One that is not finite is skipped alone, and left out of the metrics. The step is skipped if all are.
        """
        counts = self.mesh.world.share([len(share) for share in shares])
        updates = [Update(self._spread(shares[n] if shares else None), count) for n, count in enumerate(counts)]
        updates[1:] = [each._replace(batch=self.with_log_probs(each.batch)) for each in updates[1:]]
        lr, results = self.trainer.recipe.lr(step), []
        for number, update in enumerate(updates, 1 + (step - 1) * len(updates)):
            result = self.accumulate(update)
            skipped = self.trainer.update(number, lr, result["grad_norm"], result["loss"])
            results.append({name: value.item() for name, value in (result | {"skipped": skipped}).items()})
        if (taken := [result for result in results if not result["skipped"]]) and len(taken) < len(results):
            log.warning("step %d takes %d of its %d updates: the rest are not finite.", step, len(taken), len(results))
        means = {name: fmean(result[name] for result in taken or results) for name in results[0]}
        spoiled = torch.full_like(skipped, len(taken) < len(results))
        usage = {name: value.item() for name, value in self.trainer.routers.rebalance(0, WHOLE, spoiled).items()}
        visible = [each.batch.intervals[..., 1] - each.batch.intervals[..., 0] for each in updates]
        sizes = {"trained_tokens": sum(int(each.batch.real.sum()) for each in updates)}
        return means | usage | sizes | {"lr": lr, "pairs": sum(int(each.sum()) for each in visible)}

    def accumulate(self, update: Update) -> dict[str, Tensor]:
        """Leave the gradient in the optimizer. Returns its norm, the loss, and the objective's measures."""
        responses, tokens = max(update.responses, 1), update.batch.weights.count_nonzero().clamp(min=1)
        loss = PolicyLoss(self.settings, self.mesh, responses)
        scales = {"loss": torch.full((), 1 / responses, device=self.mesh.device)}
        sums, grad_norm = self.trainer.descend(self._micro_batches(update.batch), WHOLE, scales, loss)
        totals = dict(zip(loss.terms, sums, strict=True))
        measures = {name: totals[name] / tokens for name in PER_TOKEN}
        offloaded = self.mesh.sum(sums.new_full((), self.trainer.keeper.moved_gib))
        return {"loss": totals["loss"] / responses, "grad_norm": grad_norm, "offloaded_gib": offloaded, **measures}

    def with_log_probs(self, batch: Experience) -> Experience:
        """With those of the present weights as its `old_log_probs`."""
        scoring = Scoring(self.settings.temperature, torch.zeros(batch.tokens.numel(), device=self.mesh.device))
        self.trainer.model.eval()
        self.trainer.run(self._micro_batches(batch), WHOLE, loss=scoring)
        return replace(batch, old_log_probs=self.mesh.sum(scoring.log_probs).view(batch.tokens.shape))

    def weights(self) -> dict[str, Tensor]:
        """On the leader, each whole tensor as the trainer computes with it. They are valid until the next update."""
        if self.mesh.world.size == 1:
            return dict(self.trainer.model.state_dict())
        boxes, weights = self.trainer.weights(with_copies=False), {}
        for name, blank in self.blank.items():
            whole = torch.zeros_like(blank, device=self.mesh.device)
            for box in (box for box in boxes if box.name == name):
                region = (slice(start, start + size) for start, size in zip(box.offsets, box.values.shape, strict=True))
                whole[tuple(region)] = box.values
            whole = self.mesh.sum(whole)  # Exact, since each element has one owner.
            if self.mesh.world.leads:
                weights[name] = whole.cpu()
        return weights

    def _spread(self, responses: Sequence[Response] | None) -> Experience:
        mesh, tensors = self.mesh, None
        if responses is not None:
            moving = [response for response in responses if response.advantage]
            batch = pack(moving, self.trainer.config.train.seq_len, mesh.dp.size)
            tensors = {name: each.to(mesh.device) for name, each in batch.tensors().items()}
        if mesh.stage.index == 0:
            tensors = mesh.pp.broadcast(tensors, mesh.device)
        return Experience.from_tensors(mesh.stage.broadcast(tensors, mesh.device))

    def _micro_batches(self, batch: Experience) -> list[Experience]:
        own = batch.split(len(batch.tokens) // self.mesh.dp.size)[self.mesh.dp.index]
        return own.split(self.trainer.config.train.micro_batch)
