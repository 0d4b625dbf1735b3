"""A checkpoint's manifest, and finding the checkpoints of a run."""

import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from megatron_ernie.formats import Format
from megatron_ernie.model.settings import ModelSettings

CHECKPOINT = Format(
    "checkpoint", version=1, remedy="Restore it from a copy, or name an earlier one. Its run goes back by itself."
)
FILE_NAME = "checkpoint.json"
TOKENIZERS = Path("tokenizers")
"""Where a checkpoint, like a run folder, keeps its tokenizers."""
TOKENIZER = TOKENIZERS / "text"


class Position(BaseModel, frozen=True):
    """How far a run has come. With the config, it decides all that happens next: there is no random state."""

    step: int = 0
    samples: int = 0
    """Sequences taken from the stream of the last step's stage."""
    tokens: int = 0
    records: int = 0
    """Of media and chats, taken from the streams."""
    damaged: int = 0
    """Those of them that could not be decoded."""
    skipped_updates: int = 0
    vision_level: float = 0
    """How far it is in the series of vision tokenizers."""
    running_losses: dict[str, float] = {}
    """Of the loss balance."""


class Manifest(BaseModel, frozen=True):
    position: Position
    model: ModelSettings
    vocab_size: int
    stream: str
    """Names the order of documents that `position.samples` counts in."""
    seq_len: int
    earlier_positions: int = 0
    """Those that the stages before the last step's took from that stream."""
    max_length: int
    """The longest sequences that these weights were ever trained on."""
    frozen: tuple[str, ...] = ()
    """Patterns of the weights that have no optimizer state."""
    expert_use: list[list[float]] = []
    """[MoE layers, experts]: a running mean of each expert's tokens."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return CHECKPOINT.read(folder / FILE_NAME).parse(cls)


def folder_for_step(root: Path, step: int) -> Path:
    return root / f"step-{step:07d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def step_folders(root: Path) -> list[Path]:
    """The checkpoints under `root`, oldest first. Only a whole one gets such a name, but it may be damaged since."""
    with CHECKPOINT.reading(root):
        names = [path.name for path in root.iterdir()] if root.is_dir() else []
    return sorted((root / name for name in names if re.fullmatch(r"step-\d+", name)), key=step_of)


def newest_checkpoint(root: Path) -> Path | None:
    return next(reversed(step_folders(root)), None)


def is_checkpoint(folder: Path) -> bool:
    """Be it intact or not."""
    with CHECKPOINT.reading(folder):
        return (folder / FILE_NAME).exists() or any(folder.glob("*.distcp"))


def checkpoint_in(folder: Path) -> Path | None:
    """The folder itself or, if it is a run, its newest."""
    return folder if is_checkpoint(folder) else newest_checkpoint(folder / "checkpoints")
