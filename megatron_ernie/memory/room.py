"""How much memory a rank has left, on a card or under a budget."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor

from megatron_ernie.memory.meter import Meter

GIB = 2**30
UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": GIB}
OUTSIDE = GIB // 2
"""What a full card still needs outside PyTorch's allocator: for kernels that load at their first use, for cuBLAS on
autograd's thread, and for mapping pinned memory. A failure there could not be retried."""


class Shortage(torch.OutOfMemoryError):
    """A step failed for want of memory, after all that could move had moved."""

    def __init__(self, needed: int, capacity: int) -> None:
        super().__init__(f"the step needed at least {format_bytes(needed)}, and there are {format_bytes(capacity)}")
        self.needed, self.capacity = needed, capacity


class Room:
    """A card, as PyTorch's allocator sees it. On a CPU a `Meter` stands in, which is told of the `resident` tensors."""

    def __init__(self, device: torch.device, budget: int | None, resident: Iterable[Tensor] = ()) -> None:
        self.device, self.capacity = device, budget or 0
        self.meter = None if device.type == "cuda" else Meter(budget)
        if self.meter:
            self.meter.count(resident)
            return
        self.total = torch.cuda.get_device_properties(device).total_memory
        if budget:
            torch.cuda.set_per_process_memory_fraction(min(1.0, budget / self.total), device)

    @property
    def free(self) -> int:
        if self.meter:
            return self.capacity - self.meter.used
        # The free parts of a fixed segment serve no large request. Those of an expandable one are not counted here.
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return self.capacity - sum(stats[kind]["all"]["current"] for kind in ("active_bytes", "inactive_split_bytes"))

    def lacking(self, error: torch.OutOfMemoryError) -> int:
        """By how many bytes the allocation that has just raised `error` missed: at least 1."""
        asked = re.search(r"Tried to allocate ([\d.]+) (bytes|[KMG]iB)", str(error))
        return max(1, int(float(asked[1]) * UNITS[asked[2]]) - self.free) if asked else 1

    @contextmanager
    def step(self) -> Iterator[None]:
        """Running out of memory in this block is a `Shortage`."""
        if not self.meter:
            # NCCL, and other processes, take memory that PyTorch does not know of.
            within_reach = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - OUTSIDE
            self.capacity = max(0, min(within_reach, int(self._fraction() * self.total)))
        try:
            with self.meter or nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            raise Shortage(self.capacity + self.lacking(error), self.capacity) from error

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """In this part of a step, an allocation past the capacity fails although the card could serve it."""
        with ExitStack() as stack:
            if not self.meter:
                stack.callback(torch.cuda.set_per_process_memory_fraction, self._fraction(), self.device)
                torch.cuda.set_per_process_memory_fraction(self.capacity / self.total, self.device)
            yield

    def _fraction(self) -> float:
        """Of the card, that the budget or the user's own settings allow."""
        return min(1.0, torch.cuda.get_per_process_memory_fraction(self.device))


def format_bytes(size: float) -> str:
    unit = next((unit for unit in ("GiB", "MiB") if size >= UNITS[unit]), "KiB")
    return f"{size / UNITS[unit]:,.2f} {unit}"
