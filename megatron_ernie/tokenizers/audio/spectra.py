"""Short-time spectra, the mel scale, and the way back to samples.

Spectrum i is centred on the middle of hop i, so that a sound of n hops has n spectra and a piece of it has the same.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.sequence.shapes import SAMPLE_RATE

OVERLAP = 4
"""Hops in one window."""
FLOOR = 1e-4
"""Magnitudes well under this, which is noise at -80 dB, all count as silence."""
MOMENTUM = 0.9


def analyse(sound: Tensor, hop: int) -> Tensor:
    """Complex [..., samples / hop, 2 hop + 1] from [..., samples]. White noise has its deviation as magnitude."""
    overhang = hop * (OVERLAP - 1) // 2
    windows = F.pad(sound, (overhang, overhang)).unfold(-1, hop * OVERLAP, hop)
    return torch.fft.rfft(windows * _window(hop, sound.dtype, sound.device))


def synthesise(spectra: Tensor) -> Tensor:
    """The sound [..., samples] whose spectra are nearest to these."""
    windows = torch.fft.irfft(spectra)
    window = _window(windows.shape[-1] // OVERLAP, windows.dtype, windows.device)
    return _overlap_add(windows.mul_(window)) / _overlap_add(window.square().expand(windows.shape[-2:]))


def refine_phases(magnitudes: Tensor, phases: Tensor, iterations: int) -> Tensor:
    """Spectra with these magnitudes, whose phases move toward those of a real sound: the fast Griffin-Lim method.

    Each iteration looks `OVERLAP - 1` spectra further to each side.
    """
    spectra = torch.polar(magnitudes, phases)
    previous = torch.zeros_like(spectra)
    for _ in range(iterations):
        possible = analyse(synthesise(spectra), (spectra.shape[-1] - 1) // 2)
        ahead = possible.sub(previous, alpha=MOMENTUM / (1 + MOMENTUM))
        spectra, previous = ahead.mul_(magnitudes / _magnitude(ahead)), possible
    return spectra


def spectrogram(sound: Tensor, hop: int) -> Tensor:
    """The magnitudes of what `analyse` gives."""
    return _Magnitudes.apply(sound, hop)


def _magnitude(spectra: Tensor) -> Tensor:
    """Unlike `abs`, this is never zero, and it is several times faster on a CPU."""
    return spectra.real.square().addcmul_(spectra.imag, spectra.imag).add_((FLOOR / 100) ** 2).sqrt_()


class _Magnitudes(torch.autograd.Function):
    """Autograd would go back through a complex transform of twice the size, which doubles a step's time on a CPU."""

    @staticmethod
    def forward(context: Any, sound: Tensor, hop: int) -> Tensor:
        spectra = analyse(sound, hop)
        magnitudes = _magnitude(spectra)
        context.save_for_backward(spectra, magnitudes)
        return magnitudes

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        spectra, magnitudes = context.saved_tensors
        hop, scale = (spectra.shape[-1] - 1) // 2, gradient / magnitudes
        scale[..., 1:-1] /= 2  # The inverse transform counts these frequencies twice.
        windows = torch.fft.irfft(spectra * scale, norm="forward")
        return _overlap_add(windows * _window(hop, windows.dtype, windows.device)), None


def loudness(magnitudes: Tensor) -> Tensor:
    """The natural logarithm, levelling off at `FLOOR`."""
    return (magnitudes + FLOOR).log()


def log_mel(magnitudes: Tensor, bands: int) -> Tensor:
    """[..., bands] from [..., frequencies]."""
    with torch.autocast(magnitudes.device.type, enabled=False):
        return loudness(magnitudes @ _mel_filters(magnitudes.shape[-1], bands, magnitudes.dtype, magnitudes.device))


def _overlap_add(windows: Tensor) -> Tensor:
    first, *others = windows.unflatten(-1, (OVERLAP, -1)).unbind(-2)
    hops = F.pad(first, (0, 0, 0, OVERLAP - 1))
    for index, part in enumerate(others, 1):
        hops.narrow(-2, index, part.shape[-2]).add_(part)
    overhang = first.shape[-1] * (OVERLAP - 1) // 2
    return hops.flatten(-2)[..., overhang:-overhang]


@cache
@torch.inference_mode(False)  # A tensor that was first made for inference could never be used in training.
def _window(hop: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return F.normalize(torch.hann_window(hop * OVERLAP, dtype=torch.float64), dim=0).to(device, dtype)


@cache
@torch.inference_mode(False)
def _mel_filters(frequencies: int, bands: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[frequencies, bands]: triangles that are evenly spaced in mel, and each sum to one."""
    mel = (torch.linspace(0, SAMPLE_RATE / 2, frequencies, dtype=torch.float64) / 700).log1p()
    position = mel * (bands + 1) / math.log1p(SAMPLE_RATE / 2 / 700)
    triangles = (1 - (position[:, None] - torch.arange(1, bands + 1)).abs()).clamp(min=0)
    return F.normalize(triangles, p=1, dim=0).to(device, dtype)
