"""A sampler as a Ray actor runs it: on a thread of its own, so that it goes on writing while the trainer learns."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.rl.cluster_workers import MOMENT
from megatron_ernie.rl.pools import Sample, Turn
from megatron_ernie.rl.sampler import Blueprint, Sampler


class Packed(NamedTuple):
    """A tensor as a NumPy array of its bytes, which all replicas on a node read from one copy in Ray's store."""

    data: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Packed":
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return cls(data.numpy(), tensor.dtype, tuple(tensor.shape))

    def tensor(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # That the array is read-only.
            return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


class Replica:
    """Orders take effect in their order, between two runs of the model."""

    def open(self, folder: Path, blueprint: Blueprint, device: str) -> None:
        """Apart from the constructor, whose errors Ray reports only as text."""
        os.chdir(folder)
        self.settings = blueprint.config.rl.cluster
        torch.set_num_threads(self.settings.sampler_cpus)
        self.sampler = Sampler(blueprint, torch.device(device))
        self.orders, self.ended = SimpleQueue[Callable[[], None]](), SimpleQueue[dict[int, Sample]]()
        self.news = threading.Event()
        self.failure: Exception | None = None
        self.busy_since: float | None = None
        threading.Thread(target=self._serve, daemon=True).start()

    def load(self, weights: Mapping[str, Packed]) -> None:
        self.orders.put(lambda: self.sampler.load({name: each.tensor() for name, each in weights.items()}))

    def add(self, turns: Mapping[int, Turn]) -> None:
        def add_all() -> None:
            for key, turn in turns.items():
                self.sampler.add(key, turn)

        self.orders.put(add_all)

    def collect(self) -> dict[int, Sample]:
        """The turns that have ended, after a moment's wait for one. It raises if the thread has failed or hangs."""
        self.news.wait(MOMENT)
        self.news.clear()
        if self.failure:
            raise self.failure
        if (since := self.busy_since) and time.monotonic() - since > self.settings.wait_seconds:
            raise TimeoutError("one run of the model took more than rl.cluster.wait_seconds")
        return {key: sample for _ in range(self.ended.qsize()) for key, sample in self.ended.get().items()}

    def _serve(self) -> None:
        try:
            while True:
                self._work()
        except Exception as error:
            self.failure = error

    def _work(self) -> None:
        order = None if self.sampler.keys and self.orders.empty() else self.orders.get()
        self.busy_since = time.monotonic()
        if order:
            order()
        elif samples := self.sampler.step():
            self.ended.put(samples)
            self.news.set()
        self.busy_since = None
