"""What a launch starts from: a checkpoint, if there is one, and a tokenizer."""

import shutil
from collections.abc import Callable
from pathlib import Path

from megatron_ernie.checkpoint.manifest import TOKENIZER, Manifest, Position, is_whole, newest_checkpoint
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.settings import TextTokenizerSettings
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer, train_text_tokenizer
from megatron_ernie.training.folder import RunFolder
from megatron_ernie.training.settings import Config


def find_checkpoint(config: Config, folder: RunFolder) -> Path | None:
    """The run's own newest checkpoint or, before it has any, the one that it forks."""
    checkpoint, forked = newest_checkpoint(folder.checkpoints), config.run.resume_from
    if checkpoint or forked is None:
        return checkpoint
    checkpoint = forked if is_whole(forked) else newest_checkpoint(RunFolder(forked).checkpoints)
    if checkpoint is None:
        raise UserError(f"run.resume_from={forked} is neither a whole checkpoint nor a run folder that has one.")
    before, now = Manifest.read(checkpoint).model.flat(), config.model.flat()
    if key := next((key for key in now if now[key] != before[key]), None):
        raise UserError(f"model.{key}={now[key]}, but the checkpoint {checkpoint} has {before[key]}. Set it to that.")
    return checkpoint


def starting_position(checkpoint: Path | None, stream: str, seq_len: int) -> Position:
    """A fork goes on where its parent was in the same stream, and from the start of another."""
    if checkpoint is None:
        return Position()
    manifest = Manifest.read(checkpoint)
    samples = -(-manifest.position.samples * manifest.seq_len // seq_len) if manifest.stream == stream else 0
    return manifest.position.model_copy(update={"samples": samples})


def provide_tokenizer(
    config: Config, folder: RunFolder, corpus: Corpus, checkpoint: Path | None, report: Callable[[str, float], None]
) -> None:
    """See that the run folder holds the run's tokenizer: the checkpoint's, the one named, or one trained now."""
    if folder.started and folder.tokenizer.is_dir():
        return
    settings = config.tokenizers.text
    tokenizer: TextTokenizer | None = load_text_tokenizer(settings.path, settings) if settings.path else None
    if checkpoint:
        inherited = load_text_tokenizer(
            (checkpoint / TOKENIZER).resolve(), TextTokenizerSettings(dropout=settings.dropout)
        )
        if tokenizer and tokenizer.fingerprint != inherited.fingerprint:
            raise UserError(f"tokenizers.text={settings.path} is not the tokenizer of {checkpoint}. Remove the key.")
        tokenizer = inherited
    if tokenizer is None:
        if corpus.needs_named_tokenizer:
            raise UserError(
                f"{corpus.needs_named_tokenizer} holds token ids. Name the tokenizer that made them in tokenizers.text."
            )
        texts = list(corpus.sample_texts(settings.sample_characters, config.run.seed, report))
        report("Training the tokenizer", 0)
        tokenizer = train_text_tokenizer(texts, settings)
    if folder.tokenizer.exists():
        shutil.rmtree(folder.tokenizer)  # Left by a launch that ended before its first step.
    tokenizer.save(folder.tokenizer)


def open_tokenizer(folder: RunFolder) -> TextTokenizer:
    if not folder.tokenizer.is_dir():
        raise UserError(f"this node cannot see {folder.tokenizer}. run.dir must be on storage that all nodes share.")
    return load_text_tokenizer(folder.tokenizer.resolve())
