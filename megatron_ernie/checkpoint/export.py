"""Writing a model as a self-contained folder, one tensor at a time."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from megatron_ernie.checkpoint import transformers_config
from megatron_ernie.checkpoint.manifest import TOKENIZER, TOKENIZERS, is_checkpoint
from megatron_ernie.checkpoint.names import parts_of, tensor_shapes
from megatron_ernie.checkpoint.shards import MODEL, Entry, header_checksum, write_shards
from megatron_ernie.checkpoint.stored import DESCRIPTION, Description, StoredModel
from megatron_ernie.errors import UserError
from megatron_ernie.files import publishing, write_json, writing
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.sharding import Box
from megatron_ernie.tokenizers import bpe_export
from megatron_ernie.tokenizers.bpe import BpeTokenizer
from megatron_ernie.tokenizers.huggingface import HuggingFaceTokenizer

Report = Callable[[str, float], None]
"""Is told what is under way, and the fraction of it that is done."""


def export_ernie(model: StoredModel, out: Path, report: Report = lambda *_: None) -> list[str]:
    """Write our own format, which changes no bit of the model. Returns what it leaves out."""
    with _new_folder(out) as folder:
        _write_weights(model, model.settings, folder, report)
        model.tokenizers.save(folder / TOKENIZERS)
        shards = sorted(folder.glob("*.safetensors"))
        about = Description(
            model=model.settings,
            vocab_size=model.vocab_size,
            max_length=model.max_length,
            vision_level=model.vision_level,
            expert_use=model.expert_use,
            shards={file.name: header_checksum(file) for file in shards},
        )
        MODEL.write(folder / DESCRIPTION, about, covers=set(folder.rglob("*")) - set(shards))
    return _training_state(model)


def export_huggingface(model: StoredModel, out: Path, report: Report = lambda *_: None) -> list[str]:
    """Write what transformers opens as `Ernie4_5_MoeForCausalLM`. Returns what it leaves out."""
    left_out, depth, tokenizer = _training_state(model), model.settings.mtp_depth, model.tokenizer
    settings = model.settings.model_copy(update={"mtp_depth": min(depth, 1), "vision": None, "audio": None})
    left_out += [
        f"the {kind} weights and tokenizer: transformers' model is for text" for kind in model.tokenizers.media()
    ]
    if depth > 1:
        left_out.append(f"MTP depths after the first ({depth - 1} of {depth}): transformers takes only one")
    with _new_folder(out) as folder:
        _write_weights(model, settings, folder, report)
        if isinstance(tokenizer, HuggingFaceTokenizer):
            tokenizer.save_for_transformers(folder)
            if tokenizer.adds_start_itself:
                left_out.append("the start token that this model expects before a prompt: put bos_token there yourself")
        else:
            assert isinstance(tokenizer, BpeTokenizer)
            left_out += bpe_export.save_for_transformers(tokenizer, folder)
            tokenizer.save(folder / TOKENIZER)
        config = transformers_config.ernie_config(settings, model.vocab_size) | {
            "max_position_embeddings": model.max_length,
            "dtype": str(model.weights.dtype("embedding")).removeprefix("torch."),
            "bos_token_id": tokenizer.start_id,
            "eos_token_id": tokenizer.end_id,
        }
        write_json(folder / transformers_config.FILE_NAME, config)
    return left_out


def check_free(out: Path) -> None:
    """Refuse an `out` that a new folder cannot take the place of."""
    if not os.path.lexists(out):
        return
    if not out.is_dir() or any(out.iterdir()):
        raise UserError(f"{out} already exists, and is never overwritten. Remove it, or name a new folder.")
    if out.resolve().is_mount() or out.samefile("."):
        raise UserError(f"{out} is the working folder or a mount point. Name a new folder inside it.")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `out` only once it is whole and on the disk."""
    with writing(out, "Make room there, or name another folder."):
        check_free(out)
        with publishing(out.resolve(), replace=False) as folder:
            yield folder


def _write_weights(model: StoredModel, settings: ModelSettings, folder: Path, report: Report) -> None:
    """Write those of the model's tensors that a backbone of `settings` has."""
    shapes = tensor_shapes(settings, model.vocab_size)
    ours = {name: Entry(shape, model.weights.dtype(name)) for name, shape in shapes.items()}
    ours = dict(sorted(ours.items(), key=lambda item: -item[1].dtype.itemsize))
    total, free = sum(entry.bytes for entry in ours.values()), shutil.disk_usage(folder).free
    if total > free:
        raise UserError(f"the weights take {total / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free. Use another disk.")

    def parts(name: str, entry: Entry) -> Iterator[Tensor]:
        whole = torch.empty(entry.shape, dtype=entry.dtype)
        model.read([Box(name, entry.shape, (0,) * whole.dim(), whole)])
        return (part.of(whole) for part in parts_of(name, entry.shape))

    def tensors() -> Iterator[Tensor]:
        done = 0
        for name, entry in ours.items():
            report("Writing the weights", done / total)
            yield from parts(name, entry)
            done += entry.bytes

    theirs = {
        part.name: Entry(part.shape, entry.dtype)
        for name, entry in ours.items()
        for part in parts_of(name, entry.shape)
    }
    write_shards(folder, theirs, tensors())


def _training_state(model: StoredModel) -> list[str]:
    return ["the optimizer's state and the position in the data"] * is_checkpoint(model.folder)
