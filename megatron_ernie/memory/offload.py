"""Adaptive offload: saved activations move to the host when an allocation fails, and only then.

The op that failed runs again, so nothing around it, and no other rank, learns of it. Catching every op costs host
time, so that begins only once the rank is close to full.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

from megatron_ernie.memory.meter import OpMode
from megatron_ernie.memory.room import Room
from megatron_ernie.parallel.host import host_memory

SLACK = 1 / 16
"""The share of the memory that is left for what no estimate knows, such as pages that are partly used."""
HOST_SHARE = 1 / 4
"""Of the rank's share of the host's memory. PyTorch rounds each pinned block up to a power of two."""


class Kept:
    """A tensor that was saved for backward. Call it to get it back."""

    __slots__ = ("__weakref__", "arrival", "offload", "parcel", "tensor", "turn", "view")
    view: tuple[torch.dtype, torch.Size, tuple[int, ...], int]
    """Where it lies in its parcel."""

    def __init__(self, offload: "Offload", tensor: Tensor, turn: tuple[int, int]) -> None:
        self.offload, self.turn = offload, turn
        self.tensor: Tensor | None = tensor.data
        self.parcel: Parcel | None = None
        self.arrival: torch.cuda.Event | None = None

    def __call__(self) -> Tensor:
        if self.parcel:
            self.offload.fetch(self.parcel)
        tensor = self.landed()
        if self.offload.parcels:
            self.offload.fetch_ahead(self.turn[0])
        return tensor

    def landed(self) -> Tensor:
        """The tensor on the device, safe for the current stream to read."""
        if self.arrival is not None:
            self.arrival.wait()
        assert self.tensor is not None
        return self.tensor


@dataclass(eq=False)
class Parcel:
    """One storage on the host, and the saved tensors that lie in it."""

    data: Tensor
    members: WeakSet[Kept]
    turn: tuple[int, int]


class Offload(OpMode):
    """Holds one rank's saved tensors. Backward asks for them in the order of their `turn`."""

    def __init__(self, room: Room) -> None:
        super().__init__()
        self.room, self.host_limit = room, HOST_SHARE * host_memory()
        self.stream = torch.cuda.Stream(room.device) if room.device.type == "cuda" else None
        self.kept, self.parcels, self.serials = WeakSet[Kept](), WeakSet[Parcel](), itertools.count(step=-1)
        self.due = 0
        """The place in the schedule of the backward pass for which tensors are now saved."""
        self.moved = self.fetched_ahead = 0
        """Bytes, in the latest step."""
        self.catching, self.reserve, self.load, self.exits = False, 0, 1.0, ExitStack()

    @contextmanager
    def step(self, reserve: int) -> Iterator[None]:
        """`reserve` is the most bytes that are allocated between two calls of `expect`, with even routing."""
        self.moved = self.fetched_ahead = 0
        self.catching, self.reserve, self.load = False, reserve, 1.0
        with saved_tensors_hooks(self.keep, Kept.__call__), self.exits:
            self.expect()
            yield

    def expect(self, load: float = 1.0) -> None:
        """Catch failures from now to the step's end, if work of `load` times the even one might not fit.

        Call it in forward only: autograd gives each node of backward the modes with which that began.
        """
        self.load = max(self.load, load)  # The backward pass of an earlier spike may still be to come.
        if not self.catching and self.room.free < self.load * self.reserve + SLACK * self.room.capacity:
            self.catching = True
            self.exits.enter_context(self.room.enforced())
            self.exits.enter_context(self)

    def keep(self, tensor: Tensor) -> Kept:
        kept = Kept(self, tensor, (self.due, next(self.serials)))
        self.kept.add(kept)
        return kept

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        while True:
            try:
                return func(*args, **(kwargs or {}))
            except torch.OutOfMemoryError as error:
                # A collective gets its buffers from earlier ops. Should one fail all the same, it may have begun.
                if func.namespace == "c10d" or not self.release(self.room.lacking(error)):
                    raise

    def release(self, size: int) -> bool:
        """Move `size` bytes to the host, of those that are needed last. False if nothing could move."""
        before, away = self.moved, sum(parcel.data.nbytes for parcel in self.parcels)
        for members in sorted(self._movable(), key=_first_turn, reverse=True):
            if self.moved - before >= size or away + self.moved - before >= self.host_limit:
                break
            self._send(members)
        return self.moved > before

    def fetch(self, parcel: Parcel) -> None:
        """Start to bring a parcel back, beside the compute."""
        flat, arrival = torch.empty_like(parcel.data, device=self.room.device), None
        if self.stream is None:
            flat.copy_(parcel.data)
        else:
            self.stream.wait_stream(torch.cuda.current_stream())  # Earlier work may still use this memory.
            with _disable_current_modes(), torch.cuda.stream(self.stream):
                flat.copy_(parcel.data, non_blocking=True)
                flat.record_stream(self.stream)  # Backward may drop it unread, while the copy is under way.
            arrival = self.stream.record_event()
        self.parcels.discard(parcel)
        for kept in parcel.members:
            dtype, *place = kept.view
            kept.tensor = flat.view(dtype).as_strided(*place).data  # type: ignore[arg-type]
            kept.parcel, kept.arrival = None, arrival

    def fetch_ahead(self, due: int) -> None:
        """Bring back what the backward pass `due` needs next, as far as that leaves it room to work."""
        for parcel in sorted((each for each in self.parcels if each.turn[0] == due), key=lambda each: each.turn):
            if self.room.free < parcel.data.nbytes + self.reserve / 2:
                return
            self.fetch(parcel)
            self.fetched_ahead += parcel.data.nbytes

    def _movable(self) -> Iterator[list[Kept]]:
        """By storage, the tensors that nothing but backward holds. That leaves out weights, masks and all in use."""
        by_storage = defaultdict(list)
        for kept in self.kept:
            if kept.tensor is not None and kept.tensor.device.type == self.room.device.type and kept.tensor.numel():
                by_storage[kept.tensor.untyped_storage()].append(kept)
        others = _holders(_LONE.untyped_storage()) - 1
        return (members for storage, members in by_storage.items() if _holders(storage) == len(members) + others)

    def _send(self, members: list[Kept]) -> None:
        first = members[0].landed()
        size = first.untyped_storage().nbytes()
        if self.stream is None:
            data = torch.from_numpy(np.empty(size, np.uint8))  # Made by no op, so it is outside the budget.
        else:
            data = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        # On the stream of the compute, so whatever takes this memory next comes after the copy.
        data.copy_(first.as_strided([size // first.itemsize], [1], 0).view(torch.uint8), non_blocking=True)
        parcel = Parcel(data, WeakSet(members), _first_turn(members))
        for kept in members:
            tensor, kept.tensor, kept.parcel = kept.landed(), None, parcel
            kept.view = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        self.parcels.add(parcel)
        self.moved += size


_LONE = torch.empty(1)


def _holders(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def _first_turn(members: list[Kept]) -> tuple[int, int]:
    return min(kept.turn for kept in members)
