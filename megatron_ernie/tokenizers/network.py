"""A trained network on disk: a vision tokenizer, a codec or a refiner, as JSON and safetensors."""

import hashlib
import json
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import nn

from megatron_ernie.errors import UserError
from megatron_ernie.files import read_json, write_json
from megatron_ernie.settings import Settings

VERSION = 1
WEIGHTS = "weights.safetensors"

S = TypeVar("S", bound=Settings)


class Network(nn.Module, Generic[S]):
    """A module that is built from its `settings` alone. Its folder holds KIND.json and the weights."""

    kind: ClassVar[str]
    """Such as "vision-tokenizer"."""
    in_run: ClassVar[str]
    """Where a run folder keeps it."""
    settings_class: ClassVar[type[Settings]]

    def __init__(self, settings: S) -> None:
        super().__init__()
        self.settings = settings

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def fingerprint(self) -> str:
        """A hash of the settings and the weights. Saving and loading keep it."""
        hasher = hashlib.sha256(json.dumps(self.settings.model_dump(mode="json"), sort_keys=True).encode())
        for _, tensor in sorted(self.state_dict().items()):
            hasher.update(tensor.cpu().contiguous().numpy().tobytes())
        return hasher.hexdigest()[:32]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors))
        write_json(folder / f"{self.kind}.json", {"version": VERSION, **self.settings.model_dump(mode="json")})

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return (folder / f"{cls.kind}.json").is_file()

    @classmethod
    def load(cls, folder: Path, device: torch.device | str = "cpu") -> Self:
        """From its own folder, or from a run that holds one. It is frozen, and ready to use."""
        name, inside = cls.kind.replace("-", " "), folder / cls.in_run
        folder = inside if cls.is_in(inside) else folder
        if not cls.is_in(folder):
            raise UserError(
                f"{folder} holds no {name}: it has no {cls.kind}.json. "
                f"Name the folder of a trained one, such as RUN/{cls.in_run}."
            )
        stored = read_json(folder / f"{cls.kind}.json")
        if stored.pop("version", None) != VERSION:
            raise UserError(f"the {name} in {folder} was written by a newer megatron-ernie. Upgrade to open it.")
        try:
            network = cls(cls.settings_class.model_validate(stored))  # type: ignore[arg-type]
            network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
        except (ValidationError, SafetensorError, OSError, RuntimeError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"the {name} in {folder} is damaged ({cause}). Copy the whole folder again.") from error
        return network.requires_grad_(False).eval().to(device)
