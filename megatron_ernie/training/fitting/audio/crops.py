"""The codec's training items: crops of one length, with what the teacher makes of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.sound import count_samples, read_sound
from megatron_ernie.sequence.shapes import HOP, audio_frames
from megatron_ernie.training.fitting.pool import File, Files


class Crop(NamedTuple):
    sound: np.ndarray
    """fp32 [frames x HOP], filled up with silence."""
    present: np.ndarray
    """fp32 [frames, 1]: 1 as far as the recording goes, then 0."""
    heard: np.ndarray = np.zeros(0, np.float16)
    """fp16 [frames, width]: the teacher's features, if they are kept with the crop."""


def read_crop(file: MediaFile, header: Header, variant: int | None, frames: int) -> Crop:
    sound = read_sound(file, header, variant, most=frames * HOP)
    present = np.arange(frames)[:, None] < audio_frames(len(sound))
    return Crop(np.pad(sound, (0, frames * HOP - len(sound))), present.astype(np.float32))


def count_crops(header: Header, frames: int) -> int:
    return max(1, round(count_samples(header) / (frames * HOP)))


class ByLength(Sequence[File]):
    """Each recording once for every crop that fits in it, so that an hour weighs more than a word."""

    def __init__(self, recordings: Files, frames: int) -> None:
        self.recordings = recordings
        self.starts = np.cumsum([0, *(count_crops(header, frames) for _, header in recordings)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> File:  # type: ignore[override]
        return self.recordings[int(self.starts.searchsorted(index, side="right")) - 1]
