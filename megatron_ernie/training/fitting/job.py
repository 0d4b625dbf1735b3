"""Where a tokenizer or a refiner trains, and one rank's share of a step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic, Self

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.data.draws import draw
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.parallel.collectives import gather_rows
from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World
from megatron_ernie.training.fitting.pool import Data, arrays_of
from megatron_ernie.training.progress import Display
from megatron_ernie.training.settings import Sections, TrainSettings


@dataclass(frozen=True)
class Job:
    folder: Path
    """Each phase keeps its metrics and its checkpoint in a folder inside this one."""
    world: World = field(default_factory=World)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    """Anything but "fp32" trains under bf16 autocast."""
    seed: int = 0
    display: Display = field(default_factory=lambda: Display(silent=True))
    limits: TrainSettings = field(default_factory=TrainSettings)
    """For its `stop_after_minutes` and `max_skipped`."""
    max_damaged: float = DataSettings.model_fields["max_damaged"].default
    advice: str = ""
    """What else a user can do when the folder holds a training with other settings or data."""

    @classmethod
    def of(cls, config: Sections, world: World, device: torch.device, precision: str, display: Display) -> Self:
        """In the run's folder."""
        run = config.run
        return cls(run.dir, world, device, precision, run.seed, display, config.train, config.data.max_damaged)

    @property
    def dtype(self) -> torch.dtype:
        """That of a forward pass."""
        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @cached_property
    def ranks(self) -> Group:
        """All ranks, for tensors on the device."""
        return Mesh(ParallelSettings(), self.world, self.device, kv_heads=1).dp

    @contextmanager
    def seeded(self, name: str) -> Iterator[None]:
        """Modules that are built on the CPU in this block get initial weights that depend on the seed and `name`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw(self.seed, name))
            yield


@dataclass
class Item(Generic[Data]):
    sample: int
    data: Data
    """Replace it, as with a crop, but do not write into it."""
    key: int

    @cached_property
    def random(self) -> np.random.Generator:
        """This item's own draws, which no other item and no number of ranks can change."""
        return np.random.default_rng([self.key, 0, self.sample])


class Step(Generic[Data]):
    """This rank's items of one step. A rank that has none runs a stand-in, which weighs nothing."""

    def __init__(self, job: Job, key: int, number: int, samples: range, data: Sequence[Data]) -> None:
        self.job, self.key = job, key
        self.number = number
        """From 1. Validation has 0, so that it makes the same draws every time."""
        self.count = len(samples)
        """The items of all ranks."""
        self.weight = float(job.world.rank < len(samples))
        self.items = [Item(*each, key) for each in zip(self.share(samples, job.world), data, strict=True)]

    @staticmethod
    def share(samples: range, world: World) -> range:
        return samples[world.rank :: world.size] or samples[:1]

    @cached_property
    def random(self) -> np.random.Generator:
        """Draws that are the same on all ranks."""
        return np.random.default_rng([self.key, 1, self.number])

    def by_shape(self) -> list[list[Item[Data]]]:
        """The items, in groups that can be stacked."""
        groups: dict[object, list[Item[Data]]] = {}
        for item in self.items:
            groups.setdefault(tuple(array.shape for array in arrays_of(item.data)), []).append(item)
        return list(groups.values())

    def stack(self, arrays: Iterable[np.ndarray]) -> Tensor:
        """[arrays, ...], on the device."""
        stacked = torch.from_numpy(np.stack(list(arrays)))
        return (
            stacked.pin_memory().to(self.job.device, non_blocking=True) if self.job.device.type == "cuda" else stacked
        )

    def sum(self, local: Tensor) -> Tensor:
        """From a sum over this rank's items, the sum over all items. All ranks must call this equally often.

        It is differentiable. A loss of the whole step that is made from it counts once for each item, so
        multiply that by `len(self.items)`.
        """
        ranks = self.job.ranks
        return local if ranks.size == 1 else gather_rows(torch.stack([local * int(self.weight)]), ranks).sum(0)
