"""The architecture."""

from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megatron_ernie.sequence.shapes import AudioShape, Modality, VisionShape
from megatron_ernie.settings import Settings

HEAD_DIMS = range(16, 257, 2)
MERGED_PATCHES = 16
"""The most latent positions that make one token: 2 x 2 in each of 4 frames."""


class ModelSettings(Settings):
    """The backbone. Its vocabulary is the tokenizer's."""

    layers: PositiveInt = 4
    """Transformer blocks."""
    hidden: PositiveInt = 256
    """The width of the residual stream."""
    heads: PositiveInt = 4
    """Query heads."""
    kv_heads: PositiveInt = Field(default_factory=lambda values: values.get("heads", 1))
    """Key and value heads. By default, `heads`."""
    head_dim: PositiveInt = Field(default_factory=lambda values: values.get("hidden", 1) // values.get("heads", 1))
    """An even number from 16 to 256; 64 and 128 are the fastest. By default, `hidden` / `heads`."""
    experts: int = Field(default=16, ge=1, le=4096)
    """Routed experts in each MoE layer."""
    experts_per_token: PositiveInt = 2
    """The k of top-k routing."""
    expert_width: PositiveInt = 128
    """The inner width of each expert."""
    shared_experts: NonNegativeInt = 0
    """Experts that every token passes through."""
    dense_layers: NonNegativeInt = 0
    """Leading layers with one dense MLP in place of experts."""
    dense_width: PositiveInt = Field(default_factory=lambda values: _active_width(values))
    """The inner width of dense layers and MTP blocks. By default, that of a token's experts together."""
    mtp_depth: NonNegativeInt = 0
    """Further tokens that each position learns to predict."""
    tie_embeddings: bool = True
    """Whether the output head is the embedding table."""
    rope_base: float = Field(default=1_000_000.0, gt=1)
    """The base of Uni-RoPE's frequencies."""
    rope_scaling: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveInt] | None = None
    """Llama 3's stretch of the slow frequencies: [factor, low_freq_factor, high_freq_factor, original length]."""
    norm_eps: PositiveFloat = 1e-5
    """RMSNorm's epsilon."""
    init_std: PositiveFloat = 0.02
    """The deviation of the initial matrices."""
    frame_window: PositiveInt = 4
    """How many earlier latent frames a frame of a generated video sees."""
    vision: VisionShape | None = None
    """Set from the vision tokenizer, if the model has one."""
    audio: AudioShape | None = None
    """Set from the audio codec, if the model has one."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.heads % self.kv_heads:
            fitting = ", ".join(str(count) for count in range(1, min(self.heads, 1024) + 1) if self.heads % count == 0)
            raise ValueError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. Use {fitting}.")
        if "head_dim" not in self.model_fields_set and self.hidden % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.hidden={self.hidden}. "
                "Change one of them, or set model.head_dim."
            )
        if self.head_dim not in HEAD_DIMS:
            origin = "" if "head_dim" in self.model_fields_set else " (model.hidden / model.heads)"
            raise ValueError(f"model.head_dim={self.head_dim}{origin} must be an even number from 16 to 256.")
        if self.rope_scaling and self.rope_scaling[1] >= self.rope_scaling[2]:
            raise ValueError("in model.rope_scaling, low_freq_factor must be below high_freq_factor.")
        for part, whole in (("experts_per_token", "experts"), ("dense_layers", "layers")):
            if getattr(self, part) > getattr(self, whole):
                raise ValueError(
                    f"model.{part}={getattr(self, part)} is more than model.{whole}={getattr(self, whole)}. Lower it."
                )
        return self

    @property
    def modalities(self) -> tuple[Modality, ...]:
        vision: tuple[Modality, ...] = ("image", "video") if self.vision else ()
        return ("text", *vision, "audio") if self.audio else ("text", *vision)

    @property
    def audio_levels(self) -> int:
        """That many of the top layers each carry the head of one level."""
        return self.audio.levels if self.audio else 0

    def audio_level(self, layer: int) -> int | None:
        """The level whose head reads that layer's output, if any does."""
        level = layer - self.layers + self.audio_levels
        return level if level >= 0 else None

    def kept_layers(self, count: int) -> list[int]:
        """The layers of a sub-model with `count` of them: the lowest, and those that carry audio heads."""
        return [*range(count - self.audio_levels), *range(self.layers - self.audio_levels, self.layers)]

    def parameters(self, vocab_size: int, active: bool = False) -> int:
        """How many there are, or with `active`, how many work on one token of text."""
        hidden, experts = self.hidden, self.experts_per_token if active else self.experts
        attention = 2 * hidden * self.head_dim * (self.heads + self.kv_heads) + 2 * hidden
        dense = attention + 3 * hidden * self.dense_width
        sparse = attention + 3 * hidden * self.expert_width * (experts + self.shared_experts) + hidden * self.experts
        layers = self.dense_layers * dense + (self.layers - self.dense_layers) * sparse
        mtp = self.mtp_depth * (dense + 2 * hidden * hidden + 2 * hidden)
        text = layers + mtp + hidden + vocab_size * hidden * (1 if self.tie_embeddings else 2)
        return text if active else text + self._media_parameters()

    def _media_parameters(self) -> int:
        count = 0
        if vision := self.vision:
            merger = vision.vit_width * (vision.cnn_width + 2 * MERGED_PATCHES + 1 + 4 * vision.vit_width + self.hidden)
            count += merger + self.hidden * (2 * sum(vision.bits) + 2 * (len(vision.scales) + 1) + 1)
        if audio := self.audio:
            count += self.hidden * ((4 * audio.levels - 1) * audio.codebook_size + audio.levels + self.hidden + 3)
        return count

    def training_flops(self, vocab_size: int, tokens: float, visible_pairs: float) -> float:
        """Of the products in a forward and backward pass. Attention counts only the pairs that the mask shows."""
        heads = vocab_size * self.hidden * (1 + self.mtp_depth)
        attention = 2 * self.heads * self.head_dim * (self.layers + self.mtp_depth)
        return 6 * (tokens * (self.parameters(0, active=True) + heads) + visible_pairs * attention)


def _active_width(values: dict[str, Any]) -> int:
    return values.get("expert_width", 1) * (values.get("experts_per_token", 1) + values.get("shared_experts", 0))
