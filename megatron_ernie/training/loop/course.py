"""What a run learns from. Pre-training and SFT follow the course of a corpus, and RL has its own."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import Protocol, TypeVar

from megatron_ernie.data.damage import check_stream
from megatron_ernie.errors import UserError
from megatron_ernie.sequence.batch import Batch, Tally
from megatron_ernie.training.launch.streams import Streams
from megatron_ernie.training.loop.feed import Order, Unfed, feed
from megatron_ernie.training.loop.state import State
from megatron_ernie.training.step.trainer import Metrics

B = TypeVar("B")

SERVED_AHEAD = 4
"""Batches in the making at once where services tokenize. It hides their latency, and keeps several replicas busy."""


class Course(Protocol[B]):
    """All ranks call each method. If the data fails, all raise `Unfed`, and the steps before are saved."""

    baseline: Metrics
    """Measured before the launch's first step, for that step's line."""

    def batches(self) -> Generator[B, None, None]:
        """One for each step that `train.skip_steps` does not name."""

    def learn(self, batch: B, step: int) -> Metrics:
        """Update the weights. The metrics include `skipped`, `tokens`, `pairs` and `offloaded_gib`."""

    def pass_over(self) -> None:
        """In place of a batch and its update, at a step that `train.skip_steps` names."""

    def validate(self) -> Metrics: ...

    def notes(self) -> dict[str, str]:
        """Further files for a checkpoint."""


class CorpusCourse:
    def __init__(self, streams: Streams, state: State) -> None:
        self.streams, self.state, self.trainer = streams, state, state.trainer
        self.config, self.recipe = state.plan.config, state.plan.recipe
        self.baseline: Metrics = {}

    def batches(self) -> Generator[Batch, None, None]:
        is_served = self.config.services.vision or self.config.services.audio
        return feed(self._orders(), self.trainer.mesh, SERVED_AHEAD if is_served else 1)

    def learn(self, batch: Batch, step: int) -> Metrics:
        damaged = self._count_damage(batch.tally or Tally(0, 0))
        return self.trainer.step(batch, step) | ({"damaged_records": damaged} if damaged else {})

    def pass_over(self) -> None:
        self.trainer.skipped += 1

    def validate(self) -> Metrics:
        position = self.state.position
        stage = self.recipe.stage_at(position.step)
        if (valid := self.streams.valid[stage.number]) is None:
            return {}
        size, samples = stage.global_batch, range(valid.sequences)[: self.config.train.valid_sequences]
        make = partial(valid.batch, level=round(position.vision_level))
        orders = ((make, samples[start : start + size]) for start in samples[::size])
        metrics = self.trainer.evaluate(feed(orders, self.trainer.mesh), position.step)
        return {f"valid/{name}": value for name, value in metrics.items()}

    def notes(self) -> dict[str, str]:
        return {}

    def _orders(self) -> Iterator[Order]:
        """Loading runs ahead of the steps, so it has a position of its own."""
        position = self.state.launch.start
        for step in self.state.plan.steps:
            stage, position = self.recipe.stage_at(step), self.state.after(position)
            samples = range(position.samples - stage.batch_size(step), position.samples)
            if not self.config.train.skips(step):
                yield partial(self.streams.train[stage.number].batch, level=position.vision_level), samples

    def _count_damage(self, tally: Tally) -> int:
        """Returns the records that were skipped so far. All ranks have the same tally, so all stop together."""
        position = self.state.position
        records, damaged = position.records + tally.records, position.damaged + tally.damaged
        try:
            check_stream("data.train", records, damaged, self.config.data.max_damaged)
        except UserError as error:
            raise Unfed from error
        self.state.position = position.model_copy(update={"records": records, "damaged": damaged})
        return self.streams.data.damaged + damaged
