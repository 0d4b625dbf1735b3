"""Training a tokenizer or the refiner by itself, in a run's folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal

from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.device import choose_device, choose_precision
from megatron_ernie.sequence.shapes import MediaKind
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.fitting import refiner
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.folder import RunFolder, hold
from megatron_ernie.training.launch import origin
from megatron_ernie.training.launch.provision import Provision
from megatron_ernie.training.run import training_command
from megatron_ernie.training.settings import Sections


def train_tokenizer(config: Sections, kind: Literal["text"] | MediaKind) -> None:
    if path := getattr(config.tokenizers, kind).path:
        raise UserError(f"tokenizers.{kind}={path} names one that is trained already. Remove it to train a new one.")
    with _provision(config) as provision:
        if kind == "text":
            provision.text()
        else:
            _require_media(provision, kind, f"the {kind} tokenizer")
            provision.media(kind)
        provision.job.display.say(f"The {kind} tokenizer is in {provision.folder.tokenizer(kind)}")


def train_refiner(config: Sections) -> None:
    """It learns to undo the run's vision tokenizer, which is trained first if need be."""
    with _provision(config, beside_run=True) as provision:
        job, folder = provision.job, provision.folder
        _require_media(provision, "vision", "the refiner")
        provision.media("vision")
        with job.world.together():
            provision.find("vision")  # Refuses a named one that is not the run's.
            tokenizer = VisionTokenizer.load(folder.tokenizer("vision"), job.device)
        items = provision.items("vision"), provision.items("vision", valid=True)
        job = replace(job, folder=folder.fitting("refiner"))
        trained = refiner.train_refiner(config.refiner, tokenizer, *items, job)
        with job.world.together():
            if job.world.leads:
                folder.keep(folder.refiner, trained.save)
        job.display.say(f"The refiner is in {folder.refiner}")


def _require_media(provision: Provision, kind: MediaKind, learner: str) -> None:
    with provision.job.world.together():
        if not provision.has_data_for(kind):
            what = "images or video" if kind == "vision" else "sound"
            raise UserError(f"data.train holds no {what} for {learner} to learn from. Add some.")


@contextmanager
def _provision(config: Sections, beside_run: bool = False) -> Iterator[Provision]:
    """What trains `beside_run` need not repeat the settings of a run that has a checkpoint."""
    with training_command(config.run) as (world, display), ExitStack() as resources:
        folder = RunFolder(config.run.dir)
        with world.together():
            source, corpus = origin.find_source(config, folder), Corpus(config.data)
            device = choose_device(config.run.device)
            precision = choose_precision(config.train.precision, device)
            if world.leads:
                resources.enter_context(hold(folder.path) if beside_run and folder.saved_step else folder.claim(config))
            corpus.survey(display.working)
        job = Job.of(config, world, device, precision, display)
        yield Provision(config, folder, corpus, source, job)
