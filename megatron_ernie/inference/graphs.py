"""CUDA graphs for steps that only decode, whose time would otherwise go to launching kernels."""

import atexit
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from megatron_ernie.inference.rows import Plan

T = TypeVar("T")
_CAPTURING = threading.Lock()
"""RL's samplers run in threads, and PyTorch allows a process one capture at a time."""


def bucket(count: int) -> int:
    """The next power of two. Steps are padded to it, so that a few graphs serve all sizes."""
    return 1 << max(count - 1, 0).bit_length()


class Graphs(Generic[T]):
    """Runs `function(plan)` through one graph for each shape of plan, captured when that shape first comes.

    The function must not sync with the host, and running it twice must do no harm. A result is valid until the next
    call, because the graphs share their memory.
    """

    def __init__(self, function: Callable[[Plan], T], device: torch.device) -> None:
        self.function, self.device = function, device
        self.pool = torch.cuda.graph_pool_handle()
        self.captured: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Plan, T]] = {}
        # Closing a process group waits for every graph that uses it to be gone.
        atexit.register(_release, weakref.ref(self))

    def __call__(self, plan: Plan) -> T:
        shape = plan.page_table.shape
        if shape not in self.captured:
            self.captured[shape] = self._capture(plan.to(self.device))
        graph, inputs, result = self.captured[shape]
        for fixed, fresh in zip(inputs, plan, strict=True):
            fixed.copy_(fresh)
        graph.replay()
        return result

    def _capture(self, inputs: Plan) -> tuple[torch.cuda.CUDAGraph, Plan, T]:
        # A capture may not compile a kernel, start cuBLAS or connect NCCL, so a plain run does all that first.
        self.function(inputs)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a query from NCCL's watchdog thread would break the capture.
        with _CAPTURING, torch.cuda.graph(graph, self.pool, _stream(self.device), capture_error_mode="thread_local"):
            result = self.function(inputs)
        return graph, inputs, result


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own stream for captures would lie on whichever device captured first."""
    return torch.cuda.Stream(device)


def _release(alive: "weakref.ref[Graphs[Any]]") -> None:
    if graphs := alive():
        graphs.captured.clear()
