"""Hugging Face's ERNIE 4.5 and Llama models, read from their JSON and safetensors alone."""

import logging
from pathlib import Path

import torch

from megatron_ernie.checkpoint import shards, transformers_config
from megatron_ernie.checkpoint.manifest import TOKENIZER
from megatron_ernie.checkpoint.names import IN_MEMORY, ON_DISK
from megatron_ernie.checkpoint.shards import Shards
from megatron_ernie.checkpoint.transformers_config import Architecture, read_architecture
from megatron_ernie.checkpoint.weights import ShardedWeights
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.tokenizers.huggingface import DEFINITION, FILES, download
from megatron_ernie.tokenizers.text import TextTokenizer, load_text_tokenizer

logger = logging.getLogger(__name__)


def fetch_model(name_or_path: str) -> Path:
    """The folder itself, or the hub's model of that name in the hub's cache. Only files that we read are fetched."""
    folder = user_path(name_or_path)
    on_hub = not folder.exists()
    if on_hub:
        folder = download("model", name_or_path, [*FILES, shards.INDEX, f"{TOKENIZER.as_posix()}/*"])
    if not (folder / transformers_config.FILE_NAME).is_file():
        raise UserError(f"{name_or_path} is not a folder with a config.json. Name a Hugging Face model or its folder.")
    if on_hub:
        # These come first, so that a refusal does not wait for the long download.
        read_architecture(folder / transformers_config.FILE_NAME)
        open_tokenizer(folder)
        index = folder / shards.INDEX
        folder = download("model", name_or_path, shards.shard_names(index) if index.is_file() else [shards.SINGLE])
    return folder


def open_tokenizer(folder: Path) -> TextTokenizer:
    """Our own, if the folder is an export that holds one. Otherwise its tokenizer.json."""
    if (folder / TOKENIZER).is_dir():
        return load_text_tokenizer(folder / TOKENIZER)
    if not (folder / DEFINITION).is_file():
        raise UserError(
            f"{folder} has no {DEFINITION}. Save the model's tokenizer there with transformers' `save_pretrained`, "
            "which also converts SentencePiece."
        )
    return load_text_tokenizer(folder)


def open_weights(folder: Path) -> tuple[Architecture, ShardedWeights]:
    """Each tensor there is used, refused or, if it repeats what the model already has, named in a warning."""
    found = read_architecture(folder / transformers_config.FILE_NAME)
    stored, settings = Shards(folder), found.settings
    notes = [*found.unused, *_drop_repeats(stored, settings.tie_embeddings)]
    depth = sum(name.startswith("model.mtp_linear_proj.") for name in stored.entries)
    if settings.mtp_depth and not any(".mtp_" in name for name in stored.entries):
        # transformers drops these weights when it loads a model, and saves the config that promised them.
        notes.append(f"{folder} has no MTP weights, though num_nextn_predict_layers={settings.mtp_depth}.")
        settings = settings.model_copy(update={"mtp_depth": 0})
    elif depth > settings.mtp_depth:
        settings = settings.model_copy(update={"mtp_depth": depth})
    table = IN_MEMORY if any(name.endswith(".gate_up_proj") for name in stored.entries) else ON_DISK
    halves_of = settings.head_dim if found.pairs_halves else None
    weights = ShardedWeights(stored, settings, found.vocab_size, table, halves_of)
    for note in notes:
        logger.warning(note)
    return found._replace(settings=settings), weights


def _drop_repeats(stored: Shards, tied: bool) -> list[str]:
    notes = []
    (embedding,), (head,) = ON_DISK["embedding"], ON_DISK["head"]
    if tied and {embedding, head} <= stored.entries.keys():
        if not torch.equal(stored.read(embedding), stored.read(head)):
            raise UserError(
                f"{stored.folder} has tie_word_embeddings=true, but {head} differs from {embedding}. "
                "Set it to false in config.json."
            )
        del stored.entries[head]
        notes.append(f"{head} is left out: it is a copy of {embedding}.")
    if frequencies := [name for name in stored.entries if name.endswith(".rotary_emb.inv_freq")]:
        for name in frequencies:
            del stored.entries[name]
        notes.append("the tensors rotary_emb.inv_freq are left out: they follow from rope_theta.")
    return notes
