"""What a variant does to a picture, a clip or a sound. It is a seed, and None stands for the plain item."""

import hashlib
import struct
from typing import NamedTuple

from megatron_ernie.sequence.shapes import HOP, SAMPLE_RATE

SMALLEST_CROP = 0.85
GAIN_DECIBELS = (-6.0, 3.0)
# A sound resampled to one of these and played at 16 kHz has 0.85 to 1.14 times its speed. Round rates need few filters.
RATES = range(14_000, 18_801, 200)


class Variation(NamedTuple):
    """It depends on the variant alone, so two sounds with one variant keep their pitches' ratio."""

    crop: float = 1.0
    """The share of each side that is kept."""
    across: float = 0.5
    down: float = 0.5
    """Where the crop lies, from 0 to 1."""
    mirrored: bool = False
    start: float = 0.0
    """Where an excerpt begins, from 0 for the first that fits to 1 for the last."""
    rate: int = SAMPLE_RATE
    gain: float = 1.0
    delay: int = 0
    """Samples of silence before a sound, which move it against the frames of codes."""


def variation(variant: int | None) -> Variation:
    if variant is None:
        return Variation()
    noise = hashlib.sha256(b"%d" % variant).digest()
    crop, across, down, mirror, start, rate, gain, delay = (word / 2**32 for word in struct.unpack("<8I", noise))
    quietest, loudest = GAIN_DECIBELS
    return Variation(
        crop=1 - crop * (1 - SMALLEST_CROP),
        across=across,
        down=down,
        mirrored=mirror < 0.5,
        start=start,
        rate=RATES[int(rate * len(RATES))],
        gain=10 ** ((quietest + gain * (loudest - quietest)) / 20),
        delay=int(delay * HOP),
    )
