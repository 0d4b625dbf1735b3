"""The losses that compare two sounds at several resolutions: by their mel spectra, and by learnt discriminators."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.sequence.shapes import HOP
from megatron_ernie.tokenizers.audio.layers import LOUDNESS_SPREAD, TYPICAL_LOUDNESS, Stack
from megatron_ernie.tokenizers.audio.spectra import log_mel, loudness, spectrogram

RESOLUTIONS = {32: 16, 128: 64, 320: 128}
"""Mel bands by hop. The windows last 8, 32 and 80 ms."""
PATCH = HOP // 2
"""Samples under one verdict of a discriminator."""
FEATURE_WEIGHT = 2.0


def resolve(sound: Tensor) -> list[Tensor]:
    """The magnitudes of [batch, samples] at each resolution."""
    return [spectrogram(sound, hop) for hop in RESOLUTIONS]


def frame_mean(values: Tensor, present: Tensor) -> Tensor:
    """[batch]: the mean of [batch, time, ...], at any rate of time, over the frames that are `present`."""
    means = values.reshape(*present.shape[:2], -1).float().mean(-1, keepdim=True)
    return (means * present).sum((1, 2)) / present.sum((1, 2))


def mel_error(made: Sequence[Tensor], real: Sequence[Tensor], present: Tensor) -> Tensor:
    """[batch]: the mean distance between the log mel spectra of two results of `resolve`."""
    pairs = zip(made, real, RESOLUTIONS.values(), strict=True)
    errors = [frame_mean((log_mel(one, bands) - log_mel(other, bands)).abs(), present) for one, other, bands in pairs]
    return sum(errors[1:], errors[0]) / len(errors)


class Discriminator(nn.Module):
    def __init__(self, hop: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(PATCH // hop * (2 * hop + 1), width)
        self.blocks = Stack(width, layers)
        self.verdict = nn.Linear(width, 1)

    def forward(self, magnitudes: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Each patch's features, and a score that is high for real sound."""
        patches = loudness(magnitudes).reshape(len(magnitudes), -1, self.embed.in_features)
        embedded = self.embed((patches - TYPICAL_LOUDNESS) / LOUDNESS_SPREAD)
        features = self.blocks(embedded, present.repeat_interleave(HOP // PATCH, 1))
        return features.float(), self.verdict(features).float()


class Discriminators(nn.ModuleList):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__(Discriminator(hop, width, layers) for hop in RESOLUTIONS)

    def forward(self, made: Sequence[Tensor], real: Sequence[Tensor], present: Tensor) -> tuple[Tensor, Tensor]:
        """[batch] each: the codec's loss, which includes matching the features, and the discriminators' own."""
        fooling = judging = present.new_zeros(len(present))
        for discriminator, one, other in zip(self, made, real, strict=True):
            made_features, made_score = discriminator(one, present)
            real_features, real_score = discriminator(other, present)
            matching = frame_mean((made_features - real_features.detach()).abs(), present)
            fooling = fooling + frame_mean(F.relu(1 - made_score), present) + FEATURE_WEIGHT * matching
            judging = judging + frame_mean(F.relu(1 + made_score) + F.relu(1 - real_score), present)
        return fooling / len(self), judging / len(self)
