"""A group of ranks and its collectives. Each starts at once, returns a `Pending` result, and counts its bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ernie.parallel import direct
from megatron_ernie.parallel.ledger import Ledger

T = TypeVar("T")
Pending = Callable[[], T]
"""Call it once to wait for the result."""

# torch 2.13 renamed these two.
_all_gather = partial(getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor, async_op=True)
_reduce_scatter = partial(getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor, async_op=True)


@dataclass(eq=False)
class Group:
    """In a group of one, every collective returns its input."""

    name: str
    ranks: tuple[int, ...]
    index: int
    """This rank's place in `ranks`."""
    handle: dist.ProcessGroup | None = None
    ledger: Ledger = field(default_factory=Ledger)
    bytes_sent: int = 0
    """What this rank has sent to the others, with reductions and gathers counted as a ring sends them."""

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def _is_gloo(self) -> bool:
        return dist.get_backend(self.handle) == "gloo"

    def all_reduce(self, tensor: Tensor) -> Pending[Tensor]:
        """The sum over ranks, in place where `tensor` is contiguous."""
        if self.size == 1:
            return lambda: tensor
        tensor = tensor.contiguous()  # gloo reduces the wrong elements of a strided view.
        sent = 2 * tensor.nbytes * (self.size - 1) // self.size
        return self._start("an all-reduce", tensor, sent, partial(dist.all_reduce, async_op=True), tensor)

    def all_gather(self, part: Tensor, out: Tensor | None = None) -> Pending[Tensor]:
        """All ranks' parts, joined along the first dimension. `part` may be this rank's slice of `out`."""
        if self.size == 1:
            return lambda: part
        whole = part.new_empty(self.size * len(part), *part.shape[1:]) if out is None else out
        start = direct.all_gather if self._is_gloo else _all_gather
        return self._start("an all-gather", whole, part.nbytes * (self.size - 1), start, whole, part.contiguous())

    def reduce_scatter(self, whole: Tensor, out: Tensor | None = None) -> Pending[Tensor]:
        """This rank's slice of the sum over ranks. `out` may be that slice of `whole`."""
        if self.size == 1:
            return lambda: whole
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:]) if out is None else out
        start = direct.reduce_scatter if self._is_gloo else _reduce_scatter
        return self._start("a reduce-scatter", part, part.nbytes * (self.size - 1), start, part, whole.contiguous())

    def all_to_all(
        self, rows: Tensor, send_counts: Sequence[int] | None = None, receive_counts: Sequence[int] | None = None
    ) -> Pending[Tensor]:
        """Send `send_counts[i]` consecutive rows to rank i, or an equal share to each."""
        if self.size == 1:
            return lambda: rows
        received = rows.new_empty(len(rows) if receive_counts is None else sum(receive_counts), *rows.shape[1:])
        kept = len(rows) // self.size if send_counts is None else send_counts[self.index]
        start = partial(dist.all_to_all_single, async_op=True)
        buffers = _as_bytes(received), _as_bytes(rows.contiguous()), receive_counts, send_counts
        return self._start("an all-to-all", received, rows[kept:].nbytes, start, *buffers)

    def broadcast(self, tensors: dict[str, Tensor] | None, device: torch.device) -> dict[str, Tensor]:
        """The first rank's `tensors`, which lie on `device`. The other ranks pass None."""
        if self.size == 1:
            return {name: tensor.contiguous() for name, tensor in (tensors or {}).items()}
        shapes = [{name: (tensor.shape, tensor.dtype) for name, tensor in (tensors or {}).items()}]
        with self.ledger.talking(self._note("a broadcast")):
            dist.broadcast_object_list(shapes, self.ranks[0], self.handle, device)
        if tensors is None:
            tensors = {name: torch.empty(size, dtype=dtype, device=device) for name, (size, dtype) in shapes[0].items()}
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        for tensor in tensors.values():
            sent = tensor.nbytes * (self.index < self.size - 1)
            self._start("a broadcast", tensor, sent, partial(dist.broadcast, async_op=True), tensor, self.ranks[0])()
        return tensors

    def send_receive(self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]) -> Pending[None]:
        """Point-to-point transfers that advance as one batch. Each is a contiguous tensor and the peer's index."""
        operations = [dist.P2POp(dist.isend, tensor, self.ranks[peer], self.handle) for tensor, peer in sends]
        operations += [dist.P2POp(dist.irecv, tensor, self.ranks[peer], self.handle) for tensor, peer in receives]
        for pair in [(self.index, peer) for _, peer in sends] + [(peer, self.index) for _, peer in receives]:
            operation = self._note("a transfer", pair)
        with self.ledger.talking(operation):
            works = dist.batch_isend_irecv(operations)
        self.bytes_sent += sum(tensor.nbytes for tensor, _ in sends)

        def wait() -> None:
            with self.ledger.talking(operation):
                for work in works:
                    work.wait()
            operations.clear()  # They have kept the tensors alive.

        return wait

    def _start(
        self, kind: str, result: Tensor, sent: int, collective: Callable[..., Any], *args: Any
    ) -> Pending[Tensor]:
        with self.ledger.talking(operation := self._note(kind)):
            work = collective(*args, group=self.handle)
        self.bytes_sent += sent

        def wait() -> Tensor:
            with self.ledger.talking(operation):
                work.wait()
            return result

        return wait

    def _note(self, kind: str, pair: tuple[int, int] | None = None) -> str:
        """Count an operation of the whole group, or of a `pair` of sender and receiver. Returns what to call it."""
        assert self.handle is not None
        return self.ledger.note(f"{self.handle.group_name}{pair or ''}", self.name, kind)


def _as_bytes(tensor: Tensor) -> Tensor:
    """gloo knows no FP8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
