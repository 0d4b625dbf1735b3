"""What a launch starts from: its own checkpoint, another run's, a model's weights, or nothing."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from megatron_ernie.checkpoint.boxes import read_boxes
from megatron_ernie.checkpoint.manifest import TOKENIZER, Manifest, Position, is_whole, newest_checkpoint
from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer, train_text_tokenizer
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.selection import first_match
from megatron_ernie.training.settings import Config, ModelSection
from megatron_ernie.training.trainer import Trainer

log = logging.getLogger(__name__)

ADJUSTABLE = {"init_from", "mtp_depth", "rope_base", "rope_scaling", "init_std"}
"""Keys of the model that may differ from those of `model.init_from`."""


def find_checkpoint(config: Config, folder: RunFolder) -> Path | None:
    """The run's own newest checkpoint or, before it has any, the one that it forks."""
    checkpoint, forked = newest_checkpoint(folder.checkpoints), config.run.resume_from
    if checkpoint or forked is None:
        return checkpoint
    checkpoint = forked if is_whole(forked) else newest_checkpoint(RunFolder(forked).checkpoints)
    if checkpoint is None:
        raise UserError(f"run.resume_from={forked} is neither a whole checkpoint nor a run folder that has one.")
    return checkpoint


def find_source(config: Config, folder: RunFolder) -> StoredModel | None:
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
    if key := next((key for key in before if now[key] != before[key]), None):
        raise UserError(f"model.{key}={now[key]}, but the checkpoint {checkpoint} has {before[key]}. Set it to that.")
    if (step := manifest.position.step) >= config.train.last_step:
        raise UserError(
            f"the checkpoint {checkpoint} is at step {step}, and this run ends at step {config.train.last_step}. "
            "Make it longer or, to count from 0 with a new optimizer, use model.init_from in place of run.resume_from."
        )


def starting_position(checkpoint: Path | None, stream: str, seq_len: int) -> Position:
    """A fork goes on as far into the data as its parent came, if it is the same data, and otherwise from its start."""
    if checkpoint is None:
        return Position()
    manifest = Manifest.read(checkpoint)
    samples = -(-manifest.position.samples * manifest.seq_len // seq_len) if manifest.stream == stream else 0
    return manifest.position.model_copy(update={"samples": samples})


def fill_trainer(trainer: Trainer, checkpoint: Path | None, source: StoredModel | None) -> None:
    """Give this rank's part of the state its first values. It takes no collective."""
    if checkpoint:
        # A weight that was frozen has no moments, and starts with none.
        frozen = Manifest.read(checkpoint).frozen
        read_boxes(checkpoint, trainer.state(True, has_moments=lambda name: first_match(name, frozen) is None))
    elif source:
        weights = trainer.weights(with_copies=True)
        source.read([box for box in weights if box.name in source.shapes])
        trainer.draw([box for box in weights if box.name not in source.shapes])  # Further MTP depths.
    else:
        trainer.draw(trainer.optimizer.boxes("master"))


def provide_tokenizer(
    config: Config, folder: RunFolder, corpus: Corpus, source: StoredModel | None, report: Callable[[str, float], None]
) -> None:
    """See that the run folder holds the run's tokenizer: that of `source`, the one named, or one trained now."""
    if folder.started and folder.tokenizer.is_dir():
        return
    settings = config.tokenizers.text
    if source:
        tokenizer = _inherit_tokenizer(settings, source)
    elif settings.path:
        tokenizer = load_text_tokenizer(settings.path, settings)
    elif ids := corpus.needs_named_tokenizer:
        raise UserError(f"{ids} holds token ids. Name the tokenizer that made them in tokenizers.text.")
    else:
        texts = list(corpus.sample_texts(settings.sample_characters, config.run.seed, report))
        report("Training the tokenizer", 0)
        tokenizer = train_text_tokenizer(texts, settings)
    if folder.tokenizer.exists():
        shutil.rmtree(folder.tokenizer)  # Left by a launch that ended before its first step.
    tokenizer.save(folder.tokenizer)


def _inherit_tokenizer(settings: TextTokenizerSettings, source: StoredModel) -> TextTokenizer:
    tokenizer = source.tokenizer
    if settings.dropout is not None and settings.dropout != tokenizer.dropout:
        location = source.folder / TOKENIZER if (source.folder / TOKENIZER).is_dir() else source.folder
        tokenizer = load_text_tokenizer(location, TextTokenizerSettings(dropout=settings.dropout))
    if settings.path and load_text_tokenizer(settings.path, settings).fingerprint != tokenizer.fingerprint:
        raise UserError(f"tokenizers.text={settings.path} is not the tokenizer of {source.folder}. Remove the key.")
    if "vocab_size" in settings.model_fields_set and settings.vocab_size != tokenizer.vocab_size:
        log.warning("tokenizers.text.vocab_size has no effect: the tokenizer is that of %s.", source.folder)
    return tokenizer


def open_tokenizer(folder: RunFolder) -> TextTokenizer:
    if not folder.tokenizer.is_dir():
        raise UserError(f"this node cannot see {folder.tokenizer}. run.dir must be on storage that all nodes share.")
    return load_text_tokenizer(folder.tokenizer.resolve())
