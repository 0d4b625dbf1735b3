"""A document is a list of parts: text, and media that the model reads or generates.

A media part knows its own rows: their coordinates, who sees them, and their inputs and targets. All of these count
from the part's beginning. `layout.py` puts the parts together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from megatron_ernie.sequence.shapes import Grid

MERGED_SIDE = 2
MERGED_FRAMES = 4
"""A token that is read merges 2 x 2 latent positions and, in a video, 4 latent frames."""
VOICE_FRAMES = 64
"""The most frames of a reference clip that make a speaker embedding."""
NO_CODE = -1

Fields = dict[str, tuple[int, dict[str, np.ndarray]]]
"""For each kind of `Batch.media`, the first of the part's rows that has it, and the values of that row onward."""


class Piece(NamedTuple):
    """Consecutive positions of text. A whole text is the start token, its tokens, and the end token as last target."""

    tokens: np.ndarray
    """The piece's inputs, then as much of the text after them as its targets need."""
    length: int
    """How many positions it takes."""
    trained: bool = True
    """Whether its targets count in the loss. A prompt's do not."""


@dataclass(frozen=True)
class Seen:
    """An image or clip that the model reads. Each group of frames sees itself in both directions."""

    features: np.ndarray
    """fp16 [latent frames, height, width, CNN and ViT channels]."""
    video: bool

    @staticmethod
    def count(frames: int, latent: Grid) -> tuple[int, int, int]:
        """The groups, rows and columns of tokens for that many latent frames."""
        return -(-frames // MERGED_FRAMES), -(-latent[0] // MERGED_SIDE), -(-latent[1] // MERGED_SIDE)

    @property
    def blocks(self) -> list[tuple[int, Grid]]:
        """The frame and grid of each run of rows that sees itself."""
        groups, *grid = self.count(len(self.features), self.features.shape[1:3])
        return [(group, (grid[0], grid[1])) for group in range(groups)]

    @property
    def length(self) -> int:
        return prod(self.count(len(self.features), self.features.shape[1:3]))

    def fields(self) -> Fields:
        patches = self.features[_patches(self.features.shape[:3], self.video)]
        kind = "seen/video" if self.video else "seen/image"
        return {kind: (0, {"patches": patches.reshape(self.length, -1, self.features.shape[3])})}


@lru_cache(maxsize=256)
def _patches(latent: tuple[int, int, int], video: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Indices into a latent [frames, height, width], which give what each token merges."""
    merged = MERGED_FRAMES if video else 1, MERGED_SIDE, MERGED_SIDE
    # Where the latent ends inside a token, its last frame, row or column is repeated.
    frame, row, column = (
        np.arange(count * step).clip(max=size - 1).reshape(count, step)
        for count, step, size in zip(Seen.count(latent[0], latent[1:]), merged, latent, strict=True)
    )
    return frame[:, None, None, :, None, None], row[:, None, None, :, None], column[:, None, None, :]


@dataclass(frozen=True)
class Drawn:
    """An image or clip that the model generates, frame by frame and scale by scale.

    A block without loss follows each frame and holds all of it. After the last frame of a document nothing would see
    that block, so `closed` may leave it out.
    """

    inputs: np.ndarray
    """fp32 [rows, bits]: the sum of the earlier scales, resized."""
    bits: np.ndarray
    """bool [rows, bits]: the targets."""
    grids: tuple[Grid, ...]
    frames: int
    """Latent frames."""
    video: bool
    level: int
    """Which tokenizer of the series made the bits."""
    closed: bool
    window: int
    """How many earlier frames a frame sees."""
    hidden: frozenset[int] = frozenset()
    """The frames that no later frame sees."""

    @staticmethod
    def count(frames: int, grids: Sequence[Grid], closed: bool) -> int:
        """The rows for that many latent frames."""
        areas = [height * width for height, width in grids]
        return frames * sum(areas) + (frames - (not closed)) * areas[-1]

    @property
    def blocks(self) -> list[tuple[int, Grid]]:
        blocks = [(frame, grid) for frame in range(self.frames) for grid in (*self.grids, self.grids[-1])]
        return blocks if self.closed else blocks[:-1]

    @property
    def length(self) -> int:
        return self.count(self.frames, self.grids, self.closed)

    def seen_until(self) -> np.ndarray:
        """[rows]: the row at which the frames that see each row end."""
        per_frame = self.count(1, self.grids, closed=True)
        last = [frame + self.window * (frame not in self.hidden) for frame in range(self.frames)]
        return np.repeat((np.array(last) + 1) * per_frame, per_frame)[: self.length].clip(max=self.length)

    def fields(self) -> Fields:
        length = self.length
        scale, weight = (column[:length] for column in _scales(self.grids, self.frames))
        values = {"inputs": self.inputs, "bits": self.bits, "scale": scale, "weight": weight}
        return {f"drawn/{self.level}": (0, values | {"video": np.full(length, int(self.video))})}


@lru_cache(maxsize=256)
def _scales(grids: tuple[Grid, ...], frames: int) -> tuple[np.ndarray, np.ndarray]:
    """For each row of that many closed frames, the number of its scale and its weight in the loss."""
    areas = np.array([height * width for height, width in (*grids, grids[-1])])
    scale = np.tile(np.repeat(np.arange(len(areas)), areas), frames)
    return scale, np.append(np.sqrt(areas[-1] / areas[:-1]), 0).astype(np.float32)[scale]


@dataclass(frozen=True)
class Heard:
    """Sound that the model reads, one row a frame."""

    codes: np.ndarray
    """Integers [frames, levels]."""

    @property
    def length(self) -> int:
        return len(self.codes)

    def fields(self) -> Fields:
        return {"heard": (0, {"codes": self.codes.astype(np.int64)})}


@dataclass(frozen=True)
class Spoken:
    """Sound that the model generates. Its first row holds the voice. Each row predicts the next frame or the end."""

    codes: np.ndarray
    """Integers [frames, levels]."""
    voice: np.ndarray | None = None
    """The codes of another clip of the same speaker."""

    @property
    def length(self) -> int:
        return len(self.codes) + 1

    def fields(self) -> Fields:
        codes, levels = self.codes.astype(np.int64), self.codes.shape[1]
        voice = np.full((1, VOICE_FRAMES, levels), NO_CODE)
        if self.voice is not None:
            voice[0, : len(self.voice)] = self.voice[:VOICE_FRAMES]
        return {
            "voice": (0, {"codes": voice}),
            "heard": (1, {"codes": codes}),
            "spoken": (0, {"codes": np.concatenate([codes, np.full((1, levels), NO_CODE)])}),
        }


MediaPart = Seen | Drawn | Heard | Spoken
Part = Piece | MediaPart
Document = list[Part]
