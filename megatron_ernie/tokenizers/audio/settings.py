"""The `tokenizers.audio` section of the config."""

from pydantic import Field, PositiveInt

from megatron_ernie.settings import Settings
from megatron_ernie.tokenizers.fit_settings import FitSettings
from megatron_ernie.tokenizers.source import TokenizerSource


class AudioArchitecture(Settings):
    """All that a codec is built from, and saved with."""

    levels: int = Field(default=4, ge=1, le=32)
    """Codes in a frame. The backbone needs a layer for each, and two for elastic training."""
    codebook_size: int = Field(default=1024, ge=2, le=2**15)
    """Codes to choose from at each level."""
    code_width: int = Field(default=16, ge=2)
    """The dimensions in which a level looks for its nearest code."""
    width: int = Field(default=384, ge=4)
    """Channels of the encoder and the decoder."""
    layers: int = Field(default=4, ge=1)
    """Blocks of the encoder, and of each of the decoder's two stages. Each sees one step further to either side."""
    phase_iterations: int = Field(default=16, ge=0, le=256)
    """Griffin-Lim iterations that improve the predicted phases when decoding."""


class AudioCodecSettings(FitSettings, AudioArchitecture, TokenizerSource):
    """Where to find a codec, or how to train one. A bare string means `path`."""

    steps: PositiveInt = 20_000
    """Optimizer steps."""
    crop_frames: int = Field(default=24, ge=1, le=375)
    """The frames, of 80 ms each, in a training item. Longer recordings are cropped, and shorter ones padded."""
    variants: int = Field(default=16, ge=1)
    """How many versions of each item are trained on, which differ in speed, gain and start."""
    teacher: str | None = Field(default="openai/whisper-base", min_length=1)
    """The frozen Whisper model that the first level learns from: a hub name or a folder. Null turns it off."""
    teacher_weight: float = Field(default=3.0, gt=0)
    """The weight of agreement with the teacher. Each spectral loss has weight 1."""
    waveform_share: float = Field(default=0.75, ge=0, le=1)
    """The last share of the steps, which have the mel and GAN losses. The faster ones before fit only magnitudes."""
    gan_weight: float = Field(default=0.05, ge=0)
    """The weight of the discriminators' verdict. 0 turns them off."""
    level_dropout: float = Field(default=0.3, ge=0, le=1)
    """The chance that an item is decoded from a random number of its first levels, so that these carry most of it."""
