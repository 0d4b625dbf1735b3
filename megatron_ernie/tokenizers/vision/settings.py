"""The `tokenizers.vision` section of the config."""

from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from megatron_ernie.sequence.shapes import TIME_STRIDE, VisionShape
from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.fit_settings import FitSettings
from megatron_ernie.tokenizers.source import TokenizerSource

HEAD_WIDTH = 32


class VisionArchitecture(Settings):
    """All that a vision tokenizer is built from, and saved with."""

    stride: int = Field(default=16, ge=1, le=64)
    """Pixels along the side of one latent position. A square picture has `stride` x the last of `scales`."""
    scales: tuple[PositiveInt, ...] = Field(default=(1, 2, 4, 6, 8, 12, 16), min_length=1)
    """The sides of a square picture's scales, rising."""
    bits: tuple[PositiveInt, ...] = Field(default=(16, 32), min_length=1)
    """The bits of a position, rising. Several make a series of tokenizers, for a run to switch between."""
    frames: int = Field(default=17, ge=1)
    """The most frames of a clip: 1 + 4n."""
    fps: float = Field(default=8, gt=0)
    """Frames a second, to which every video is resampled."""
    widths: tuple[PositiveInt, ...] = Field(default=(64, 128, 256), min_length=1)
    """The channels of each stage of the CNN and, in reverse, the decoder. Each has half the sides of the one before."""
    blocks: int = Field(default=2, ge=1)
    """Residual blocks in each stage."""
    vit_width: int = Field(default=256, ge=HEAD_WIDTH, multiple_of=HEAD_WIDTH)
    """The width of the ViT."""
    vit_layers: int = Field(default=4, ge=1)
    """The layers of the ViT. The decoder begins with half as many."""

    @property
    def patch(self) -> int:
        """Pixels along the side of a position in the CNN's first stage."""
        return self.stride >> len(self.widths) - 1

    @property
    def shape(self) -> VisionShape:
        sizes = {name: getattr(self, name) for name in ("stride", "scales", "bits", "vit_width", "frames", "fps")}
        return VisionShape(cnn_width=self.widths[-1], **sizes)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        for name, values in (("scales", self.scales), ("bits", self.bits)):
            if any(earlier >= later for earlier, later in pairwise(values)):
                raise ValueError(f"{name} must rise, as in {sorted(set(values))}, and is {list(values)}.")
        if extra := (self.frames - 1) % TIME_STRIDE:
            below = self.frames - extra
            raise ValueError(f"frames={self.frames} is not 1 + 4n. Use {below} or {below + TIME_STRIDE}.")
        if self.stride % (factor := 2 ** (len(self.widths) - 1)):
            raise ValueError(
                f"the {len(self.widths)} stages in widths shrink a picture by {factor}, which does not divide "
                f"stride={self.stride}. Give fewer widths, or another stride."
            )
        return self


class VisionTokenizerSettings(FitSettings, VisionArchitecture, TokenizerSource):
    """Where to find a tokenizer for images and video, or how to train one. A bare string means `path`."""

    steps: PositiveInt = 15_000
    """Steps on images. Frames of clips count as images."""
    video_steps: int = Field(default=5000, ge=0)
    """Further steps of the inflated tokenizer on clips and images, if the data has clips."""
    lr: float = Field(default=1e-3, gt=0)
    """The peak learning rate."""
    teacher: str | None = Field(default="facebook/dinov2-small", min_length=1)
    """The frozen DINOv2 model that the features learn to agree with: a hub name or a folder. Null turns it off."""
    teacher_size: int = Field(default=224, ge=16, le=1024)
    """The side, in pixels, at which the teacher sees a picture."""
    teacher_weight: float = Field(default=0.1, ge=0)
    """The weight of agreement with the teacher. Reconstruction has weight 1."""
    gan_weight: float = Field(default=0.1, ge=0)
    """The size of the discriminator's gradient beside that of reconstruction. 0 turns it off."""
    gan_share: float = Field(default=0.5, ge=0, le=1)
    """The last share of all steps, in which the discriminator takes part."""
    commitment_weight: float = Field(default=0.02, ge=0)
    """The weight of the distance between each scale's residual and its bits."""
    entropy_weight: float = Field(default=0.01, ge=0)
    """The weight of the bit entropy, which asks for bits that are certain, and as often on as off."""
    scale_dropout: float = Field(default=0.3, ge=0, le=1)
    """The chance that a picture is decoded from its first scales only, so that these carry most of it."""
    bit_noise: float = Field(default=0.15, ge=0, le=0.5)
    """Half of the pictures have bits flipped, at a rate drawn from 0 to this, so that the decoder forgives errors."""
