"""What the backbone and the data know of a media tokenizer: the sizes of what it takes and gives. No torch here."""

import math
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from megatron_ernie.settings import Settings

Modality = Literal["text", "image", "video", "audio"]
MODALITIES: tuple[Modality, ...] = ("text", "image", "video", "audio")

MediaKind = Literal["vision", "audio"]
MEDIA_KINDS: tuple[MediaKind, ...] = ("vision", "audio")
"""Of media tokenizers. Images and video share one."""

Grid = tuple[int, int]
"""Height and width."""

TIME_STRIDE = 4
"""Frames of a clip in one latent frame. The first frame has one to itself, so a clip has 1 + 4n."""
SAMPLE_RATE = 16_000
HOP = 1280
"""Samples in one frame of codes, which makes 12.5 frames a second."""


class VisionShape(Settings):
    """An encoded image or clip is fp16 [latent frames, height, width, channels].

    The channels are the CNN's features, the ViT's, and then the latent F of each tokenizer in the series.
    """

    stride: PositiveInt
    """Pixels along the side of one latent position."""
    scales: tuple[PositiveInt, ...]
    """The sides of a square picture's scales. The last is the side of its latent."""
    bits: tuple[PositiveInt, ...]
    """The bits of a position, for each tokenizer of the series."""
    cnn_width: PositiveInt
    vit_width: PositiveInt
    frames: PositiveInt
    """The most frames of a clip."""
    fps: PositiveFloat

    @property
    def features(self) -> int:
        return self.cnn_width + self.vit_width

    def latent_channels(self, level: int) -> slice:
        """Where the latent of the series' tokenizer number `level` lies."""
        start = self.features + sum(self.bits[:level])
        return slice(start, start + self.bits[level])

    def latent_grid(self, height: int, width: int) -> Grid:
        """For a picture of any size: about a square's number of positions, at the picture's aspect ratio."""
        side, ratio = self.scales[-1], math.sqrt(height / width)
        rows, columns = (min(max(1, round(side * factor)), side**2) for factor in (ratio, 1 / ratio))
        return rows, columns

    def grids(self, latent: Grid) -> tuple[Grid, ...]:
        """The scales of a latent."""
        shares = (side / self.scales[-1] for side in self.scales)
        return tuple((max(1, round(share * latent[0])), max(1, round(share * latent[1]))) for share in shares)

    def clip_frames(self, seconds: float) -> int:
        """The 1 + 4n frames that are taken from a video of that length."""
        return 1 + (min(self.frames, max(1, round(seconds * self.fps))) - 1) // TIME_STRIDE * TIME_STRIDE


class AudioShape(Settings):
    """Encoded sound is int16 [frames, levels]."""

    levels: PositiveInt
    codebook_size: PositiveInt


def latent_frames(frames: int) -> int:
    return 1 + (frames - 1) // TIME_STRIDE


def audio_frames(samples: int) -> int:
    """The last frame is filled up with silence, and there is always one."""
    return max(1, -(-samples // HOP))
