"""Before training: check all that can be checked, on all ranks, and open the run folder and the data."""

from contextlib import ExitStack

from megatron_ernie.checkpoint.manifest import Manifest, Position
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.model.layout import AXES, check_layout
from megatron_ernie.parallel.device import choose_device, choose_precision, describe_kernels
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.training import origin
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.memory import check_memory
from megatron_ernie.training.progress import Display
from megatron_ernie.training.records import check_logging
from megatron_ernie.training.settings import Config
from megatron_ernie.training.trainer import Trainer

PER_NODE = ("data.train", "data.valid", "data.cache_dir")
"""Paths that may differ between nodes. The data's content may not."""


class Launch:
    """One launch of a run. The leader holds the run folder until `resources` close."""

    def __init__(self, config: Config, world: World, display: Display, resources: ExitStack) -> None:
        self.world, self.display, self.folder = world, display, RunFolder(config.run.dir)
        settings = {key: value for key, value in config.flat().items() if key not in PER_NODE}
        world.agree(settings, "Start all nodes with the same config and overrides.")
        with world.together():
            self.source = origin.find_source(config, self.folder)
            self.config = origin.adopt_architecture(config, self.source)
            self._check_machine()
            corpus = Corpus(config.data)
        world.agree({"the device": self.device.type, "the precision": self.precision}, "Set both in the config.")
        self._claim_folder(corpus, resources)
        self._open_data(corpus)

    def build_trainer(self) -> Trainer:
        mesh = Mesh(self.config.parallel, self.world, self.device, self.config.model.kv_heads)
        trainer = Trainer(self.config, self.vocab_size, mesh, self.precision)
        self._describe(mesh)
        with self.world.together():
            origin.fill_trainer(trainer, self.checkpoint, self.source)
        trainer.publish()
        return trainer

    def manifest(self, position: Position) -> Manifest:
        train = self.config.train
        return Manifest(
            position=position,
            model=self.config.model,
            vocab_size=self.vocab_size,
            stream=self.stream_name,
            seq_len=train.seq_len,
            max_length=max(train.seq_len, self.source.max_length if self.source else 0),
            frozen=train.freeze,
        )

    def _check_machine(self) -> None:
        config, ranks = self.config, self.world.size
        check_layout(config.parallel, config.model, ranks)
        self.device = choose_device(config.run.device)
        self.precision = choose_precision(config.train.precision, self.device)
        check_memory(config, 0, self.device, self.precision, ranks)
        check_logging(config.logging)

    def _claim_folder(self, corpus: Corpus, resources: ExitStack) -> None:
        config, folder, checkpoint = self.config, self.folder, None
        with self.world.together():
            if self.world.leads:
                resources.enter_context(folder.claim(config))
                checkpoint = origin.find_checkpoint(config, folder)
                if checkpoint and checkpoint.parent != folder.checkpoints:
                    origin.check_fork(config, checkpoint)
                origin.provide_tokenizer(config, folder, corpus, self.source, self.display.working)
        self.checkpoint = self.world.share(checkpoint)

    def _open_data(self, corpus: Corpus) -> None:
        config, world = self.config, self.world
        with world.together():
            self.tokenizer = origin.open_tokenizer(self.folder)
            self.vocab_size = (self.source or self.tokenizer).vocab_size
            check_memory(config, self.vocab_size, self.device, self.precision, world.size)
            self.data = data = corpus.index(self.tokenizer, self.display.working)
        contents = {"the content of data.train": data.fingerprint, "the content of data.valid": data.valid_fingerprint}
        world.agree(contents, "Give all nodes the same files.")
        self.stream_name = f"{data.fingerprint}-{config.run.seed}"
        with world.together():
            self.start = origin.starting_position(self.checkpoint, self.stream_name, config.train.seq_len)
            if world.leads:
                self.folder.check_data(data.fingerprint)

    def _describe(self, mesh: Mesh) -> None:
        model, train, say = self.config.model, self.config.train, self.display.say
        degrees = {axis: getattr(mesh.layout, axis) for axis in AXES} | {"dp": mesh.dp.size}
        layout = [f"{axis.upper()}{degree}" for axis, degree in degrees.items() if degree > 1]
        say(", ".join([describe_kernels(self.device), self.precision, *layout]))
        total, active = (model.parameters(self.vocab_size, active) for active in (False, True))
        say(f"{total / 1e6:,.2f}M parameters, {active / 1e6:,.2f}M active, vocabulary of {self.vocab_size:,}")
        step_tokens, tokens = train.global_batch * train.seq_len, self.data.train_tokens
        epochs = train.total_steps * step_tokens / tokens
        say(f"{train.total_steps:,} steps of {step_tokens:,} tokens, or {epochs:,.2f} epochs of {tokens:,} tokens")
        if self.checkpoint:
            say(f"Resuming after step {self.start.step}, at sample {self.start.samples:,}, from {self.checkpoint}")
        elif self.source:
            say(f"Starting from the weights of {self.source.folder}")
