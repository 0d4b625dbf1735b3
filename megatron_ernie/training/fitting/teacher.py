"""Loading the frozen model that a tokenizer learns from."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.huggingface import download


def load_teacher(setting: str, name: str, family: str, model_types: Collection[str]) -> tuple[Any, str]:
    """The model, in fp32 on the CPU, and a hash of its weights. `name` is a hub name or a folder."""
    try:
        from transformers import AutoConfig, AutoModel
    except ImportError as error:
        raise UserError(
            f"{setting}={name} needs transformers. Run pip install 'megatron-ernie[transformers]', or set it to null."
        ) from error
    if not (folder := Path(name).expanduser()).is_dir():
        folder = download("teacher", name, ["config.json", "model*.safetensors*"])
    try:
        if (kind := AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type) not in model_types:
            raise UserError(f"{setting}={name} is a {kind} model. Name a {family} model, or null.")
        model = AutoModel.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{setting}={name} cannot be read ({cause}). Name a whole {family} model, or null.") from error
    hasher = hashlib.sha256()
    for weight in model.requires_grad_(False).eval().parameters():
        hasher.update(weight.numpy())
    return model, hasher.hexdigest()
