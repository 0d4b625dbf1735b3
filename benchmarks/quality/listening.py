"""What the speech benchmark hears in a sound: the word, the pitch and the colour of the voice."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from megatron_ernie.parallel.device import choose_device, choose_precision
from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.tokenizers.audio.spectra import log_mel, spectrogram

STEP, BANDS, TIMES, CEPSTRA = 160, 40, 16, 13
LOUD, AUDIBLE = 3.0, 6.0
"""Below a sound's peak, in natural logarithms of magnitude."""
PITCHES = (60, 400)
PITCH_WINDOW = 640


def _loud_part(sound: np.ndarray) -> np.ndarray:
    """[time, BANDS]: the log mel spectrum from the first loud moment to the last, whatever the gain."""
    mel = log_mel(spectrogram(torch.from_numpy(np.pad(sound, (0, STEP))), STEP), BANDS).numpy()
    loud = np.flatnonzero(mel.max(1) > mel.max() - LOUD)
    return (mel[loud[0] : loud[-1] + 1] - mel.max()).clip(min=-AUDIBLE)


def _stretched(values: np.ndarray, times: int) -> np.ndarray:
    """[times, channels] from [any time, channels]."""
    return F.adaptive_avg_pool1d(torch.from_numpy(values.T), times).numpy().T


def word_features(sounds: Sequence[np.ndarray]) -> np.ndarray:
    """[sounds, features]: the spectrum's outline over time, with less weight on its mean, which is mostly voice."""
    cosines = np.cos(np.pi / BANDS * np.outer(np.arange(BANDS) + 0.5, np.arange(CEPSTRA)))
    cepstra = np.stack([_stretched(_loud_part(sound), TIMES) for sound in sounds]) @ cosines
    cepstra *= np.sqrt(1 + np.arange(CEPSTRA))
    return (cepstra - cepstra.mean(1, keepdims=True) / 2).reshape(len(sounds), -1)


def spectra(sounds: Sequence[np.ndarray]) -> np.ndarray:
    """[sounds, TIMES, BANDS], which changes little with speed, gain and silence."""
    return np.stack([_stretched(_loud_part(sound), TIMES) for sound in sounds])


def code_features(codes: Sequence[np.ndarray], size: int) -> np.ndarray:
    """[sounds, features]: how often each first-level code comes in the beginning, the middle and the end."""
    return np.stack([_stretched(np.eye(size, dtype=np.float32)[each[:, 0]], 3).ravel() for each in codes]) ** 0.5


def pitch(sound: np.ndarray) -> float:
    """In semitones over 1 Hz: the median over the loud and periodic moments, by the YIN method. NaN without any."""
    shortest, longest = SAMPLE_RATE // PITCHES[1], SAMPLE_RATE // PITCHES[0]
    padded = np.pad(sound.astype(np.float64), (0, PITCH_WINDOW + longest))
    spans = np.lib.stride_tricks.sliding_window_view(padded, PITCH_WINDOW + longest)[::STEP]
    energy = np.square(spans[:, :PITCH_WINDOW]).sum(1)
    periods = []
    for span in spans[energy > energy.max() / 10]:
        sums = np.append(0, np.square(span).cumsum())
        energies = sums[PITCH_WINDOW:] - sums[:-PITCH_WINDOW]
        difference = (energies[0] + energies - 2 * np.correlate(span, span[:PITCH_WINDOW]))[1:]
        relative = (difference * np.arange(1, longest + 1) / difference.cumsum().clip(min=1e-12))[shortest - 1 :]
        if relative.min() < 0.4:
            # Multiples of the period fit as well as it does, so the first good one is taken.
            first = int(np.argmax(relative < relative.min() + 0.1))
            periods.append(shortest + first + relative[first : first + shortest // 2].argmin())
    return float(12 * np.log2(SAMPLE_RATE / np.median(periods))) if periods else float("nan")


def plain(text: str) -> str:
    """Without case and punctuation."""
    return " ".join(re.findall(r"\w+", text.casefold()))


class Transcriber:
    """Whisper as it is normally used, with its whole context and free to write anything."""

    def __init__(self, name: str) -> None:
        from transformers import logging, pipeline

        logging.set_verbosity_error()  # It warns of its own defaults for every batch.
        device = choose_device("auto")
        dtype = torch.bfloat16 if choose_precision("auto", device) == "bf16" else torch.float32
        self.pipeline: Any = pipeline("automatic-speech-recognition", name, device=device, dtype=dtype)

    def __call__(self, sounds: Sequence[np.ndarray]) -> list[str]:
        options = {"language": "en", "max_new_tokens": 6, "num_beams": 1}
        return [plain(each["text"]) for each in self.pipeline(list(sounds), batch_size=8, generate_kwargs=options)]
