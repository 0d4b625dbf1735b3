"""What a launch will do, and whether this machine can. Nothing here writes a file or opens the data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from megatron_ernie.checkpoint.manifest import Manifest
from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.model.layout import check_layout
from megatron_ernie.parallel.device import choose_device, choose_precision
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.bundle import Tokenizers
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.footprint.limits import check_memory
from megatron_ernie.training.launch.fallback import reading_checkpoint
from megatron_ernie.training.launch.origin import adopt_architecture, find_checkpoint, find_source
from megatron_ernie.training.progress import Display
from megatron_ernie.training.recipe import Recipe, Stage
from megatron_ernie.training.records import check_logging
from megatron_ernie.training.settings import Config

PER_NODE = ("data.train", "data.valid", "data.cache_dir", "services.vision", "services.audio")
"""Paths and addresses that may differ between nodes. The data's content may not."""


@dataclass(frozen=True)
class Plan:
    config: Config
    """With the sizes that the model takes from `source`."""
    recipe: Recipe
    steps: range
    """Those that this launch takes."""
    source: StoredModel | None
    """The model whose weights it begins with."""
    folder: RunFolder
    world: World
    display: Display
    device: torch.device
    precision: str
    vocab_size: int = 0
    """Unknown before `with_tokenizers`."""

    @property
    def stages(self) -> list[Stage]:
        """From the first step's to the run's last."""
        return self.recipe.stages_from(self.steps.start)

    @property
    def layout(self) -> ParallelSettings:
        return self.stages[0].parallel

    def mesh(self, device: torch.device) -> Mesh:
        return Mesh(self.layout, self.world, device, self.config.model.kv_heads)

    def with_tokenizers(self, tokenizers: Tokenizers) -> Self:
        """With the model's inputs and heads for these tokenizers, if it still fits."""
        shapes = {"vision": None, "audio": None} | {kind: each.shape for kind, each in tokenizers.media().items()}
        config = self.config.model_copy(update={"model": self.config.model.model_copy(update=shapes)})
        plan = replace(self, config=config, vocab_size=(self.source or tokenizers.text).vocab_size)
        with self.world.together():
            plan.check_fit()
        return plan

    def check_fit(self) -> None:
        for stage in self.stages:
            if stage.steps.start < self.steps.stop:
                check_memory(self.config, stage, self.vocab_size, self.device, self.precision, self.world.size)


def make_plan(config: Config, world: World, display: Display, default_source: Path | None = None) -> Plan:
    """`default_source` is the model to begin with where there is neither a checkpoint nor `model.init_from`."""
    folder, recipe = RunFolder(config.run.dir), Recipe(config)
    settings = {key: value for key, value in config.flat().items() if key not in PER_NODE}
    world.agree(settings, "Start all nodes with the same config and overrides.")
    with reading_checkpoint(world, folder):
        source = find_source(config, folder) or (open_model(default_source) if default_source else None)
        config = adopt_architecture(config, source)
        checkpoint = find_checkpoint(config, folder)
        first = Manifest.read(checkpoint).position.step + 1 if checkpoint else 1
        steps = range(first, recipe.last_step(first) + 1)
        _check_layouts(config, recipe, first, world.size)
        device = choose_device(config.run.device)
        precision = choose_precision(config.train.precision, device)
        plan = Plan(config, recipe, steps, source, folder, world, display, device, precision)
        plan.check_fit()
        check_logging(config.logging)
    world.agree({"the device": device.type, "the precision": precision}, "Set both in the config.")
    return plan


def _check_layouts(config: Config, recipe: Recipe, first_step: int, ranks: int) -> None:
    """A later stage with another layout has its own launch, which may be on any number of ranks."""
    stages = recipe.stages_from(first_step)
    for stage in stages:
        size = ranks if stage.parallel == stages[0].parallel else stage.parallel.least_ranks
        check_layout(stage.parallel, config.model, size, recipe.layout_key(stage))
