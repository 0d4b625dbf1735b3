"""A frozen Whisper encoder, whose features the codec's first level learns to predict."""

import hashlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.tokenizers.huggingface import download

POOLED = 4
"""Whisper's positions in one frame of codes."""


class Whisper:
    """Its context is cut from 30 seconds to `frames`, which makes short crops that many times cheaper."""

    def __init__(self, name: str, frames: int, device: torch.device, dtype: torch.dtype) -> None:
        if importlib.util.find_spec("transformers") is None:
            raise UserError(
                f"tokenizers.audio.teacher={name} needs transformers. "
                "Run: pip install 'megatron-ernie[transformers]', or set the teacher to null."
            )
        from transformers import AutoConfig, WhisperFeatureExtractor, WhisperModel

        path = Path(name).expanduser()
        folder = path if path.is_dir() else download("teacher", name, ["config.json", "model*.safetensors*"])
        try:
            if (kind := AutoConfig.from_pretrained(folder).model_type) != "whisper":
                raise ValueError(f"it is of the type {kind}")
            self.encoder = WhisperModel.from_pretrained(folder, dtype=torch.float32, use_safetensors=True).encoder
        except (OSError, ValueError, SafetensorError) as error:
            raise UserError(
                f"tokenizers.audio.teacher={name} cannot be read as a Whisper model ({str(error).splitlines()[0]}). "
                "Name one such as openai/whisper-tiny."
            ) from error
        self.fingerprint = hashlib.sha256(
            b"".join(each.detach().numpy() for each in self.encoder.parameters())
        ).hexdigest()
        self.encoder.config.max_source_positions = self.encoder.embed_positions.num_embeddings = frames * POOLED
        self.encoder.requires_grad_(False).eval().to(device, dtype)
        self.extractor = WhisperFeatureExtractor(feature_size=self.encoder.config.num_mel_bins)
        self.width: int = self.encoder.config.d_model

    def hear(self, sounds: Sequence[np.ndarray]) -> Tensor:
        """fp16 [sounds, frames, width] from sounds of `frames` frames."""
        device = self.encoder.device
        with torch.autocast(device.type, enabled=False):
            mel = self.extractor(
                list(sounds), sampling_rate=SAMPLE_RATE, padding="longest", return_tensors="pt", device=str(device)
            ).input_features
            features = self.encoder(mel.to(device, self.encoder.dtype)).last_hidden_state
        return features.float().unflatten(1, (-1, POOLED)).mean(2).half()
