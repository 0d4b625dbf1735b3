"""How a launch begins. All ranks take each of these steps, and a mistake that one finds stops them all."""

from contextlib import ExitStack
from pathlib import Path

from megatron_ernie.checkpoint.manifest import Manifest
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.model.layout import AXES
from megatron_ernie.parallel.device import describe_kernels
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.launch.fallback import reading_checkpoint
from megatron_ernie.training.launch.origin import check_fork, fill_trainer, find_checkpoint, starting_position
from megatron_ernie.training.launch.plan import Plan, make_plan
from megatron_ernie.training.launch.provision import Provision, check_audio_levels
from megatron_ernie.training.launch.streams import Streams
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer


def open_launch(config: Config, world: World, display: Display, resources: ExitStack) -> tuple["Launch", Streams]:
    """Check all that can be checked, the cheapest first, and open the run folder, the tokenizers and the data."""
    plan = make_plan(config, world, display)
    with world.together():
        corpus = Corpus(config.data)
    checkpoint = claim_folder(plan, resources)
    tokenizers = _provide_tokenizers(plan, corpus)
    plan = plan.with_tokenizers(tokenizers)
    streams = Streams(plan, corpus, tokenizers, resources)
    return Launch(plan, checkpoint, tokenizers, streams.data.fingerprint, streams.describe()), streams


def claim_folder(plan: Plan, resources: ExitStack) -> Path | None:
    """The leader holds the run folder until `resources` close. Returns the checkpoint to go on from, if any."""
    config, folder, checkpoint = plan.config, plan.folder, None
    with plan.world.together():
        if plan.world.leads:
            resources.enter_context(folder.claim(config))
            checkpoint = find_checkpoint(config, folder)
            if checkpoint and checkpoint.parent != folder.checkpoints:
                check_fork(config, checkpoint)
            if checkpoint and Manifest.read(checkpoint).position.step != plan.steps.start - 1:
                raise UserError(f"another job saved {checkpoint} while this one was starting. Run it again.")
    return plan.world.share(checkpoint)


def _provide_tokenizers(plan: Plan, corpus: Corpus) -> Tokenizers:
    config = plan.config
    job = Job.of(config, plan.world, plan.device, plan.precision, plan.display)
    provision = Provision(config, plan.folder, corpus, plan.source, job)
    with plan.world.together():
        corpus.survey(plan.display.working)
        check_audio_levels(config, provision.audio_levels())
    return provision.everything()


class Launch:
    """A plan with its folder, its tokenizers and its place in the data: all but the trainer.

    `fingerprint` is a digest of the training data's content, and `about_data` what the user is told of it.
    """

    def __init__(
        self, plan: Plan, checkpoint: Path | None, tokenizers: Tokenizers, fingerprint: str, about_data: list[str]
    ) -> None:
        self.plan, self.checkpoint, self.tokenizers = plan, checkpoint, tokenizers
        self.fingerprint, self.about_data = fingerprint, about_data
        self.stream_name = f"{fingerprint}-{plan.config.run.seed}"
        with plan.world.together():
            self.start = starting_position(checkpoint, plan.source, self.stream_name, plan.recipe)
            if plan.world.leads:
                plan.folder.check_data(fingerprint)
        plan.world.agree({"the newest checkpoint's step": plan.steps.start - 1}, "run.dir must be on shared storage.")

    def build_trainer(self) -> Trainer:
        """As it was after the step of `start`."""
        plan = self.plan
        trainer = Trainer(plan.config, plan.vocab_size, plan.mesh(plan.device), plan.precision)
        self._announce(trainer.mesh)
        with reading_checkpoint(plan.world, plan.folder):
            fill_trainer(trainer, self.checkpoint, plan.source)
        trainer.balance.running = dict(self.start.running_losses)
        trainer.skipped += self.start.skipped_updates
        trainer.publish()
        return trainer

    def _announce(self, mesh: Mesh) -> None:
        plan, say = self.plan, self.plan.display.say
        degrees = {axis: getattr(mesh.layout, axis) for axis in AXES} | {"dp": mesh.dp.size}
        layout = [f"{axis.upper()}{degree}" for axis, degree in degrees.items() if degree > 1]
        say(", ".join([describe_kernels(plan.device), plan.precision, *layout]))
        total, active = (plan.config.model.parameters(plan.vocab_size, active) for active in (False, True))
        say(f"{total / 1e6:,.2f}M parameters, {active / 1e6:,.2f}M active, vocabulary of {plan.vocab_size:,}")
        say("\n".join(self.about_data))
        if self.checkpoint:
            say(f"Resuming after step {self.start.step}, at sample {self.start.samples:,}, from {self.checkpoint}")
        elif plan.source:
            say(f"Starting from the weights of {plan.source.folder}")
