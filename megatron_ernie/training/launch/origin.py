"""What a launch starts from: its own checkpoint, another run's, a model's weights, or nothing."""

import logging
from pathlib import Path

import torch

from megatron_ernie.checkpoint.boxes import StoredTensors
from megatron_ernie.checkpoint.manifest import Manifest, Position, checkpoint_in, newest_checkpoint
from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.errors import UserError
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.recipe import Recipe
from megatron_ernie.training.selection import first_match
from megatron_ernie.training.settings import Config, ModelSection, Sections
from megatron_ernie.training.step.trainer import Trainer

log = logging.getLogger(__name__)

ADJUSTABLE = {"init_from", "mtp_depth", "rope_base", "rope_scaling", "init_std", "frame_window"}
"""Keys of the model that may differ from those of `model.init_from`."""


def find_checkpoint(config: Sections, folder: RunFolder) -> Path | None:
    """The run's own newest checkpoint or, before it has any, the one that it forks."""
    checkpoint, forked = newest_checkpoint(folder.checkpoints), config.run.resume_from
    if checkpoint or forked is None:
        return checkpoint
    checkpoint = checkpoint_in(forked)
    if checkpoint is None:
        raise UserError(f"run.resume_from={forked} is neither a whole checkpoint nor a run folder that has one.")
    return checkpoint


def find_source(config: Sections, folder: RunFolder) -> StoredModel | None:
    """The model whose weights this launch begins with. Once a run has a checkpoint, it needs no other."""
    path = find_checkpoint(config, folder) or config.model.init_from
    return open_model(path) if path else None


def adopt_architecture(config: Config, source: StoredModel | None) -> Config:
    """With `model.init_from`, the config with that model's sizes filled in."""
    if source is None or config.model.init_from is None:
        return config
    given, stored = config.model.model_dump(exclude_unset=True), source.settings.model_dump()
    if key := next((key for key in given if key not in ADJUSTABLE and given[key] != stored[key]), None):
        raise UserError(
            f"model.{key}={given[key]}, but {source.folder} has {stored[key]}. Remove the model's sizes from the "
            f"config, or replace that section: 'model={{init_from: {config.model.init_from}}}'"
        )
    return config.model_copy(update={"model": ModelSection(**(stored | given))})


def check_fork(config: Config, checkpoint: Path) -> None:
    if config.model.init_from:
        log.warning("model.init_from has no effect beside run.resume_from: the weights are those of %s.", checkpoint)
    manifest = Manifest.read(checkpoint)
    before, now = manifest.model.flat(), config.model.flat()
    if key := next((key for key in before if now.get(key, before[key]) != before[key]), None):
        raise UserError(f"model.{key}={now[key]}, but the checkpoint {checkpoint} has {before[key]}. Set it to that.")
    step = manifest.position.step
    if step >= (last := Recipe(config).last_step(step + 1)):
        raise UserError(
            f"the checkpoint {checkpoint} is at step {step}, and this run ends at step {last}. "
            "Make it longer or, to count from 0 with a new optimizer, use model.init_from in place of run.resume_from."
        )


def starting_position(checkpoint: Path | None, source: StoredModel | None, stream: str, recipe: Recipe) -> Position:
    """A fork goes on as far into the data as its parent came, whatever their stages. Other data begins afresh."""
    if checkpoint is None:
        return Position(vision_level=source.vision_level if source else 0)
    manifest = Manifest.read(checkpoint)
    position, stage = manifest.position, recipe.stage_at(manifest.position.step + 1)
    if manifest.stream != stream:
        return position.model_copy(update={"samples": 0, "records": 0, "damaged": 0, "running_losses": {}})
    taken = manifest.earlier_positions + position.samples * manifest.seq_len - recipe.positions_before(stage)
    return position.model_copy(update={"samples": max(0, -(-taken // stage.seq_len))})


def fill_trainer(trainer: Trainer, checkpoint: Path | None, source: StoredModel | None) -> None:
    """Give this rank's part of the state its first values. It takes no collective."""
    if checkpoint:
        # A weight that was frozen has no moments, and starts with none.
        manifest = Manifest.read(checkpoint)
        StoredTensors(checkpoint).read(trainer.state(True, lambda name: first_match(name, manifest.frozen) is None))
    elif source:
        weights = trainer.weights(with_copies=True)
        source.read([box for box in weights if box.name in source.shapes])
        trainer.draw([box for box in weights if box.name not in source.shapes])  # New modalities or MTP depths.
    else:
        trainer.draw(trainer.optimizer.boxes("master"))
    if source and source.expert_use:
        trainer.routers.use.copy_(torch.tensor(source.expert_use, dtype=torch.float64))
