"""`ernie train`: set a run up, or take it up again, and train it to its end."""

import math
import time
from contextlib import ExitStack, closing

import torch

from megatron_ernie.checkpoint.boxes import read_boxes
from megatron_ernie.checkpoint.manifest import Manifest, Position
from megatron_ernie.checkpoint.saver import Saver
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.model.layout import AXES, check_layout
from megatron_ernie.parallel.device import choose_device, choose_precision, describe_kernels, peak_flops
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World, join_world
from megatron_ernie.training.feed import feed
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.memory import check_memory
from megatron_ernie.training.origin import find_checkpoint, open_tokenizer, provide_tokenizer, starting_position
from megatron_ernie.training.profiler import StepProfiler
from megatron_ernie.training.progress import Display
from megatron_ernie.training.records import Record, check_logging, open_records
from megatron_ernie.training.settings import Config
from megatron_ernie.training.trainer import Metrics, Trainer

PER_NODE = ("data.train", "data.valid", "data.cache_dir")
"""Paths that may differ between nodes. The data's content may not."""


def train(config: Config) -> None:
    with join_world() as world, Display(silent=not world.leads) as display, ExitStack() as resources:
        run = Run(config, world, display, resources)
        if run.position.step >= config.train.last_step:
            display.say(f"{config.run.dir} is at step {run.position.step} already: there is nothing to train.")
            return
        try:
            run.train()
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"the GPU ran out of memory in step {run.position.step + 1}. "
                "Lower train.micro_batch or train.seq_len, or spread the model over more ranks."
            ) from error


class Run:
    """One launch of a run. Making it checks all that can be checked, on all ranks, before any training."""

    def __init__(self, config: Config, world: World, display: Display, resources: ExitStack) -> None:
        self.config, self.world, self.display, self.resources = config, world, display, resources
        self.folder = RunFolder(config.run.dir)
        self._check_job()
        self._open_data()
        self.stream_name = f"{self.data.fingerprint}-{config.run.seed}"
        with world.together():
            self.position = starting_position(self.checkpoint, self.stream_name, config.train.seq_len)
            if world.leads:
                self.folder.check_data(self.data.fingerprint)

    def train(self) -> None:
        config, size = self.config, self.config.train.global_batch
        trainer = self._build_trainer()
        state = trainer.state(with_copies=False)
        saver = Saver(self.folder.checkpoints, state, self.tokenizer, self.world, config.checkpoint.keep)
        record = self._open_records()
        steps = range(self.position.step + 1, config.train.last_step + 1)
        profiler = self._profiler(steps, trainer.mesh)
        stream = self.data.train_stream(config.train.seq_len, config.model.mtp_depth, config.run.seed)
        starts = range(self.position.samples, self.position.samples + len(steps) * size, size)
        with saver, closing(feed(stream, (range(start, start + size) for start in starts), trainer.mesh)) as batches:
            for step in steps:
                began = time.perf_counter()
                with profiler.step(step):
                    metrics = trainer.step(next(batches), step)
                metrics = self._advance(metrics, time.perf_counter() - began)
                if step % config.train.valid_every == 0 or step == config.train.total_steps:
                    metrics |= self._validate(trainer)
                record(metrics)
                self.display.step(metrics, steps[-1])
                if step % config.checkpoint.every == 0 or step == steps[-1]:
                    saver.save(self._manifest())
        self.display.say(f"Saved step {self.position.step} in {self.folder.checkpoints}")

    def _check_job(self) -> None:
        config, world = self.config, self.world
        settings = {key: value for key, value in config.flat().items() if key not in PER_NODE}
        world.agree(settings, "Start all nodes with the same config and overrides.")
        check_layout(config.parallel, config.model, world.size)
        with world.together():
            self.device = choose_device(config.run.device)
            self.precision = choose_precision(config.train.precision, self.device)
            check_memory(config, 0, self.device, self.precision, world.size)
            check_logging(config.logging)
        world.agree({"the device": self.device.type, "the precision": self.precision}, "Set both in the config.")

    def _open_data(self) -> None:
        config, world, checkpoint = self.config, self.world, None
        with world.together():
            corpus = Corpus(config.data)
        with world.together():
            if world.leads:
                self.resources.enter_context(self.folder.claim(config))
                checkpoint = find_checkpoint(config, self.folder)
                provide_tokenizer(config, self.folder, corpus, checkpoint, self.display.working)
        self.checkpoint = world.share(checkpoint)
        with world.together():
            self.tokenizer = open_tokenizer(self.folder)
            check_memory(config, self.tokenizer.vocab_size, self.device, self.precision, world.size)
            self.data = corpus.index(self.tokenizer, self.display.working)
            self.valid = self.data.valid_stream(config.train.seq_len, config.model.mtp_depth)
        contents = {
            "the content of data.train": self.data.fingerprint,
            "the size of data.valid": self.data.valid_tokens,
        }
        world.agree(contents, "Give all nodes the same files.")

    def _build_trainer(self) -> Trainer:
        config = self.config
        mesh = Mesh(config.parallel, self.world, self.device, config.model.kv_heads)
        self._describe(mesh)
        trainer = Trainer(config, self.tokenizer.vocab_size, mesh, self.precision)
        if self.checkpoint is None:
            trainer.initialize()
        else:
            with self.world.together():
                read_boxes(self.checkpoint, trainer.state(with_copies=True))
            trainer.publish()
            self.display.say(f"Resuming after step {self.position.step}, from {self.checkpoint}")
        return trainer

    def _describe(self, mesh: Mesh) -> None:
        model, train, vocab_size = self.config.model, self.config.train, self.tokenizer.vocab_size
        total, active = (model.parameters(vocab_size, active) for active in (False, True))
        degrees = {axis: getattr(mesh.layout, axis) for axis in AXES} | {"dp": mesh.dp.size}
        layout = ", ".join(f"{axis.upper()}{degree}" for axis, degree in degrees.items() if degree > 1)
        step_tokens = train.global_batch * train.seq_len
        epochs = train.total_steps * step_tokens / self.data.train_tokens
        self.display.say(f"{describe_kernels(self.device)}, {self.precision}" + (f", {layout}" if layout else ""))
        self.display.say(f"{total / 1e6:,.2f}M parameters, {active / 1e6:,.2f}M active, vocabulary of {vocab_size:,}")
        data = f"{epochs:,.2f} epochs of {self.data.train_tokens:,} tokens"
        self.display.say(f"{train.total_steps:,} steps of {step_tokens:,} tokens, or {data}")

    def _open_records(self) -> Record:
        record: Record = lambda _: None  # noqa: E731
        with self.world.together():
            if self.world.leads:
                self.folder.begin(self.config, self.data.fingerprint)
                record = self.resources.enter_context(open_records(self.folder, self.config, self.position.step))
        return record

    def _profiler(self, steps: range, mesh: Mesh) -> StepProfiler:
        """The first rank of each pipeline stage traces."""
        first, last = self.config.logging.profile_steps or (0, 0)
        traced = range(max(first, steps[0]), min(last, steps[-1]) + 1 if mesh.stage.index == 0 else 0)
        return StepProfiler(self.folder.path / "profile" / f"steps-{first}-{last}-rank-{self.world.rank}.json", traced)

    def _advance(self, metrics: Metrics, seconds: float) -> Metrics:
        """Move the position past the step that gave `metrics`, and complete them."""
        before, tokens, pairs = self.position, int(metrics.pop("tokens")), metrics.pop("pairs")
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise UserError(
                f"the run diverged at step {before.step + 1}: the loss is {metrics['loss']:.4g} and the gradient norm "
                f"{metrics['grad_norm']:.4g}. Its checkpoints are intact. Try a lower optimizer.lr."
            )
        samples = before.samples + self.config.train.global_batch
        self.position = Position(step=before.step + 1, samples=samples, tokens=before.tokens + tokens)
        speed = {"tokens": self.position.tokens, "tokens_per_s": tokens / seconds}
        if peak := peak_flops(self.device):
            flops = self.config.model.training_flops(self.tokenizer.vocab_size, tokens, pairs)
            speed["mfu"] = flops / seconds / (peak * self.world.size)
        return {"step": self.position.step, **metrics, **speed}

    def _validate(self, trainer: Trainer) -> Metrics:
        if self.valid is None:
            return {}
        size, limit = self.config.train.global_batch, self.config.train.valid_sequences
        samples = range(self.valid.sequences)[:limit]
        batches = feed(self.valid, (samples[start : start + size] for start in samples[::size]), trainer.mesh)
        return {f"valid/{name}": value for name, value in trainer.evaluate(batches).items()}

    def _manifest(self) -> Manifest:
        return Manifest(
            position=self.position,
            model=self.config.model,
            vocab_size=self.tokenizer.vocab_size,
            stream=self.stream_name,
            seq_len=self.config.train.seq_len,
        )
