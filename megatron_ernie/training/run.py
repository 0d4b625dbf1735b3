"""`ernie train`: the loop around the trainer's step."""

import math
import time
from contextlib import ExitStack, closing

import torch

from megatron_ernie.checkpoint.manifest import Position
from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.device import peak_flops
from megatron_ernie.parallel.world import join_world
from megatron_ernie.training.feed import feed
from megatron_ernie.training.launch import Launch
from megatron_ernie.training.profiler import StepProfiler
from megatron_ernie.training.progress import Display
from megatron_ernie.training.records import Record, open_records
from megatron_ernie.training.settings import Config
from megatron_ernie.training.trainer import Metrics


def train(config: Config) -> None:
    """Start the run that `config` describes, or take it up again, and train it to its end."""
    with join_world() as world, Display(silent=not world.leads) as display, ExitStack() as resources:
        launch = Launch(config, world, display, resources)
        if launch.start.step >= config.train.last_step:
            display.say(f"{config.run.dir} is at step {launch.start.step} already: there is nothing to train.")
            return
        remedy = "Split the model further, with parallel.ep, parallel.pp or parallel.tp"
        try:
            run = Run(launch, resources)
            remedy = "Lower train.micro_batch or train.seq_len, or split the work over more ranks"
            run.train()
        except torch.OutOfMemoryError as error:
            raise UserError(f"the GPU of rank {world.rank} ran out of memory. {remedy}.") from error
        except KeyboardInterrupt:
            display.say("Interrupted. The same command goes on from the newest checkpoint, if there is one.")
            raise


class Run:
    def __init__(self, launch: Launch, resources: ExitStack) -> None:
        self.launch, self.config, self.position = launch, launch.config, launch.start
        config, world, folder = launch.config, launch.world, launch.folder
        self.trainer = launch.build_trainer()
        self.steps = range(self.position.step + 1, config.train.last_step + 1)
        self.stream = launch.data.train_stream(config.train.seq_len, config.model.mtp_depth, config.run.seed)
        self.valid = launch.data.valid_stream(config.train.seq_len, config.model.mtp_depth)
        self.saver = Saver(
            folder.checkpoints,
            self.trainer.state(False),
            launch.tokenizer,
            world,
            config.checkpoint,
            folder.mark_saved,
        )
        self.records: list[Record] = []
        with world.together():
            if world.leads:
                folder.begin(config, launch.data.fingerprint)
                self.records = open_records(folder, config, resources)

    def train(self) -> None:
        config, size, first = self.config, self.config.train.global_batch, self.position.samples
        samples = (range(start, start + size) for start in range(first, first + len(self.steps) * size, size))
        profiler = self._profiler()
        with self.saver, closing(feed(self.stream, samples, self.trainer.mesh)) as batches:
            for step in self.steps:
                began = time.perf_counter()
                with profiler.step(step):
                    metrics = self.trainer.step(next(batches), step)
                metrics = self._advance(metrics, time.perf_counter() - began)
                if step % config.train.valid_every == 0 or step == config.train.total_steps:
                    metrics |= self._validate()
                for record in self.records:
                    record(metrics)
                self.launch.display.step(metrics, self.steps[-1])
                if step % config.checkpoint.every == 0 or step == self.steps[-1]:
                    self.saver.save(self.launch.manifest(self.position))
        self.launch.display.say(f"Saved step {self.position.step} in {self.launch.folder.checkpoints}")

    def _advance(self, metrics: Metrics, seconds: float) -> Metrics:
        """Move the position past the step that gave `metrics`, and complete them."""
        before, tokens, pairs = self.position, int(metrics.pop("tokens")), metrics.pop("pairs")
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise UserError(
                f"the run diverged at step {before.step + 1}: the loss is {metrics['loss']:.4g} and the gradient norm "
                f"{metrics['grad_norm']:.4g}. That step is not saved. Try a lower optimizer.lr in another run.dir."
            )
        samples = before.samples + self.config.train.global_batch
        self.position = Position(step=before.step + 1, samples=samples, tokens=before.tokens + tokens)
        speed = {"tokens": self.position.tokens, "tokens_per_s": tokens / seconds}
        if peak := peak_flops(self.launch.device):
            flops = self.config.model.training_flops(self.launch.vocab_size, tokens, pairs)
            speed["mfu"] = flops / seconds / (peak * self.launch.world.size)
        return {"step": self.position.step, **metrics, **speed}

    def _validate(self) -> Metrics:
        if self.valid is None:
            return {}
        size, limit = self.config.train.global_batch, self.config.train.valid_sequences
        samples = range(self.valid.sequences)[:limit]
        batches = feed(self.valid, (samples[start : start + size] for start in samples[::size]), self.trainer.mesh)
        return {f"valid/{name}": value for name, value in self.trainer.evaluate(batches).items()}

    def _profiler(self) -> StepProfiler:
        """The first rank of each pipeline stage traces."""
        first, last = self.config.logging.profile_steps or (0, 0)
        stop = min(last + 1, self.steps.stop) if self.trainer.mesh.stage.index == 0 else 0
        file = self.launch.folder.path / "profile" / f"steps-{first}-{last}-rank-{self.launch.world.rank}.json"
        return StepProfiler(file, range(max(first, self.steps.start), stop))
