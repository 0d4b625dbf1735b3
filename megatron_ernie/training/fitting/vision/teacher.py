"""The frozen model whose view of a picture the vision tokenizer's features learn."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.tokenizers.vision.alone import as_if_alone
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.teacher import Teacher

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CACHE_BYTES = 2**29


class Dinov2(Teacher):
    """It costs far more than a small tokenizer, so what it made of a picture is kept while there is room."""

    setting, family, width_key = "tokenizers.vision.teacher", "DINOv2", "hidden_size"
    model_types = ("dinov2", "dinov2_with_registers")

    def __init__(self, name: str, size: int, job: Job) -> None:
        super().__init__(name, job)
        self._size = size
        self._model: Any = None
        self._mean, self._deviation = (255 * torch.tensor(each, device=self.device) for each in (MEAN, DEVIATION))
        self._cache: dict[bytes, Tensor] = {}
        self._room = CACHE_BYTES

    def load(self) -> None:
        if self._model is None:
            self._model = self._read_model().to(self.device, self.dtype)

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
        patch = self._model.config.patch_size
        patches = max(1, round(self._size / patch))
        with torch.autocast(self.device.type, enabled=False):
            scaled = ((pixels - self._mean) / self._deviation).permute(0, 3, 1, 2)
            resized = F.interpolate(scaled, patches * patch, mode="bicubic", antialias=True)
            tokens = self._model(pixel_values=resized.to(self.dtype)).last_hidden_state
            return (tokens[:, -(patches**2) :] + tokens[:, :1]).unflatten(1, (patches, -1))
