"""A checkpoint's manifest. It is written last, so a folder without one is no checkpoint."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically
from megatron_ernie.model.settings import ModelSettings

VERSION = 1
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
    version: int = VERSION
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
        path = folder / FILE_NAME
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                raise UserError(f"{folder} was written by a newer megatron-ernie. Upgrade to open it.")
            return cls.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged. Move its folder away to go on from the checkpoint before.") from error

    def write(self, folder: Path) -> None:
        write_atomically(folder / FILE_NAME, self.model_dump_json(indent=2))


def folder_for_step(root: Path, step: int) -> Path:
    return root / f"step-{step:07d}"


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def step_folders(root: Path) -> list[Path]:
    """The folders of checkpoints under `root`, whole or not, oldest first."""
    folders = [path for path in root.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(folders, key=step_of)


def is_whole(folder: Path) -> bool:
    return (folder / FILE_NAME).is_file()


def newest_checkpoint(root: Path) -> Path | None:
    return next(filter(is_whole, reversed(step_folders(root))), None)
