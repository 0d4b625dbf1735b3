"""A trained network on disk: a vision tokenizer, a codec or a refiner, as JSON and safetensors."""

import hashlib
import json
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar, cast

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from megatron_ernie.errors import UserError
from megatron_ernie.formats import Format
from megatron_ernie.settings import Settings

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
        own = {name: getattr(settings, name) for name in self.settings_class.model_fields}
        self.settings = cast(S, self.settings_class(**own))
        """Without the keys that a subclass adds, such as those of training."""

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
        self._format().write(folder / f"{self.kind}.json", self.settings, covers=[folder / WEIGHTS])

    @classmethod
    def _format(cls) -> Format:
        remedy = "Restore it from a copy. A run has one of its tokenizers in each checkpoint."
        return Format(cls.kind.replace("-", " "), version=1, remedy=remedy)

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return (folder / f"{cls.kind}.json").is_file()

    @classmethod
    def load(cls, folder: Path, device: torch.device | str = "cpu") -> Self:
        """From its own folder, or from a run that holds one. It is frozen, and ready to use."""
        stored, inside = cls._format(), folder / cls.in_run
        folder = inside if cls.is_in(inside) else folder
        if not cls.is_in(folder):
            raise UserError(
                f"{folder} holds no {stored.name}: it has no {cls.kind}.json. "
                f"Name the folder of a trained one, such as RUN/{cls.in_run}."
            )
        record = stored.read(folder / f"{cls.kind}.json")
        network = cls(record.parse(cls.settings_class))  # type: ignore[arg-type]
        try:
            network.load_state_dict(safetensors.torch.load(record.read_bytes(WEIGHTS)))
        except (SafetensorError, RuntimeError) as error:
            raise stored.damaged(folder / WEIGHTS, "does not fit the settings beside it") from error
        return network.requires_grad_(False).eval().to(device)
