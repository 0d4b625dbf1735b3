"""The `refiner` section of the config."""

from pydantic import Field, PositiveFloat, PositiveInt

from megatron_ernie.tokenizers.fit_settings import FitSettings

SAMPLING = ("sampling_steps", "temperature")
"""Keys that training does not depend on."""


class RefinerSettings(FitSettings):
    """The network that enlarges generated images and clips, for `ernie refiner train`. `ernie train` ignores it."""

    steps: PositiveInt = 20_000
    """Optimizer steps."""
    lr: PositiveFloat = 5e-4
    """The peak learning rate."""
    factor: int = Field(default=2, ge=2, le=8)
    """How many times longer the sides become."""
    widths: tuple[PositiveInt, ...] = Field(default=(64, 128, 256), min_length=1, max_length=6)
    """The channels of each stage of the U-Net. The first has the input's size, and each next one half the sides."""
    blocks: PositiveInt = 2
    """Residual blocks in each stage, on the way down and again on the way up."""
    crop: PositiveInt = 64
    """The longest side, in input pixels, of the part of a picture that a step trains on."""
    crop_frames: int = Field(default=5, ge=2)
    """The most frames of a clip that a step trains on."""
    variants: PositiveInt = 16
    """Augmented copies of each file. They are cached, so fewer train faster on a small set."""
    sampling_steps: PositiveInt = 2
    """Passes through the network that refine a picture. More give a sharper one that is further from the truth."""
    temperature: float = Field(default=0.5, ge=0, le=1)
    """The scale of the starting noise. 1 invents all the detail that the data has; less stays closer to the truth."""
