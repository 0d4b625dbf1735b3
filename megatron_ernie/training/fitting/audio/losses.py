"""What a step of the codec's training computes, and what its validation measures."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.layers import MEL_BANDS, SPECTRUM_HOP
from megatron_ernie.tokenizers.audio.pitch import find_pitch
from megatron_ernie.tokenizers.audio.quantiser import Quantised
from megatron_ernie.tokenizers.audio.settings import AudioCodecSettings
from megatron_ernie.tokenizers.audio.spectra import FLOOR, log_mel, refine_phases, spectrogram, synthesise
from megatron_ernie.training.fitting.audio.crops import Crop
from megatron_ernie.training.fitting.audio.discriminator import Discriminators, frame_mean, mel_error, resolve
from megatron_ernie.training.fitting.audio.teacher import Whisper
from megatron_ernie.training.fitting.job import Item, Step

COMMITMENT_WEIGHT = 0.25
PEAK_WEIGHT = 2.0
PITCH_WEIGHT = 2.0
COLOURS, COLOUR_DEPTH = 4, 0.2
"""A random filter's log gain is a sum of that many slow waves over the frequencies, each with this deviation."""
SPARE_NOISE = 0.02
"""Keeps apart two codes that are restarted from one frame."""


class Distillation(nn.Module):
    """Predicts the teacher's features from the first level."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, teacher: Whisper, code_width: int) -> None:
        super().__init__()
        self.teacher = teacher
        self.projection = nn.Linear(code_width, teacher.width)
        self.register_buffer("mean", torch.zeros(teacher.frames, teacher.width))
        self.register_buffer("deviation", torch.ones(()))

    def calibrate(self, examples: Sequence[Crop]) -> None:
        """Much of a feature says only where in the context it lies, which no code can know."""
        features = self._features(examples).float()
        mean = features.mean(0)
        self.mean.copy_(mean)
        self.deviation.copy_((features - mean).std().clamp(min=1e-2))

    def forward(self, entries: Tensor, crops: Sequence[Crop]) -> Tensor:
        """The squared errors [batch, frames, the teacher's width]."""
        target = (self._features(crops).to(entries.device) - self.mean) / self.deviation
        return (self.projection(entries).float() - target).square()

    def _features(self, crops: Sequence[Crop]) -> Tensor:
        if crops[0].heard.size:
            return torch.from_numpy(np.stack([crop.heard for crop in crops]))
        return self.teacher.hear([crop.sound for crop in crops])


class CodecTraining(nn.Module):
    """The codec, with the weights that only its training needs."""

    def __init__(self, settings: AudioCodecSettings, codec: AudioCodec, distillation: Distillation | None) -> None:
        super().__init__()
        self.settings, self.codec, self.distillation = settings, codec, distillation

    def losses(self, step: Step[Crop], discriminators: Discriminators | None) -> Iterator[dict[str, Tensor]]:
        """Each crop's losses. This also moves the codebooks."""
        settings, codec, crops = self.settings, self.codec, [item.data for item in step.items]
        sound, present = _stack(step)
        sound = _recolour(sound, step.stack(item.random.standard_normal(COLOURS, np.float32) for item in step.items))
        real = spectrogram(sound, SPECTRUM_HOP)
        quantised = codec.quantiser(codec.encoder(real, present))
        kept = step.stack(self._kept_levels(item) for item in step.items)
        latent = (codec.quantiser.spread(quantised.entries) * kept[:, None, :, None]).sum(-2)
        pitch, clarity = find_pitch(real)
        magnitudes, phases, guess = codec.decoder(latent, present, pitch)

        commitment = frame_mean((quantised.queries - quantised.entries.detach()).square().sum(-1), present)
        terms = {"magnitude": _magnitude_error(magnitudes, real, present), "commitment": commitment}
        terms["pitch"] = frame_mean((guess - pitch).abs() * clarity, present)
        loss = terms["magnitude"] + COMMITMENT_WEIGHT * commitment + PITCH_WEIGHT * terms["pitch"]
        if self.distillation is not None:
            first_level = quantised.entries[:, :, 0] * codec.quantiser.radius
            terms["teacher"] = frame_mean(self.distillation(first_level, crops), present)
            loss = loss + settings.teacher_weight * terms["teacher"]
        if step.number > settings.steps * (1 - settings.waveform_share):
            made = resolve(synthesise(torch.complex(magnitudes * phases.cos(), magnitudes * phases.sin())))
            target = resolve(sound)
            terms["mel"] = mel_error(made, target, present)
            loss = loss + terms["mel"]
            if discriminators is not None:
                terms["gan"], terms["discriminator"] = discriminators(made, target, present)
                loss = loss + settings.gan_weight * terms["gan"]
        self._move_codebooks(step, quantised, present)
        yield {"loss": loss, **terms}

    def _kept_levels(self, item: Item[Crop]) -> np.ndarray:
        levels = self.settings.levels
        dropped = item.random.integers(levels) if item.random.random() < self.settings.level_dropout else 0
        return np.arange(levels) < levels - dropped

    @torch.no_grad()
    def _move_codebooks(self, step: Step[Crop], quantised: Quantised, present: Tensor) -> None:
        quantiser, device = self.codec.quantiser, present.device
        levels, size, code_width = shape = quantiser.codebooks.shape
        # Each code has a spare: a frame of the whole step, which the rank that has it contributes.
        place, rank = np.divmod(step.random.integers(step.count, size=(levels, size)), step.job.world.size)
        mine = rank == step.job.world.rank
        lengths = np.array([item.data.present.sum() for item in step.items])[place * mine]
        frame = (step.random.random((levels, size)) * lengths).astype(np.int64)
        row, column, owned = step.stack([place * mine, frame, mine])
        spares = quantised.queries[row, column, torch.arange(levels, device=device)[:, None]] * owned[..., None]
        spares, tally = step.sum(torch.cat([spares, quantiser.tally(quantised, present)], -1)).split(
            [code_width, code_width + 1], -1
        )
        noise = step.stack(step.random.standard_normal(shape, np.float32))
        quantiser.follow(tally, spares + SPARE_NOISE * noise)


class Validation:
    """For each level, the mel error of the sound decoded from the levels up to it, and the share of its codes seen."""

    def __init__(self, codec: AudioCodec, items: int) -> None:
        self.codec, self.items, self.done = codec, items, 0
        self.counts = torch.zeros(())

    def __call__(self, step: Step[Crop]) -> Iterator[dict[str, Tensor]]:
        codec, (sound, present) = self.codec, _stack(step)
        quantised = codec.quantiser(codec.encoder(spectrogram(sound, SPECTRUM_HOP), present))
        target = resolve(sound)
        for level, latent in enumerate(codec.quantiser.spread(quantised.entries).cumsum(-2).unbind(-2), 1):
            magnitudes, phases, _ = codec.decoder(latent, present)
            made = synthesise(refine_phases(magnitudes, phases, codec.settings.phase_iterations))
            yield {f"spectral_error/{level}": mel_error(resolve(made), target, present)}
        self.counts = self.counts + step.sum(codec.quantiser.tally(quantised, present)[..., -1])
        self.done += step.count
        if self.done == self.items:
            # It is one figure for all items, and what is yielded is divided by their number.
            used = (self.counts > 0).float().mean(1) * self.items * step.job.world.leads
            yield {f"codebook_use/{level}": share for level, share in enumerate(used, 1)}
            self.counts, self.done = torch.zeros(()), 0


def _stack(step: Step[Crop]) -> tuple[Tensor, Tensor]:
    return step.stack(item.data.sound for item in step.items), step.stack(item.data.present for item in step.items)


def _recolour(sound: Tensor, amounts: Tensor) -> Tensor:
    """As through another microphone. The teacher hears the original, so the first level learns to ignore the change."""
    spectrum = torch.fft.rfft(sound)
    place = torch.linspace(0, 1, spectrum.shape[-1], device=sound.device).sqrt()
    waves = (torch.pi * place * torch.arange(1, COLOURS + 1, device=sound.device)[:, None]).cos()
    return torch.fft.irfft(spectrum * (COLOUR_DEPTH * (amounts[..., None] * waves).sum(1)).exp())


def _magnitude_error(made: Tensor, real: Tensor, present: Tensor) -> Tensor:
    """Logarithms weigh all bins alike. The last term favours the loud ones, where the harmonics of the voice lie."""
    bands = frame_mean((log_mel(made, MEL_BANDS) - log_mel(real, MEL_BANDS)).abs(), present)
    made, real = made + FLOOR, real + FLOOR
    bins = frame_mean((made.log() - real.log()).abs(), present)
    peaks = frame_mean(F.mse_loss(made.sqrt(), real.sqrt(), reduction="none"), present)
    return (bins + bands) / 2 + PEAK_WEIGHT * peaks / (frame_mean(real, present) + 10 * FLOOR)
