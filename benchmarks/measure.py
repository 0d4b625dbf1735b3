"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

OURS = "ours"
SMALL_MODEL = {
    "layers": 4,
    "hidden": 128,
    "heads": 2,
    "kv_heads": 1,
    "experts": 16,
    "experts_per_token": 2,
    "expert_width": 64,
}
"""For benchmarks that time a whole run."""


@dataclass(frozen=True)
class Options:
    device: torch.device
    quick: bool = False
    """Only the headline cases."""
    only: str = ""
    """In the kernels' benchmarks, only the cases whose title holds this text."""

    def wants(self, title: str) -> bool:
        return self.only in title


@dataclass(frozen=True)
class Result:
    """One piece of work, as done by us and by each peer."""

    case: str
    seconds: dict[str, float]
    """Median time by contender. Names that begin with `OURS` are ours."""
    work: float | None = None
    unit: str = ""
    """`work` per second is reported in this unit, such as TFLOP/s."""
    notes: dict[str, str] = field(default_factory=dict)
    """Anything else worth knowing by contender, such as why a peer did not run."""

    def speedup(self, name: str) -> float | None:
        """How many times faster `name` was than the fastest peer."""
        peers = [seconds for other, seconds in self.seconds.items() if not other.startswith(OURS)]
        return min(peers) / self.seconds[name] if peers else None


def race(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 7, repeats: int | None = None
) -> dict[str, float]:
    """Median seconds per call. Contenders take turns, so that a change in the machine's load hits all alike.

    A turn is `repeats` calls, which ranks that talk to each other must agree on; by default, about 50 ms of them.
    """
    turns = {}
    for name, call in contenders.items():
        _time(call, 2, device)  # Compiles, tunes and fills the allocator.
        turns[name] = repeats or max(1, int(0.05 / _time(call, 1, device)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(_time(call, turns[name], device))
    return {name: statistics.median(values) for name, values in times.items()}


def _time(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats
