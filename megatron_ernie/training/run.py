"""`ernie train`: the loop around the trainer's step."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeVar

import torch

from megatron_ernie.checkpoint.manifest import Position
from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.data.damage import check_stream
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.device import peak_flops
from megatron_ernie.sequence.batch import Tally
from megatron_ernie.stopping import StopRequest, catch_stop_signals
from megatron_ernie.training.command import training_command
from megatron_ernie.training.footprint.limits import explain_shortage
from megatron_ernie.training.launch.fallback import falling_back, verify_newest
from megatron_ernie.training.launch.launch import Launch
from megatron_ernie.training.loop.feed import Order, Unfed, feed
from megatron_ernie.training.loop.profiler import StepProfiler
from megatron_ernie.training.records import Record, open_records
from megatron_ernie.training.settings import Config
from megatron_ernie.training.skips import Skips
from megatron_ernie.training.step.trainer import Metrics

L = TypeVar("L", bound=Launch)

SERVED_AHEAD = 4
"""Batches in the making at once where services tokenize. It hides their latency, and keeps several replicas busy."""
DIVERGED = "Fork an earlier one with run.resume_from, and a lower optimizer.lr or train.skip_steps."


def train(config: Config) -> None:
    """Start the run that `config` describes, or take it up again, and train it to its end."""
    with training_command(config.run) as (world, display):
        run_to_end(partial(Launch, config, world, display), Run)


@falling_back
def run_to_end(open_launch: Callable[[ExitStack], L], open_run: Callable[[L, ExitStack], "Run"]) -> None:
    with ExitStack() as resources:
        launch = open_launch(resources)
        config, world, display = launch.config, launch.world, launch.display
        if not launch.steps:
            verify_newest(world, launch.folder)
            display.say(f"{config.run.dir} is at step {launch.start.step} already: there is nothing to train.")
            return
        run = None
        try:
            run = open_run(launch, resources)
            run.train()
        except torch.OutOfMemoryError as error:
            stage = launch.recipe.stage_at(run.position.step + 1 if run else launch.steps.start)
            job = launch.config, stage, launch.vocab_size, launch.device, launch.precision, world.size
            raise UserError(f"rank {world.rank} {explain_shortage(error, *job)}") from error


class Run:
    def __init__(self, launch: Launch, resources: ExitStack) -> None:
        self.launch, self.config, self.recipe, self.steps = launch, launch.config, launch.recipe, launch.steps
        config, world, folder = launch.config, launch.world, launch.folder
        self.trainer, self.position = launch.build_trainer(), launch.start
        self.saver = Saver(
            folder.checkpoints,
            self.trainer.state(False),
            launch.tokenizers,
            world,
            config.checkpoint,
            folder.mark_saved,
        )
        self.saved_step = self.learned_step = self.position.step
        self.skips = Skips(config.train.max_skipped, DIVERGED)
        self.records: list[Record] = []
        with world.together():
            if world.leads:
                folder.begin(config, launch.fingerprint)
                self.records = open_records(folder, config, resources)

    def train(self) -> None:
        display = self.launch.display
        with catch_stop_signals(self.config.train.stop_after_minutes) as stop:
            try:
                self._take_steps(stop)
            except Unfed as error:
                with self.launch.world.together():
                    if error.__cause__:
                        raise UserError(f"{error.__cause__} No step is lost.") from error
        if self.launch.world.any(stop.reason):
            raise stop.after(f"step {self.position.step}")
        display.say(f"Saved step {self.position.step} in {self.launch.folder.checkpoints}")
        if (stage := self.recipe.stage_at(self.steps.stop)).parallel != self.launch.layout:
            display.say(
                f"stages.{stage.number} has another layout. Start the same command again, on a number of ranks that "
                f"{stage.parallel.least_ranks} divides."
            )

    def _take_steps(self, stop: StopRequest) -> None:
        """Until the last, or a request to stop, or a failure of the data. Whichever it is, all steps are then saved."""
        profiler = self._profiler()
        with self.saver, closing(self._batches()) as batches:
            try:
                for step in self.steps:
                    with profiler.step(step):
                        metrics = self._pass_over() if self.config.train.skips(step) else self._step(step, batches)
                    self._record(metrics)
                    if self.trainer.mesh.any(stop.reason or self.saver.has_failed):
                        break
                    # Saving the same weights again and again would push out those from before a divergence.
                    if self.config.checkpoint.is_due(step) and self.learned_step > self.saved_step:
                        self._save()
            except Unfed:
                self._save()
                raise
            self._save()

    def _save(self) -> None:
        if self.position.step > self.saved_step:
            position = self.position.model_copy(update={"skipped_updates": int(self.trainer.skipped)})
            self.saver.save(self.launch.manifest(position, self.trainer.routers.use.tolist()), self._notes())
            self.saved_step = position.step

    def _batches(self) -> Generator[Any, None, None]:
        is_served = self.config.services.vision or self.config.services.audio
        return feed(self._orders(), self.trainer.mesh, SERVED_AHEAD if is_served else 1)

    def _learn(self, batch: Any, step: int) -> Metrics:
        damaged = self._count_damage(batch.tally or Tally(0, 0))
        return self.trainer.step(batch, step) | ({"damaged_records": damaged} if damaged else {})

    def _count_damage(self, tally: Tally) -> int:
        """Returns the records that were skipped so far. All ranks have the same tally, so all stop together."""
        records, damaged = self.position.records + tally.records, self.position.damaged + tally.damaged
        try:
            check_stream("data.train", records, damaged, self.config.data.max_damaged)
        except UserError as error:
            raise Unfed from error
        self.position = self.position.model_copy(update={"records": records, "damaged": damaged})
        return self.launch.data.damaged + damaged

    def _notes(self) -> dict[str, str]:
        """Further files for a checkpoint."""
        return {}

    def _orders(self) -> Iterator[Order]:
        position = self.launch.start
        for step in self.steps:
            stage, position = self.recipe.stage_at(step), self._after(position)
            samples = range(position.samples - stage.batch_size(step), position.samples)
            if not self.config.train.skips(step):
                yield partial(self.launch.streams[stage.number].batch, level=position.vision_level), samples

    def _after(self, position: Position) -> Position:
        """One step further in the data. A run that is made longer does not go back to an earlier vision tokenizer."""
        step, vision = position.step + 1, self.config.model.vision
        stage = self.recipe.stage_at(step)
        samples = stage.batch_size(step) + (position.samples if step > stage.steps.start else 0)
        level = max(position.vision_level, self.recipe.vision_level(step, len(vision.bits))) if vision else 0
        return position.model_copy(update={"step": step, "samples": samples, "vision_level": float(level)})

    def _step(self, step: int, batches: Iterator[Any]) -> Metrics:
        began = time.perf_counter()
        batch, waited = next(batches), time.perf_counter() - began
        metrics, seconds = self._learn(batch, step), time.perf_counter() - began
        self.skips.count(step, metrics)
        self.position = self._after(self.position)
        if metrics.pop("skipped"):
            return {"skipped": 1}
        tokens, pairs = int(metrics.pop("tokens")), metrics.pop("pairs")
        learned = {"tokens": self.position.tokens + tokens, "running_losses": dict(self.trainer.balance.running)}
        self.position, self.learned_step = self.position.model_copy(update=learned), step
        if not metrics["offloaded_gib"]:
            del metrics["offloaded_gib"]
        if self.config.model.vision:
            metrics["vision_level"] = self.position.vision_level
        metrics |= {"tokens_per_s": tokens / seconds, "data_wait": waited / seconds}
        if peak := peak_flops(self.launch.device):
            trained = metrics.get("trained_tokens", tokens)
            flops = self.config.model.training_flops(self.launch.vocab_size, trained, pairs)
            metrics["mfu"] = flops / seconds / (peak * self.launch.world.size)
        return metrics

    def _pass_over(self) -> Metrics:
        self.position = self._after(self.position)
        self.trainer.skipped += 1
        return {"skipped": 1}

    def _record(self, metrics: Metrics) -> None:
        """Validate, if that is due. The step gets its line even if that fails."""
        step = self.position.step
        metrics = {"step": step, **metrics, "tokens": self.position.tokens}
        try:
            if step % self.config.train.valid_every == 0 or step == self.recipe.stage_at(step).steps[-1]:
                metrics |= self._validate()
        finally:
            for record in self.records:
                record(metrics)
        self.launch.display.step(metrics, self.steps[-1])

    def _validate(self) -> Metrics:
        stage = self.recipe.stage_at(self.position.step)
        if (valid := self.launch.valid[stage.number]) is None:
            return {}
        size, samples = stage.global_batch, range(valid.sequences)[: self.config.train.valid_sequences]
        make = partial(valid.batch, level=round(self.position.vision_level))
        orders = ((make, samples[start : start + size]) for start in samples[::size])
        metrics = self.trainer.evaluate(feed(orders, self.trainer.mesh), self.position.step)
        return {f"valid/{name}": value for name, value in metrics.items()}

    def _profiler(self) -> StepProfiler:
        """The first rank of each pipeline stage traces."""
        first, last = self.config.logging.profile_steps or (0, 0)
        stop = min(last + 1, self.steps.stop) if self.trainer.mesh.stage.index == 0 else 0
        file = self.launch.folder.path / "profile" / f"steps-{first}-{last}-rank-{self.launch.world.rank}.json"
        return StepProfiler(file, range(max(first, self.steps.start), stop))
