"""A model on disk, wherever it came from: a run, one of its checkpoints, an export or an import."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from megatron_ernie.checkpoint import huggingface, transformers_config
from megatron_ernie.checkpoint.boxes import StoredTensors
from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME, TOKENIZERS, Manifest, checkpoint_in
from megatron_ernie.checkpoint.names import tensor_shapes
from megatron_ernie.checkpoint.shards import MODEL, Shards, header_checksum
from megatron_ernie.checkpoint.weights import CheckpointWeights, ShardedWeights, Weights
from megatron_ernie.errors import UserError
from megatron_ernie.files import user_path
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.sharding import Box, Index
from megatron_ernie.tokenizers.bundle import Tokenizers, open_tokenizers
from megatron_ernie.tokenizers.text import TextTokenizer

DESCRIPTION = "ernie.json"


class Description(BaseModel, frozen=True, extra="forbid"):
    """What an export says of itself."""

    model: ModelSettings
    vocab_size: PositiveInt
    max_length: PositiveInt
    vision_level: NonNegativeInt = 0
    expert_use: list[list[float]] = []
    shards: dict[str, str]
    """The checksum of each one's header. Its tensors are verified as they are read."""


@dataclass(frozen=True)
class StoredModel:
    """A model whose weights stay on disk until they are read."""

    folder: Path
    settings: ModelSettings
    vocab_size: int
    """The rows of the embedding, which may be more than the tokenizer has ids."""
    tokenizers: Tokenizers
    max_length: int
    """The length that it was trained at."""
    weights: Weights
    vision_level: int = 0
    """The tokenizer of the vision series that it generates with."""
    expert_use: list[list[float]] = field(default_factory=list)
    """[MoE layers, experts]: how much its training used each. It is empty for an import."""

    def __post_init__(self) -> None:
        if self.tokenizer.vocab_size > self.vocab_size:
            raise UserError(
                f"the tokenizer of {self.folder} has {self.tokenizer.vocab_size:,} ids, and its model only "
                f"vocab_size={self.vocab_size:,}. Give it the tokenizer that it was trained with."
            )
        for kind, shape in (("vision", self.settings.vision), ("audio", self.settings.audio)):
            tokenizer = getattr(self.tokenizers, kind)
            if shape != (tokenizer and tokenizer.shape):
                raise UserError(f"the model {self.folder} lacks its own {kind} tokenizer. Copy the whole folder again.")

    @property
    def tokenizer(self) -> TextTokenizer:
        return self.tokenizers.text

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end generation."""
        return self.tokenizer.end_ids

    @cached_property
    def shapes(self) -> dict[str, Index]:
        """The whole shape of each tensor, by its name in `Backbone.state_dict()`."""
        return tensor_shapes(self.settings, self.vocab_size)

    def read(self, boxes: Sequence[Box]) -> None:
        """Fill `boxes`, of any float dtype and device, in place. It holds one stored tensor at a time."""
        for box in boxes:
            if self.shapes.get(box.name) != tuple(box.shape):
                raise UserError(f"the model {self.folder} has no tensor {box.name} of shape {list(box.shape)}.")
        self.weights.read(boxes)


def open_model(path: str | Path) -> StoredModel:
    """Open a run folder at its newest checkpoint, a checkpoint, an export, an import or a Hugging Face folder."""
    folder = user_path(path).absolute()
    with MODEL.reading(folder):
        if (folder / DESCRIPTION).is_file():
            return _open_export(folder)
    if checkpoint := checkpoint_in(folder):
        return _open_checkpoint(checkpoint)
    if (folder / transformers_config.FILE_NAME).is_file():
        return _open_huggingface(folder)
    if (folder / "run.json").is_file():
        raise UserError(f"the run {path} has no checkpoint yet. Let it train up to checkpoint.every steps.")
    if (folder / TOKENIZERS).is_dir() and any(folder.glob("*.safetensors")):
        raise MODEL.damaged(folder / DESCRIPTION, "is missing")
    problem = "is not a run folder, a checkpoint, an export or an import" if folder.exists() else "does not exist"
    raise UserError(f"the model {path} {problem}. For a Hugging Face model, first run: ernie import {path} OUT")


def _open_checkpoint(folder: Path) -> StoredModel:
    record = CHECKPOINT.read(folder / FILE_NAME)
    record.verify()
    about, weights = record.parse(Manifest), CheckpointWeights(StoredTensors(folder))
    return _assemble(folder, about, weights, round(about.position.vision_level))


def _open_export(folder: Path) -> StoredModel:
    record = MODEL.read(folder / DESCRIPTION)
    record.verify()
    about = record.parse(Description)
    for name, expected in about.shards.items():
        if header_checksum(file := folder / Path(name).name) != expected:
            raise MODEL.damaged(file, "fails its checksum")
    return _assemble(folder, about, ShardedWeights(Shards(folder), about.model, about.vocab_size), about.vision_level)


def _assemble(folder: Path, about: Manifest | Description, weights: Weights, vision_level: int) -> StoredModel:
    tokenizers = open_tokenizers(folder / TOKENIZERS)
    return StoredModel(
        folder, about.model, about.vocab_size, tokenizers, about.max_length, weights, vision_level, about.expert_use
    )


def _open_huggingface(folder: Path) -> StoredModel:
    found, weights = huggingface.open_weights(folder)
    tokenizers = Tokenizers(huggingface.open_tokenizer(folder))
    return StoredModel(folder, found.settings, found.vocab_size, tokenizers, found.max_length, weights)
