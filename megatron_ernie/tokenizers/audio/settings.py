"""The `tokenizers.audio` section of the config."""

from pydantic import Field

from megatron_ernie.tokenizers.source import TokenizerSource


class AudioCodecSettings(TokenizerSource):
    """Where to find a codec, or how to train one. A bare string means `path`."""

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
    teacher: str | None = Field(default="openai/whisper-small", min_length=1)
    """The Whisper model, as a hub name or a folder, that the first level learns from. Null turns that off."""
    teacher_weight: float = Field(default=1.0, gt=0)
    """The weight of the teacher's loss beside the spectral ones."""
    adversarial_weight: float = Field(default=0.1, ge=0)
    """The weight of the discriminators' losses. 0 turns them off."""
    waveform_share: float = Field(default=0.75, ge=0, le=1)
    """The last share of the steps, which have the mel and adversarial losses. The faster ones before fit magnitudes."""
    level_dropout: float = Field(default=0.5, ge=0, le=1)
    """The chance that a crop is decoded from a random number of its first levels."""
    steps: int = Field(default=20_000, ge=1)
    """Optimizer steps."""
    batch: int = Field(default=32, ge=1)
    """Crops in a step, over all ranks."""
    crop_frames: int = Field(default=24, ge=1, le=375)
    """The frames, of 80 ms each, that a crop takes from a longer recording."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The highest learning rate."""
    variants: int = Field(default=16, ge=1)
    """How many versions of each recording are trained on: itself, and others changed in speed, gain and start."""
