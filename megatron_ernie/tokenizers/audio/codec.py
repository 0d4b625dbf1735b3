"""The codec as the data and generation use it: any number of sounds of any length, in bounded memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import HOP, AudioShape, audio_frames
from megatron_ernie.tokenizers.audio.layers import SPECTRA_PER_FRAME, SPECTRUM_HOP, SoundEncoder, SpectrumDecoder
from megatron_ernie.tokenizers.audio.quantiser import ResidualQuantiser
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.audio.spectra import OVERLAP, refine_phases, spectrogram, synthesise
from megatron_ernie.tokenizers.encoder import Encoder
from megatron_ernie.tokenizers.network import Network

CHUNK_FRAMES = 384
"""How many frames are worked on at a time, besides those that they depend on."""


class Chunk(NamedTuple):
    """The frames `kept` of a sound follow from its frames `read`."""

    kept: slice
    read: slice

    @property
    def length(self) -> int:
        return self.read.stop - self.read.start

    @property
    def inner(self) -> slice:
        """Where `kept` lies in `read`."""
        return slice(self.kept.start - self.read.start, self.kept.stop - self.read.start)


def _chunks(frames: int, reach: int) -> Iterator[Chunk]:
    for start in range(0, frames, CHUNK_FRAMES):
        stop = min(start + CHUNK_FRAMES, frames)
        yield Chunk(slice(start, stop), slice(max(0, start - reach), min(stop + reach, frames)))


class AudioCodec(Network[AudioArchitecture], Encoder):
    kind = "audio-codec"
    in_run = "tokenizers/audio"
    settings_class = AudioArchitecture

    def __init__(self, settings: AudioArchitecture) -> None:
        super().__init__(settings)
        self.shape = AudioShape(levels=settings.levels, codebook_size=settings.codebook_size)
        self.encoder = SoundEncoder(settings.width, settings.layers)
        self.quantiser = ResidualQuantiser(settings.width, settings.levels, settings.codebook_size, settings.code_width)
        self.decoder = SpectrumDecoder(settings.width, settings.layers)

    @torch.inference_mode()
    def encode(self, items: Sequence[np.ndarray]) -> list[np.ndarray]:
        """int16 [audio_frames(samples), levels] for each fp32 [samples] at 16 kHz.

        The order of a sum depends on the batch, the threads and the device. In fp32 that would change a code now and
        then, so this computes in fp64, where the rounding is 500 million times finer.
        """
        results = [np.empty((audio_frames(len(sound)), self.shape.levels), np.int16) for sound in items]
        waiting: list[tuple[np.ndarray, np.ndarray, Chunk]] = []
        frames = 0
        for sound, codes in zip(items, results, strict=True):
            if sound.ndim != 1 or sound.dtype.kind != "f":
                raise UserError(f"the codec takes mono sound as floats, not {sound.dtype} {list(sound.shape)}.")
            for chunk in _chunks(len(codes), self.encoder.reach):
                if waiting and frames + chunk.length > CHUNK_FRAMES:
                    self._encode_together(waiting)
                    waiting, frames = [], 0
                waiting.append((sound, codes, chunk))
                frames += chunk.length + 1
        if waiting:
            self._encode_together(waiting)
        return results

    def _encode_together(self, work: Sequence[tuple[np.ndarray, np.ndarray, Chunk]]) -> None:
        """Fill in a chunk of each sound's codes. They go through as one row, with a frame of padding after each."""
        starts = np.cumsum([0, *(chunk.length + 1 for _, _, chunk in work)])
        row, present = np.zeros(starts[-1] * HOP), np.ones((starts[-1], 1))
        present[starts[1:] - 1] = 0
        for start, (sound, _, chunk) in zip(starts, work, strict=False):
            samples = sound[chunk.read.start * HOP : chunk.read.stop * HOP]
            row[start * HOP :][: len(samples)] = samples
        if not np.isfinite(row).all():
            raise UserError("the sound has samples that are not finite numbers. Save it again as 16-bit audio.")
        joined, mask = (torch.from_numpy(array)[None].to(self.device) for array in (row, present))
        latent = self.encoder(spectrogram(joined, SPECTRUM_HOP), mask)
        found = self.quantiser(latent[0]).codes.cpu().numpy()
        for start, (_, codes, chunk) in zip(starts, work, strict=False):
            codes[chunk.kept] = found[start:][chunk.inner]

    @torch.inference_mode()
    def decode(self, codes: np.ndarray | torch.Tensor) -> np.ndarray:
        """fp32 [frames x HOP] between -1 and 1, from integers [frames, levels], or from the first levels alone."""
        codes = codes.cpu().numpy() if isinstance(codes, torch.Tensor) else codes
        levels, size, iterations = self.shape.levels, self.shape.codebook_size, self.settings.phase_iterations
        if codes.ndim != 2 or not 1 <= codes.shape[1] <= levels or not np.isin(codes, np.arange(size)).all():
            raise UserError(f"this codec decodes [frames, 1 to {levels} levels] of codes from 0 to {size - 1}.")
        sound = np.empty((len(codes), HOP), np.float32)
        reach = self.decoder.reach + (iterations + 1) * (OVERLAP - 1)
        for chunk in _chunks(len(codes), -(-reach // SPECTRA_PER_FRAME)):
            entries = self.quantiser.look_up(torch.tensor(codes[None, chunk.read], device=self.device).long())
            latent = self.quantiser.spread(entries).sum(-2)
            magnitudes, phases, _ = self.decoder(latent, torch.ones_like(latent[..., :1]))
            frames = synthesise(refine_phases(magnitudes, phases, iterations)).view(-1, HOP)
            sound[chunk.kept] = frames[chunk.inner].clamp(-1, 1).cpu().numpy()
        return sound.reshape(-1)
