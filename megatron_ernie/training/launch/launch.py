"""Before training: check all that can be checked, on all ranks, and open the run folder and the data."""

from contextlib import ExitStack

import torch

from megatron_ernie.checkpoint.manifest import Manifest, Position
from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.data.indexing.encoded import Encoders
from megatron_ernie.data.streaming.stream import Stream
from megatron_ernie.errors import UserError
from megatron_ernie.model.layout import AXES, check_layout
from megatron_ernie.parallel.device import choose_device, choose_precision, describe_kernels
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.tokenizers.service.connection import connect
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.footprint.limits import check_memory
from megatron_ernie.training.launch import origin
from megatron_ernie.training.launch.fallback import reading_checkpoint
from megatron_ernie.training.launch.provision import Provision
from megatron_ernie.training.progress import Display
from megatron_ernie.training.recipe import Recipe, Stage
from megatron_ernie.training.records import check_logging
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.elastic import check_elastic
from megatron_ernie.training.step.trainer import Trainer

PER_NODE = ("data.train", "data.valid", "data.cache_dir", "services.vision", "services.audio")
"""Paths and addresses that may differ between nodes. The data's content may not."""


class Launch:
    """One launch of a run, which takes its `steps`. The leader holds the run folder until `resources` close."""

    def __init__(self, config: Config, world: World, display: Display, resources: ExitStack) -> None:
        self.world, self.display, self.folder, self.recipe = world, display, RunFolder(config.run.dir), Recipe(config)
        settings = {key: value for key, value in config.flat().items() if key not in PER_NODE}
        world.agree(settings, "Start all nodes with the same config and overrides.")
        with reading_checkpoint(world, self.folder):
            self.source = self._find_source(config)
            self.config = origin.adopt_architecture(config, self.source)
            self._plan_steps()
            self._check_machine()
        world.agree({"the device": self.device.type, "the precision": self.precision}, "Set both in the config.")
        self._open(resources)

    def build_trainer(self) -> Trainer:
        mesh = Mesh(self.layout, self.world, self.device, self.config.model.kv_heads)
        trainer = Trainer(self.config, self.vocab_size, mesh, self.precision)
        self._describe(mesh)
        with reading_checkpoint(self.world, self.folder):
            origin.fill_trainer(trainer, self.checkpoint, self.source)
        trainer.balance.running = dict(self.start.running_losses)
        trainer.skipped += self.start.skipped_updates
        trainer.publish()
        return trainer

    def manifest(self, position: Position, expert_use: list[list[float]]) -> Manifest:
        stage = self.recipe.stage_at(position.step)
        lengths = [each.seq_len for each in self.recipe.stages[: stage.number + 1]]
        return Manifest(
            position=position,
            model=self.config.model,
            vocab_size=self.vocab_size,
            stream=self.stream_name,
            earlier_positions=self.recipe.positions_before(stage),
            seq_len=stage.seq_len,
            max_length=max(*lengths, self.source.max_length if self.source else 0),
            frozen=self.config.train.freeze,
            expert_use=expert_use,
        )

    def _find_source(self, config: Config) -> StoredModel | None:
        return origin.find_source(config, self.folder)

    def _open(self, resources: ExitStack) -> None:
        with self.world.together():
            corpus = Corpus(self.config.data)
        self._claim_folder(resources)
        self._provide_tokenizers(corpus)
        self._open_data(corpus, resources)
        self._find_start()

    def _plan_steps(self) -> None:
        checkpoint = origin.find_checkpoint(self.config, self.folder)
        first = Manifest.read(checkpoint).position.step + 1 if checkpoint else 1
        self.steps = range(first, self.recipe.last_step(first) + 1)
        stage = self.recipe.stage_at(first)
        self.layout, self.stages = stage.parallel, self.recipe.stages[stage.number :]

    def _check_machine(self) -> None:
        for stage in self.stages:
            ranks = self.world.size if stage.parallel == self.layout else stage.parallel.least_ranks
            check_layout(stage.parallel, self.config.model, ranks, self.recipe.layout_key(stage))
        self.device = choose_device(self.config.run.device)
        self.precision = choose_precision(self.config.train.precision, self.device)
        self._check_memory(vocab_size=0)
        check_logging(self.config.logging)

    def _check_memory(self, vocab_size: int) -> None:
        for stage in self.stages:
            if stage.steps.start < self.steps.stop:
                check_memory(self.config, stage, vocab_size, self.device, self.precision, self.world.size)

    def _claim_folder(self, resources: ExitStack) -> None:
        config, folder, checkpoint = self.config, self.folder, None
        with self.world.together():
            if self.world.leads:
                resources.enter_context(folder.claim(config))
                checkpoint = origin.find_checkpoint(config, folder)
                if checkpoint and checkpoint.parent != folder.checkpoints:
                    origin.check_fork(config, checkpoint)
        self.checkpoint = self.world.share(checkpoint)

    def _provide_tokenizers(self, corpus: Corpus) -> None:
        seed, limits = self.config.run.seed, self.config.train
        job = Job(self.folder.path, self.world, self.device, self.precision, seed, self.display, limits)
        provision = Provision(self.config, self.folder, corpus, self.source, job)
        with self.world.together():
            corpus.survey(self.display.working)
            check_audio_levels(self.config, provision.audio_levels())
        self._adopt(provision.everything())

    def _adopt(self, tokenizers: Tokenizers) -> None:
        self.tokenizers = tokenizers
        with self.world.together():
            self.config = origin.adopt_tokenizers(self.config, self.tokenizers)
            self.vocab_size = (self.source or self.tokenizers.text).vocab_size
            self._check_memory(self.vocab_size)

    def _open_data(self, corpus: Corpus, resources: ExitStack) -> None:
        world, model = self.world, self.config.model
        with world.together():
            encoders = self._encoders(resources)
            self.data = data = corpus.index(self.tokenizers, self.display.working, encoders, model.frame_window)
            self.streams = {stage.number: self._stream(stage) for stage in self.stages}
            self.valid = {stage.number: data.valid_stream(stage.seq_len, model.mtp_depth) for stage in self.stages}
        contents = {"the content of data.train": data.fingerprint, "the content of data.valid": data.valid_fingerprint}
        world.agree(contents, "Give all nodes the same files.")
        self.fingerprint = data.fingerprint

    def _find_start(self) -> None:
        world = self.world
        with world.together():
            self.start = origin.starting_position(self.checkpoint, self.source, self.stream_name, self.recipe)
            if world.leads:
                self.folder.check_data(self.fingerprint)
        world.agree({"the newest checkpoint's step": self.steps.start - 1}, "run.dir must be on shared storage.")

    def _encoders(self, resources: ExitStack) -> Encoders | None:
        """Only the first rank of each replica loads data. It tokenizes on its own device, where no service does."""
        if Mesh(self.layout, self.world, torch.device("meta"), self.config.model.kv_heads).replica.index:
            return None
        for kind, tokenizer in self.tokenizers.media().items():
            if not getattr(self.config.services, kind):
                tokenizer.to(self.device)
        return resources.enter_context(connect(self.config.services, self.tokenizers))

    def _stream(self, stage: Stage) -> Stream:
        config, stages = self.config, self.recipe.stages
        earlier = [(each.positions, each.seq_len, each.mixture) for each in stages[: stage.number]]
        longest = max(each.seq_len for each in stages)
        try:
            return self.data.train_stream(
                stage.seq_len, config.model.mtp_depth, config.run.seed, stage.mixture, earlier, longest
            )
        except UserError as error:
            raise UserError(f"stages.{stage.number}: " * bool(config.stages) + str(error)) from error

    @property
    def stream_name(self) -> str:
        return f"{self.fingerprint}-{self.config.run.seed}"

    def _describe(self, mesh: Mesh) -> None:
        model, say = self.config.model, self.display.say
        degrees = {axis: getattr(mesh.layout, axis) for axis in AXES} | {"dp": mesh.dp.size}
        layout = [f"{axis.upper()}{degree}" for axis, degree in degrees.items() if degree > 1]
        say(", ".join([describe_kernels(self.device), self.precision, *layout]))
        total, active = (model.parameters(self.vocab_size, active) for active in (False, True))
        say(f"{total / 1e6:,.2f}M parameters, {active / 1e6:,.2f}M active, vocabulary of {self.vocab_size:,}")
        self._describe_data()
        if self.checkpoint:
            say(f"Resuming after step {self.start.step}, at sample {self.start.samples:,}, from {self.checkpoint}")
        elif self.source:
            say(f"Starting from the weights of {self.source.folder}")

    def _describe_data(self) -> None:
        say = self.display.say
        for stage in self.recipe.stages:
            name, tokens = f"Stage {stage.number}: " * (len(self.recipe.stages) > 1), self.data.train_tokens
            size = f"{'up to ' * bool(stage.ramp)}{stage.global_batch * stage.seq_len:,} tokens"
            epochs = f"{stage.positions / tokens:,.2f} epochs of {tokens:,} tokens"
            say(f"{name}{len(stage.steps):,} steps of {size}, or {epochs}")
        if len(classes := self.data.describe(self.stages[0].seq_len, self.stages[0].mixture)) > 1:
            say("\n".join(f"  {line}" for line in classes))


def check_audio_levels(config: Config, levels: int) -> None:
    if levels > config.model.layers:
        raise UserError(
            f"each of the audio codec's {levels} levels needs a layer for its head, and "
            f"model.layers={config.model.layers}. Raise it, or lower tokenizers.audio.levels."
        )
    check_elastic(config.elastic, config.model.layers, levels)
