"""A frozen Whisper encoder, whose features the codec's first level learns to predict."""

import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.teacher import Teacher

POOLED = 4
"""Whisper's positions in one frame of codes."""


class Whisper(Teacher):
    """Its context is cut from 30 seconds to `frames`, which makes short crops that many times cheaper."""

    setting, family, width_key = "tokenizers.audio.teacher", "Whisper", "d_model"
    model_types = ("whisper",)

    def __init__(self, name: str, frames: int, job: Job) -> None:
        super().__init__(name, job)
        self.frames, self._lock = frames, threading.Lock()

    def load(self) -> None:
        self._encoder = encoder = self._read_model().encoder.to(self.device, self.dtype)
        from transformers import WhisperFeatureExtractor

        encoder.config.max_source_positions = encoder.embed_positions.num_embeddings = self.frames * POOLED
        self._extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)

    def hear(self, sounds: Sequence[np.ndarray]) -> Tensor:
        """fp16 [sounds, frames, width] from sounds of `frames` frames. Threads that call this take turns."""
        device = self.device
        with self._lock, torch.autocast(device.type, enabled=False):
            mel = self._extractor(
                list(sounds), sampling_rate=SAMPLE_RATE, padding="longest", return_tensors="pt", device=str(device)
            ).input_features
            features = self._encoder(mel.to(device, self.dtype)).last_hidden_state
        return features.float().unflatten(1, (-1, POOLED)).mean(2).half()
