"""What the data needs of a media tokenizer, whether that runs here or as a service."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Encoder(Protocol):
    def fingerprint(self) -> str:
        """A hash of all that decides the results."""

    def encode(self, items: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From uint8 [frames, height, width, 3] as `VisionShape` says, or from fp32 [samples] as `AudioShape` says.

        An item's result is the same, bit for bit, whatever else is in the call. Any thread may call this.
        """
