"""The frozen model whose view of a picture the vision tokenizer's features learn."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.tokenizers.vision.alone import as_if_alone
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.teacher import load_teacher

SETTING = "tokenizers.vision.teacher"
MODEL_TYPES = ("dinov2", "dinov2_with_registers")
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CACHE_BYTES = 2**29


class Teacher:
    """It costs far more than a small tokenizer, so what it made of a picture is kept while there is room."""

    def __init__(self, name: str, size: int, job: Job) -> None:
        self.device, self.dtype = job.device, torch.float32 if job.precision == "fp32" else torch.bfloat16
        self.model, self.fingerprint = load_teacher(SETTING, name, "DINOv2", MODEL_TYPES)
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
