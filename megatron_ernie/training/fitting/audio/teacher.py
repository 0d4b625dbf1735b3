"""A frozen Whisper encoder, whose features the codec's first level learns to predict."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.training.fitting.teacher import load_teacher

POOLED = 4
"""Whisper's positions in one frame of codes."""


class Whisper:
    """Its context is cut from 30 seconds to `frames`, which makes short crops that many times cheaper."""

    def __init__(self, name: str, frames: int, device: torch.device, dtype: torch.dtype) -> None:
        model, self.fingerprint = load_teacher("tokenizers.audio.teacher", name, "Whisper", ["whisper"])
        from transformers import WhisperFeatureExtractor

        self.encoder, self._lock = model.encoder.to(device, dtype), threading.Lock()
        self.encoder.config.max_source_positions = self.encoder.embed_positions.num_embeddings = frames * POOLED
        self.extractor = WhisperFeatureExtractor(feature_size=self.encoder.config.num_mel_bins)
        self.width: int = self.encoder.config.d_model

    def hear(self, sounds: Sequence[np.ndarray]) -> Tensor:
        """fp16 [sounds, frames, width] from sounds of `frames` frames. Threads that call this take turns."""
        device = self.encoder.device
        with self._lock, torch.autocast(device.type, enabled=False):
            mel = self.extractor(
                list(sounds), sampling_rate=SAMPLE_RATE, padding="longest", return_tensors="pt", device=str(device)
            ).input_features
            features = self.encoder(mel.to(device, self.encoder.dtype)).last_hidden_state
        return features.float().unflatten(1, (-1, POOLED)).mean(2).half()
