"""The pitch of a spectrum, and the harmonics of a pitch. A pitch is in octaves above `MIDDLE`.

A decoder that is left to itself hedges over the pitch by smoothing the harmonics away, and so it whispers.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.sequence.shapes import SAMPLE_RATE

MIDDLE = 160.0
"""In Hz."""
LOWEST, HIGHEST, CANDIDATES = -1.25, 1.5, 192
HARMONICS = (1, 2, 3, 5, 7, 11, 13)
"""Half the true pitch would explain all even harmonics, and so on, so only primes are counted (as in SWIPE')."""
LOBE, VALLEY = 0.9, 0.1
"""A harmonic's deviation in bins under a Hann window, and the magnitude between two harmonics beside theirs."""


def find_pitch(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """From [..., frequencies]: the pitch [..., 1], and how clear it is, from 0 to 1."""
    with torch.autocast(magnitudes.device.type, enabled=False):
        sieves = _sieves(magnitudes.shape[-1], magnitudes.dtype, magnitudes.device)
        fit, best = (F.normalize(magnitudes.sqrt(), dim=-1) @ sieves).max(-1, keepdim=True)
    return LOWEST + best.to(fit.dtype) * ((HIGHEST - LOWEST) / (CANDIDATES - 1)), (4 * fit - 0.4).clamp(0, 1)


def harmonics(pitch: Tensor, frequencies: int) -> Tensor:
    """[..., frequencies] from [..., 1]: the log magnitudes, around zero, of equally loud harmonics."""
    spacing = _spacing(pitch.clamp(LOWEST, HIGHEST), frequencies)
    number = torch.arange(frequencies, device=pitch.device) / spacing
    distance = number.sub_(number.round().clamp_(min=1)).mul_(spacing / LOBE)
    # The clamp spares a CPU the slow numbers near zero.
    return distance.square_().clamp_(max=50).mul_(-0.5).exp_().add_(VALLEY).div_(VALLEY**0.5).log_()


def _spacing(pitch: Tensor, frequencies: int) -> Tensor:
    """Bins from one harmonic to the next."""
    return pitch.exp2() * (MIDDLE * (frequencies - 1) / (SAMPLE_RATE / 2))


@cache
@torch.inference_mode(False)
def _sieves(frequencies: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[frequencies, CANDIDATES]: a peak at each harmonic of a candidate, between two valleys."""
    candidates = torch.linspace(LOWEST, HIGHEST, CANDIDATES, dtype=torch.float64)
    number = torch.arange(frequencies)[:, None] / _spacing(candidates, frequencies)
    distances = (number[..., None] - torch.tensor(HARMONICS)).abs()
    weights = ((distances < 0.25).double() + (distances < 0.75)).sum(-1) / 2
    sieves = weights * (2 * torch.pi * number).cos() / number.clamp(min=0.25).sqrt()
    return F.normalize(sieves, dim=0).to(device, dtype)
