"""The codec's encoder and decoder: convolutions over time, each of which looks one step to either side.

`present` is [batch, frames, 1]: 1 for a frame of sound and 0 for padding. A sound's result does not depend on what
lies beyond a frame of padding. The layers compute in the type of their input.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.sequence.shapes import HOP
from megatron_ernie.tokenizers.audio.pitch import find_pitch, harmonics
from megatron_ernie.tokenizers.audio.spectra import log_mel

SPECTRA_PER_FRAME = 8
SPECTRUM_HOP = HOP // SPECTRA_PER_FRAME
FREQUENCIES = 2 * SPECTRUM_HOP + 1
MEL_BANDS = 80
TYPICAL_LOUDNESS, LOUDNESS_SPREAD = -5.0, 2.0
PITCH_GAIN = 4.0
"""Lets the one input of pitch be heard beside the mel bands."""
MAX_LOUDNESS = 3.5
"""A little over the logarithm of the largest magnitude that samples between -1 and 1 can have."""


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


def normalise(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = Linear(3 * width, width)
        self.out = Linear(width, width)

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        padded = F.pad(normalise(x) * present.to(x.dtype), (0, 0, 1, 1))
        neighbours = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
        return x + self.out(F.silu(self.mix(neighbours)))


class Stack(nn.ModuleList):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__(Block(width) for _ in range(layers))

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        for block in self:
            x = block(x, present)
        return normalise(x)


class SoundEncoder(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = Linear(SPECTRA_PER_FRAME * (MEL_BANDS + 2), width)
        self.blocks = Stack(width, layers)
        self.reach = layers + 1
        """How many frames to either side a frame's result depends on. The windows overhang into one."""

    def forward(self, magnitudes: Tensor, present: Tensor) -> Tensor:
        """[batch, frames, width] from [batch, frames x SPECTRA_PER_FRAME, FREQUENCIES]."""
        mel = (log_mel(magnitudes, MEL_BANDS) - TYPICAL_LOUDNESS) / LOUDNESS_SPREAD
        pitch, clarity = find_pitch(magnitudes)
        features = torch.cat([mel, PITCH_GAIN * pitch * clarity, clarity], -1)
        return self.blocks(self.embed(features.reshape(len(mel), -1, self.embed.in_features)), present)


class Decoded(NamedTuple):
    """Each is fp32 [batch, frames x SPECTRA_PER_FRAME, FREQUENCIES], but for the pitch, which is one number."""

    magnitudes: Tensor
    phases: Tensor
    pitch: Tensor


class SpectrumDecoder(nn.Module):
    """A log spectrum is an outline, plus the harmonics of the pitch to a depth that varies with the frequency."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.frame_blocks = Stack(width, layers)
        self.split = Linear(width, SPECTRA_PER_FRAME * (width // 2))
        self.spectrum_blocks = Stack(width // 2, layers)
        self.to_outline = Linear(width // 2, FREQUENCIES)
        self.to_depth = Linear(width // 2, FREQUENCIES)
        self.to_pitch = Linear(width // 2, 1)
        self.to_phase = Linear(width // 2, FREQUENCIES)
        self.reach = (SPECTRA_PER_FRAME + 1) * layers
        """In spectra."""

    def forward(self, latent: Tensor, present: Tensor, true_pitch: Tensor | None = None) -> Decoded:
        """In training, the harmonics lie at the `true_pitch`, so that a slight miss does not teach it to avoid them."""
        x = self.split(self.frame_blocks(latent, present)).reshape(len(latent), -1, self.to_phase.in_features)
        present = present.repeat_interleave(SPECTRA_PER_FRAME, 1)
        x = self.spectrum_blocks(x, present)
        pitch = self.to_pitch(x).float() / PITCH_GAIN
        comb = harmonics(pitch.detach() if true_pitch is None else true_pitch, FREQUENCIES)
        loudness = self.to_outline(x).float().addcmul(self.to_depth(x).float(), comb) + TYPICAL_LOUDNESS
        return Decoded(loudness.clamp(max=MAX_LOUDNESS).exp() * present, self.to_phase(x).float() * torch.pi, pitch)
