"""The frozen model whose view of a picture the vision tokenizer's features learn."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.huggingface import download
from megatron_ernie.tokenizers.vision.alone import as_if_alone
from megatron_ernie.training.job import Job

SETTING = "tokenizers.vision.teacher"
MODEL_TYPES = ("dinov2", "dinov2_with_registers")
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CACHE_BYTES = 2**29


class Teacher:
    """It costs far more than a small tokenizer, so what it made of a picture is kept while there is room."""

    def __init__(self, name: str, size: int, job: Job) -> None:
        self.device, self.dtype = job.device, torch.float32 if job.precision == "fp32" else torch.bfloat16
        self.model = _load(name)
        self.fingerprint = hashlib.sha256(b"".join(weight.numpy() for weight in self.model.parameters())).hexdigest()
        self.model.to(self.device, self.dtype)
        self.width: int = self.model.config.hidden_size
        self._patches = max(1, round(size / self.model.config.patch_size))
        self._mean, self._deviation = (255 * torch.tensor(each, device=self.device) for each in (MEAN, DEVIATION))
        self._cache: dict[bytes, Tensor] = {}
        self._room = CACHE_BYTES

    def __call__(self, pictures: Sequence[np.ndarray]) -> Tensor:
        """uint8 [H, W, 3] each -> [pictures, side, side, width]: each patch's token plus the whole picture's."""
        keys = [hashlib.sha256(b"%d " % len(picture) + picture.tobytes()).digest() for picture in pictures]
        unseen = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in self._cache}
        # Which pictures are in the cache differs after resuming, and must not change the others' results.
        seen = dict(zip(unseen, as_if_alone(self._look, list(unseen.values()), self.device), strict=True))
        for key, tokens in seen.items():
            if tokens.nbytes <= self._room:
                self._cache[key], self._room = tokens.clone(), self._room - tokens.nbytes
        return torch.stack([seen[key] if key in seen else self._cache[key] for key in keys])

    def _look(self, pixels: Tensor) -> Tensor:
        side = self._patches * self.model.config.patch_size
        with torch.autocast(self.device.type, enabled=False):
            scaled = ((pixels - self._mean) / self._deviation).permute(0, 3, 1, 2)
            resized = F.interpolate(scaled, (side, side), mode="bicubic", antialias=True)
            tokens = self.model(pixel_values=resized.to(self.dtype)).last_hidden_state
            return (tokens[:, -(self._patches**2) :] + tokens[:, :1]).unflatten(1, (self._patches, -1))


def _load(name: str) -> Any:
    try:
        from transformers import AutoConfig, AutoModel
    except ImportError as error:
        raise UserError(
            f"{SETTING}={name} needs transformers. Run pip install 'megatron-ernie[transformers]', or set it to null."
        ) from error
    if not (folder := Path(name).expanduser()).is_dir():
        folder = download("teacher", name, ["config.json", "model*.safetensors*"])
    try:
        if (kind := AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type) not in MODEL_TYPES:
            raise UserError(f"{SETTING}={name} is a {kind} model. Name a DINOv2 model, or null.")
        return AutoModel.from_pretrained(folder, dtype=torch.float32, use_safetensors=True).requires_grad_(False).eval()
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{SETTING}={name} cannot be read ({cause}). Name a whole DINOv2 model, or null.") from error
