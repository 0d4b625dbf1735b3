"""`ernie train`, `ernie tokenizer train` and `ernie refiner train`. One config serves all three."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated

from typer import Argument

from megatron_ernie.cli.log import tolerate_lost_output
from megatron_ernie.cli.options import ConfigFile, Overrides, read_run_config
from megatron_ernie.memory.allocator import use_expandable_segments
from megatron_ernie.training.settings import Config, Sections


class Kind(StrEnum):
    TEXT = "text"
    VISION = "vision"
    AUDIO = "audio"


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, and first the tokenizers that it lacks. The same command again resumes its run.

    On several ranks: torchrun --nproc-per-node N -m megatron_ernie train CONFIG
    """
    settings = read_run_config(Config, config, overrides)
    tolerate_lost_output()
    if settings.memory.expandable_segments:
        use_expandable_segments()
    with _importing():
        from megatron_ernie.training import run

    run.train(settings)


def train_tokenizer(
    kind: Annotated[Kind, Argument(metavar="text|vision|audio")], config: ConfigFile, overrides: Overrides = None
) -> None:
    """Train one tokenizer into RUN/tokenizers. `ernie train` finds it there. It resumes, and runs under torchrun."""
    settings = read_run_config(Sections, config, overrides)
    tolerate_lost_output()
    with _importing():
        from megatron_ernie.training import parts

    parts.train_tokenizer(settings, kind.value)


def train_refiner(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train the model that enlarges generated images and clips. It goes to RUN/refiner. The same command resumes."""
    settings = read_run_config(Sections, config, overrides)
    tolerate_lost_output()
    with _importing():
        from megatron_ernie.training import parts

    parts.train_refiner(settings)


@contextmanager
def _importing() -> Iterator[None]:
    """torch's modules are a great many objects that never die. The collector need not walk them, now or in a step."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
