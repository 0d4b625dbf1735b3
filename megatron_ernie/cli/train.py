"""`ernie train`, `ernie tokenizer train` and `ernie refiner train`. One config serves all three."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument

from megatron_ernie.cli.options import ConfigFile, Overrides
from megatron_ernie.config import read_config
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.settings import Config, Sections

S = TypeVar("S", bound=Sections)


class Kind(StrEnum):
    TEXT = "text"
    VISION = "vision"
    AUDIO = "audio"


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and first the tokenizers that it lacks. The same command again resumes its run.

    On several ranks: torchrun --nproc-per-node N -m megatron_ernie train CONFIG
    """
    settings = _read(Config, config, overrides)
    from megatron_ernie.training import run

    run.train(settings)


def train_tokenizer(
    kind: Annotated[Kind, Argument(metavar="text|vision|audio")], config: ConfigFile, overrides: Overrides = None
) -> None:
    """Train one tokenizer into RUN/tokenizers, where `ernie train` finds it. It resumes, and runs under torchrun."""
    settings = _read(Sections, config, overrides)
    from megatron_ernie.training import parts

    parts.train_tokenizer(settings, kind.value)


def train_refiner(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train the model that enlarges generated images and clips, into RUN/refiner. It resumes, also under torchrun."""
    settings = _read(Sections, config, overrides)
    from megatron_ernie.training import parts

    parts.train_refiner(settings)


def _read(kind: type[S], config: Path, overrides: Overrides) -> S:
    folder = RunFolder(config.parent)
    # A run's own config speaks of the folder that it lies in, also after that was moved or copied.
    home = [f"run.dir={folder.path.absolute()}"] if config == folder.config and folder.record.exists() else []
    return read_config(kind, config, [*home, *(overrides or ())])
