"""The frozen model that a tokenizer learns from."""

import hashlib
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError

from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json, user_path
from megatron_ernie.tokenizers.huggingface import download
from megatron_ernie.training.fitting.job import Job

CONFIG, WEIGHTS = "config.json", "model*.safetensors"


class Teacher:
    """Its `width` and `fingerprint` come from its files, so a training that has finished needs no transformers."""

    setting: ClassVar[str]
    family: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    width_key: ClassVar[str]
    """In its config."""

    def __init__(self, name: str, job: Job) -> None:
        """`name` is a hub name or a folder."""
        self.name, self.device, self.dtype = name, job.device, job.dtype
        local = user_path(name)
        self.folder = local if local.is_dir() else download("teacher", name, [CONFIG, f"{WEIGHTS}*"])
        if not (self.folder / CONFIG).is_file():
            raise self._unreadable(f"it has no {CONFIG}")
        config = read_json(self.folder / CONFIG)
        if (kind := config.get("model_type")) not in self.model_types:
            raise UserError(f"{self.setting}={name} is a {kind} model. Name a {self.family} model, or null.")
        if not isinstance(width := config.get(self.width_key), int):
            raise self._unreadable(f"its {CONFIG} gives no {self.width_key}")
        self.width, self.fingerprint = width, self._hash_weights()

    def _hash_weights(self) -> str:
        if not (files := sorted(self.folder.glob(WEIGHTS))):
            raise self._unreadable("it has no weights as safetensors")
        hasher = hashlib.sha256()
        try:
            for file in files:
                with file.open("rb") as opened:
                    hasher.update(hashlib.file_digest(opened, "sha256").digest())
        except OSError as error:
            raise self._unreadable(str(error)) from error
        return hasher.hexdigest()

    def _read_model(self) -> Any:
        """Frozen, in fp32 on the CPU."""
        try:
            from transformers import AutoModel
        except ImportError as error:
            raise UserError(
                f"{self.setting}={self.name} needs transformers. "
                "Run pip install 'megatron-ernie[transformers]', or set it to null."
            ) from error
        try:
            model = AutoModel.from_pretrained(
                self.folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise self._unreadable(str(error).partition("\n")[0]) from error
        return model.requires_grad_(False).eval()

    def _unreadable(self, cause: str) -> UserError:
        return UserError(
            f"{self.setting}={self.name} cannot be read ({cause}). Name a whole {self.family} model, or null."
        )
