"""The two ways in which a model's weights are stored. Both are read by the names of `Backbone.state_dict()`."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from megatron_ernie.checkpoint.boxes import StoredTensors
from megatron_ernie.checkpoint.names import ON_DISK, parts_of, tensor_shapes
from megatron_ernie.checkpoint.overlap import plan_copies
from megatron_ernie.checkpoint.shards import Shards
from megatron_ernie.errors import UserError
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.sharding import Box, Index

_REMEDY = "Check that the weights are whole, and belong with the config beside them."


class Weights(Protocol):
    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, boxes: Sequence[Box]) -> None: ...


@dataclass(frozen=True)
class CheckpointWeights:
    """The master weights in a run's checkpoint."""

    tensors: StoredTensors

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def read(self, boxes: Sequence[Box]) -> None:
        self.tensors.read([replace(box, name=f"model.{box.name}") for box in boxes])


class ShardedWeights:
    """Safetensors that hold exactly the tensors of a backbone, under the names of `table`.

    `halves_of` is the head size of a model whose RoPE pairs the two halves of a head, as Llama's does.
    """

    def __init__(
        self,
        shards: Shards,
        settings: ModelSettings,
        vocab_size: int,
        table: dict[str, list[str]] = ON_DISK,
        halves_of: int | None = None,
    ) -> None:
        self.shards, self.halves_of = shards, halves_of
        wanted, held = settings.parameters(vocab_size), sum(math.prod(each.shape) for each in shards.entries.values())
        if wanted > 100 * held:  # Listing what is missing could take hours.
            raise UserError(f"{shards.folder} holds {held:,} weights, and its config describes {wanted:,}. {_REMEDY}")
        shapes = tensor_shapes(settings, vocab_size)
        self.parts = {name: parts_of(name, shape, table) for name, shape in shapes.items()}
        self._check({part.name: part.shape for parts in self.parts.values() for part in parts})

    def dtype(self, name: str) -> torch.dtype:
        return functools.reduce(torch.promote_types, (self.shards.entries[p.name].dtype for p in self.parts[name]))

    def read(self, boxes: Sequence[Box]) -> None:
        for part, copies in plan_copies(boxes, self.parts.__getitem__).items():
            values = self._read(part.name).view(part.sizes)
            for target, source in copies:
                target.copy_(values[source])

    def _read(self, name: str) -> Tensor:
        tensor = self.shards.read(name)
        if self.halves_of and name.endswith(("q_proj.weight", "k_proj.weight")):
            # We pair neighbours. The same reordering of queries and keys leaves their products as they were.
            return tensor.unflatten(0, (-1, 2, self.halves_of // 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def _check(self, expected: Mapping[str, Index]) -> None:
        found, folder = self.shards.entries, self.shards.folder
        if missing := [name for name in expected if name not in found]:
            raise UserError(f"{folder} lacks {_some(missing)}. {_REMEDY}")
        if unexpected := [name for name in found if name not in expected]:
            raise UserError(f"{folder} holds {_some(unexpected)}, for which the model has no place. {_REMEDY}")
        for name, shape in expected.items():
            if found[name].shape != shape:
                shapes = f"{list(found[name].shape)}, not {list(shape)}"
                raise UserError(f"the tensor {name} in {folder} has the shape {shapes}. {_REMEDY}")


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3:,} more" * (len(names) > 3)
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"
