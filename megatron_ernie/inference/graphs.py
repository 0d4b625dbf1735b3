"""Replaying the work of steps that only decode, whose time would otherwise go to Python and to launching kernels."""

import atexit
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ernie_kernels import Recording

T = TypeVar("T")
_CAPTURING = threading.Lock()
"""RL's samplers run in threads, and PyTorch allows a process one capture at a time."""


def bucket(count: int) -> int:
    """The next power of two. Steps are padded to it, so that a few graphs serve all sizes."""
    return 1 << max(count - 1, 0).bit_length()


class Graphs(Generic[T]):
    """Runs `function(*inputs)` through one graph for each shape of inputs, captured when that shape first comes.

    That is a CUDA graph on a GPU, and a `Recording` on a CPU. The function must not read a value on the host, and
    running it twice must do no harm. A result is valid until the next call, which uses its memory again.
    """

    def __init__(self, function: Callable[..., T], device: torch.device) -> None:
        self.function, self.device = function, device
        self.captured: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph | Recording, list[Tensor], T]] = {}
        if device.type == "cuda":
            self.pool = torch.cuda.graph_pool_handle()
            # Closing a process group waits for every graph that uses it to be gone.
            atexit.register(_release, weakref.ref(self))

    def __call__(self, *inputs: Tensor) -> T:
        shapes = tuple(each.shape for each in inputs)
        if shapes not in self.captured:
            self.captured[shapes] = self._capture(inputs)
        graph, places, result = self.captured[shapes]
        for place, each in zip(places, inputs, strict=True):
            place.copy_(each)
        graph.replay()
        return result

    def _capture(self, inputs: Sequence[Tensor]) -> tuple[torch.cuda.CUDAGraph | Recording, list[Tensor], T]:
        places = [each.to(self.device, copy=True) for each in inputs]
        # A capture may not compile a kernel, start cuBLAS, connect NCCL or cast weights, so a plain run does all that.
        self.function(*places)
        if self.device.type == "cpu":
            with _CAPTURING, Recording() as recording:
                return recording, places, self.function(*places)
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a query from NCCL's watchdog thread would break the capture.
        with _CAPTURING, torch.cuda.graph(graph, self.pool, _stream(self.device), capture_error_mode="thread_local"):
            return graph, places, self.function(*places)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch's own stream for captures would lie on whichever device captured first."""
    return torch.cuda.Stream(device)


def _release(alive: "weakref.ref[Graphs[Any]]") -> None:
    if graphs := alive():
        graphs.captured.clear()
