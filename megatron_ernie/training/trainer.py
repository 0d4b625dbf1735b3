"""The model with its optimizer, and one step of both."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.initialize import initialize
from megatron_ernie.model.moe import rebalance
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.sharding import Box, Placement
from megatron_ernie.parallel.zero import MOMENTS, ZeroAdamW
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.training.passes import Passes
from megatron_ernie.training.schedule import rate_factor
from megatron_ernie.training.selection import check_patterns, first_match, freeze
from megatron_ernie.training.settings import Config

Metrics = dict[str, float]


class Trainer:
    """Takes batches that hold this data-parallel rank's sequences, on its device. Metrics are the whole job's."""

    def __init__(self, config: Config, vocab_size: int, mesh: Mesh, precision: str) -> None:
        self.config, self.vocab_size, self.mesh = config, vocab_size, mesh
        place = Placement(mesh, torch.float32 if precision == "fp32" else torch.bfloat16, fp8=precision == "fp8")
        self.model = Backbone(config.model, vocab_size, place)
        freeze(self.model, config.train.freeze)
        check_patterns(self.model, config, mesh)
        self.optimizer = ZeroAdamW(self.model.units(), mesh)
        moving = [first_match(f"{name}.bias", config.train.freeze) is None for name in self.model.routers()]
        self.bias_speeds = torch.tensor(moving, device=mesh.device).view(-1, 1) * config.train.bias_speed
        depth = config.model.mtp_depth
        self.loss_weights = torch.tensor([1.0] + [config.train.mtp_weight / max(depth, 1)] * depth, device=mesh.device)

    def step(self, batch: Batch, step: int) -> Metrics:
        """Accumulate gradients over one global batch and take update number `step`."""
        totals = self._totals(batch)
        sums, grad_norm = self.accumulate(batch, totals)
        lr = self.config.optimizer.lr * rate_factor(self.config.schedule, step, self.config.train.total_steps)
        self._update(step, lr, grad_norm)
        usage = self._rebalance()
        values = (
            self._losses(sums, totals) | usage | {"grad_norm": grad_norm, "tokens": totals[-2], "pairs": totals[-1]}
        )
        return _to_host(values) | {"lr": lr}

    def accumulate(self, batch: Batch, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the step's gradients in the optimizer. Returns this rank's loss sums and the gradient norm.

        Each token's loss is divided by the whole step's weight, so no way of splitting the batch changes the gradient.
        """
        self.model.train()
        self.optimizer.zero_grad()
        scales = (self.loss_weights / _or_one(totals[:-2])).float()
        sums = Passes(self.model, self.mesh, self._micro_batches(batch), scales, self.optimizer.reduce).run()
        return sums, self.optimizer.finish_reducing()

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        self.model.eval()
        parts = [
            (Passes(self.model, self.mesh, self._micro_batches(batch)).run(), self._totals(batch)) for batch in batches
        ]
        sums, totals = (torch.stack(part).sum(0) for part in zip(*parts, strict=True))
        return _to_host(self._losses(sums, totals))

    def initialize(self) -> None:
        self.draw(self.optimizer.boxes("master"))
        self.publish()

    def draw(self, boxes: Iterable[Box]) -> None:
        initialize(boxes, self.config.run.seed, self.config.model.init_std)

    def publish(self) -> None:
        """Call this after filling the boxes of `weights` or `state`."""
        self.optimizer.publish()
        self.model.weights_changed()

    def weights(self, with_copies: bool) -> list[Box]:
        """This rank's master weights and router biases. Without copies, all ranks' hold each element once."""
        routers = self.model.routers() if with_copies or self.mesh.stage.index == 0 else {}
        biases = [Box(f"{name}.bias", tuple(each.bias.shape), (0,), each.bias) for name, each in routers.items()]
        return self.optimizer.boxes("master") + biases

    def state(self, with_copies: bool, has_moments: Callable[[str], bool] = lambda _: True) -> list[Box]:
        """This rank's part of a checkpoint."""
        boxes = [replace(box, name=f"model.{box.name}") for box in self.weights(with_copies)]
        for moment in MOMENTS:
            moments = (box for box in self.optimizer.boxes(moment) if has_moments(box.name))
            boxes += [replace(box, name=f"optimizer.{box.name}.{moment}") for box in moments]
        return boxes

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        return batch.split(self.config.train.micro_batch)

    def _totals(self, batch: Batch) -> Tensor:
        """Over the global batch: the weight of each depth's targets, then the tokens and the visible pairs."""
        visible = batch.intervals[..., 1] - batch.intervals[..., 0]
        counts = torch.stack([batch.real.sum(), visible.sum()])
        return self.mesh.dp.all_reduce(torch.cat([batch.weights.sum((0, 1), dtype=torch.float64), counts]))()

    def _losses(self, sums: Tensor, totals: Tensor) -> dict[str, Tensor]:
        means = self.mesh.sum(sums) / _or_one(totals[:-2])
        losses = {"loss": (means * self.loss_weights).sum(), "loss/text": means[0]}
        return losses | ({"loss/mtp": means[1:].mean()} if len(means) > 1 else {})

    def _update(self, step: int, lr: float, grad_norm: Tensor) -> None:
        settings = self.config.optimizer
        excess = None if settings.clip is None else (grad_norm / settings.clip).clamp(min=1)

        def lr_of(name: str) -> float:
            pattern = first_match(name, settings.lr_factors)
            return lr if pattern is None else lr * settings.lr_factors[pattern]

        self.optimizer.update(
            step, lr_of, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay, grad_scale=excess
        )
        self.model.weights_changed()

    def _rebalance(self) -> dict[str, Tensor]:
        """Move the routers' biases, and measure how evenly this step used the experts."""
        layers = self.config.model.layers - self.config.model.dense_layers
        if not layers:
            return {}
        usage = torch.zeros(2, device=self.mesh.device)
        if routers := self.model.routers():
            counts = rebalance(list(routers.values()), self.mesh.stage, self.bias_speeds).float()
            usage = torch.stack([(counts == 0).sum(), (counts.amax(1) / _or_one(counts.mean(1))).sum() / layers])
        unused, max_load = self.mesh.pp.all_reduce(usage)()
        return {"experts/unused": unused, "experts/max_load": max_load}


def _or_one(divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, 1, divisors)


def _to_host(values: dict[str, Tensor]) -> Metrics:
    """In one transfer, which is a one-rank step's only host sync."""
    return dict(zip(values, torch.stack([value.double() for value in values.values()]).tolist(), strict=True))
