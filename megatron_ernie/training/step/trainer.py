"""The model with its optimizer, and one step of both."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.initialize import initialize
from megatron_ernie.model.subnet import WHOLE, Subnet
from megatron_ernie.model.terms import loss_terms, term_weights, text_terms
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.sharding import Box, Placement
from megatron_ernie.parallel.zero import MOMENTS, ZeroAdamW
from megatron_ernie.sequence.batch import Batch
from megatron_ernie.training.footprint.limits import build_keeper
from megatron_ernie.training.recipe import Recipe, Stage
from megatron_ernie.training.selection import check_patterns, first_match, freeze
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.balance import LossBalance
from megatron_ernie.training.step.elastic import draw_subnet
from megatron_ernie.training.step.passes import Loss, Passes
from megatron_ernie.training.step.routers import Routers

Metrics = dict[str, float]


class Trainer:
    """Takes batches that hold this data-parallel rank's sequences, on its device. Metrics are the whole job's."""

    def __init__(self, config: Config, vocab_size: int, mesh: Mesh, precision: str) -> None:
        self.config, self.recipe, self.vocab_size, self.mesh = config, Recipe(config), vocab_size, mesh
        place = Placement(mesh, torch.float32 if precision == "fp32" else torch.bfloat16, fp8=precision == "fp8")
        self.model = Backbone(config.model, vocab_size, place)
        freeze(self.model, config.train.freeze)
        check_patterns(self.model, config, mesh)
        self.optimizer = ZeroAdamW(self.model.units(), mesh)
        self.keeper = build_keeper(config, vocab_size, mesh, precision, self.optimizer.tensors())
        self.routers = Routers(self.model, mesh, config.train.freeze)
        self.balance = LossBalance(config.balance)
        self.terms = loss_terms(config.model)
        self.skipped = torch.zeros((), device=mesh.device)
        """How many updates were not taken. AdamW does not count them."""

    def step(self, batch: Batch, step: int) -> Metrics:
        """Accumulate gradients over one global batch and take that step's update. A skipped one changes nothing."""
        config, stage, lr = self.config, self.recipe.stage_at(step), self.recipe.lr(step)
        subnet = draw_subnet(config.elastic, config.model, config.run.seed, step, self.mesh.device)
        factors, totals = self._factors(stage, self.balance), self._totals(batch)
        sums, grad_norm = self.accumulate(batch.split(stage.micro_batch), subnet, factors, totals)
        skipped = self.update(step, lr, grad_norm, sums.sum())
        usage = self.routers.rebalance(stage.bias_speed, subnet, skipped)
        offloaded = self.mesh.sum(sums.new_full((), self.keeper.moved_gib))
        others = usage | {"grad_norm": grad_norm, "offloaded_gib": offloaded, "tokens": totals[-2], "pairs": totals[-1]}
        means, metrics = self._measure(sums, totals, factors, others | {"skipped": skipped})
        if not metrics["skipped"]:
            self.balance.update({name: means[name] for name in config.model.modalities if name in means})
        return metrics | {"lr": lr}

    def accumulate(
        self, micro_batches: list[Batch], subnet: Subnet, factors: dict[str, float], totals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Leave the step's gradients in the optimizer. Returns the job's loss sums and the gradient norm.

        Each token's loss is divided by the whole step's weight, so no way of splitting the batch changes the gradient.
        """
        shares = dict(zip(self.terms, _or_one(totals[:-2]).reciprocal().float(), strict=True))
        scales = {term: factor * shares[term] for term, factor in factors.items()}
        return self.descend(micro_batches, subnet, scales)

    def descend(
        self, micro_batches: Sequence[Batch], subnet: Subnet, scales: dict[str, Tensor], loss: Loss | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `accumulate`, for the sum of any loss's terms times their `scales`."""
        self.model.train()
        self.optimizer.zero_grad()
        sums, grad_norm = self.run(micro_batches, subnet, scales, loss), self.optimizer.finish_reducing()
        return self.mesh.sum(sums), grad_norm

    def evaluate(self, batches: Iterable[Batch], step: int = 1, subnet: Subnet = WHOLE) -> Metrics:
        """With the stage of `step`, and without the loss balance, so that all steps' values compare."""
        self.model.eval()
        stage = self.recipe.stage_at(step)
        parts = [(self.run(batch.split(stage.micro_batch), subnet), self._totals(batch)) for batch in batches]
        sums, totals = (torch.stack(part).sum(0) for part in zip(*parts, strict=True))
        return self._measure(self.mesh.sum(sums), totals, self._factors(stage, LossBalance(self.config.balance)), {})[1]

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

    def run(
        self,
        micro_batches: Sequence[Batch],
        subnet: Subnet,
        scales: dict[str, Tensor] | None = None,
        loss: Loss | None = None,
    ) -> Tensor:
        """This rank's sums of the terms. Without `scales`, there is no backward pass."""
        on_grads = self.optimizer.reduce if scales else None
        with self.keeper.step(*micro_batches[0].tokens.shape):
            return Passes(self.model, self.mesh, micro_batches, subnet, scales, on_grads, self.keeper, loss).run()

    def _factors(self, stage: Stage, balance: LossBalance) -> dict[str, float]:
        """What the loss takes of each term's mean."""
        factors: dict[str, float] = {name: balance.weight(name) for name in self.config.model.modalities}
        depths = text_terms(self.config.model)[1:]
        return factors | {term: factors["text"] * stage.mtp_weight / len(depths) for term in depths}

    def _totals(self, batch: Batch) -> Tensor:
        """Over the global batch: the weight of each term, then the tokens and the visible pairs."""
        visible = batch.intervals[..., 1] - batch.intervals[..., 0]
        counts = torch.stack([batch.real.sum(), visible.sum()])
        return self.mesh.dp.all_reduce(torch.cat([term_weights(batch, self.config.model), counts]))()

    def _measure(
        self, sums: Tensor, totals: Tensor, factors: dict[str, float], others: dict[str, Tensor]
    ) -> tuple[dict[str, float], Metrics]:
        """The mean of each term that had a target, and the metrics. This is a one-rank step's only host sync."""
        count = len(self.terms)
        values = torch.cat([sums, totals[:count], *(each.double()[None] for each in others.values())])
        host = values.tolist()
        means = {term: host[n] / host[count + n] for n, term in enumerate(self.terms) if host[count + n]}
        metrics = {"loss": sum((factors[term] * mean for term, mean in means.items() if term in factors), 0.0)}
        for name in (name for name in self.config.model.modalities if name in means):
            metrics[f"loss/{name}"] = means.get(f"plain {name}", means[name])
        if depths := [means[term] for term in text_terms(self.config.model)[1:] if term in means]:
            metrics["loss/mtp"] = fmean(depths)
        return means, metrics | dict(zip(others, host[2 * count :], strict=True))

    def update(self, number: int, lr: float, grad_norm: Tensor, loss: Tensor) -> Tensor:
        """Take update `number`, unless the job's `loss` or `grad_norm` is not finite. Returns 1 if it is skipped."""
        settings, skip = self.config.optimizer, (loss + grad_norm).isfinite().logical_not().float()
        excess = None if settings.clip is None else (grad_norm / settings.clip).clamp(min=1)

        def lr_of(name: str) -> float:
            pattern = first_match(name, settings.lr_factors)
            return lr if pattern is None else lr * settings.lr_factors[pattern]

        self.optimizer.update(
            number - self.skipped, lr_of, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay,
            grad_scale=excess, skip=skip,
        )  # fmt: skip
        self.skipped += skip
        self.model.weights_changed()
        return skip


def _or_one(divisors: Tensor) -> Tensor:
    return torch.where(divisors == 0, 1, divisors)
