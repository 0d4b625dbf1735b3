"""What the data needs of a media tokenizer, whether that runs here or as a service."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import TIME_STRIDE


class Encoder(Protocol):
    def fingerprint(self) -> str:
        """A hash of all that decides the results."""

    def encode(self, items: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From uint8 [frames, height, width, 3] as `VisionShape` says, or from fp32 [samples] as `AudioShape` says.

        An item's result is the same, bit for bit, whatever else is in the call. Any thread may call this.
        """


def check_pixels(item: np.ndarray, stride: int) -> None:
    is_picture = item.dtype == np.uint8 and item.ndim == 4 and item.shape[3] == 3 and item.size
    if not is_picture or item.shape[0] % TIME_STRIDE != 1 or item.shape[1] % stride or item.shape[2] % stride:
        raise UserError(
            f"the vision tokenizer takes uint8 [1 + 4n, height, width, 3] with sides that {stride} divides, "
            f"not {item.dtype} {list(item.shape)}."
        )
