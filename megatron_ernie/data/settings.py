"""The `data` section of the config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from megatron_ernie.settings import Settings, as_list

Direction = Literal["both", "read", "generate"]
Chance = Annotated[float, Field(ge=0, le=1)]

MAX_DAMAGED = 0.01


class SourceSettings(Settings):
    """One entry of `data.train` or `data.valid`. A bare path stands for an entry without a weight."""

    path: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    """A file, folder, glob, Megatron prefix or prepared folder."""
    weight: Annotated[float, Field(gt=0)] | None = None
    """Its share of the trained positions, relative to the other weights."""
    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    """What a mixture calls it, in place of its path."""
    direction: Direction = "both"
    """Whether the model learns to read its media, to generate them, or both."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        entry = value if isinstance(value, dict) else {"path": value}
        return {key: str(item) if isinstance(item, Path) else item for key, item in entry.items()}


class DataSettings(Settings):
    train: tuple[SourceSettings, ...]
    """A file, folder, glob or Megatron prefix, or a list of them. Without weights, each counts by its size."""
    valid: tuple[SourceSettings, ...] = ()
    """Validation data, in the same forms."""
    valid_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Unless `valid` names data: the share of the documents in `train` to hold out for validation."""
    text_key: Annotated[str, Field(min_length=1)] = "text"
    """The JSON key or Parquet column that holds a document's text."""
    dropout_variants: Annotated[int, Field(ge=1, le=64)] = 4
    """How many tokenizations of the training text to store when the tokenizer has dropout. Epochs take turns."""
    media_variants: Annotated[int, Field(ge=1, le=64)] = 4
    """How many forms a picture or sound has: itself, then augmentations. Epochs take turns. 1 means none."""
    mirror_images: bool = False
    """Whether half of an image's augmentations are mirrored. Leave it off if captions speak of sides or of writing."""
    bit_flips: Annotated[float, Field(ge=0, le=0.5)] = 0.3
    """In training, the bits of a generated picture's history are flipped with a chance drawn from 0 to this."""
    hidden_frames: Chance = 0.1
    """The chance of a generated frame to be hidden from the later ones."""
    prompt_dropout: Chance = 0.1
    """The share of generated images and clips that are trained without their prompt, which guidance needs."""
    voice_dropout: Chance = 0.1
    """The share of generated speech that is trained without a reference voice."""
    max_damaged: Annotated[float, Field(ge=0, lt=1)] = MAX_DAMAGED
    """The share of the records that may be damaged. Those are named, counted and skipped, and past it a run stops."""
    cache_gib: Annotated[float, Field(ge=0)] = 1.0
    """The memory in which each loading rank keeps the media that it has encoded."""
    cache_dir: Path | None = None
    """Where indexes are kept. The default is megatron-ernie/data under $XDG_CACHE_HOME or ~/.cache."""

    _as_lists = field_validator("train", "valid", mode="before")(as_list)

    @field_validator("valid_fraction")
    @classmethod
    def _yield_to_named_data(cls, fraction: float, info: ValidationInfo) -> float:
        return 0.0 if info.data.get("valid") else fraction

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.train:
            raise ValueError("data.train is empty. Name at least one file, folder, glob or Megatron prefix.")
        bare = [source.path for source in self.train if source.weight is None]
        if 0 < len(bare) < len(self.train):
            raise ValueError(f"{bare[0]} has no weight in data.train. Give a weight to every entry, or to none.")
        names = [source.name for source in self.train if source.name]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two entries of data.train have the name {twice}. Rename one of them.")
        return self
