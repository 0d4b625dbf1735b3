"""Expert parallelism: dropless dispatch in two hops.

A token crosses the network once for each node that holds one of its experts, to the rank at its sender's place in
that node, and fans out from there once for each rank. Results take the same way back and are summed at each hop.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ernie_kernels import count_experts, dequantize_rows, quantize_rows
from megatron_ernie.parallel.collectives import start_transfer
from megatron_ernie.parallel.group import Group, Pending
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.route import Route, mark_columns


class Dispatch:
    """One layer's round trip of tokens to their experts' ranks. With EP 1 nothing moves."""

    def __init__(self, mesh: Mesh, experts: int, fp8: bool, on_load: Callable[[float], None] | None = None) -> None:
        """Before any row moves, `on_load` is told the most that this rank will handle, over its own choices."""
        self.mesh, self.fp8, self.on_load = mesh, fp8, on_load
        self.experts_per_rank = experts // mesh.layout.ep
        self.hops = [group for group in (mesh.ep_across, mesh.ep_within) if group.size > 1]
        self.routes: list[Route] = []
        self.choices: int | None = None
        """How many of the ids that arrive are for this rank's experts. A token brings all its k along."""

    def send(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Pending[tuple[Tensor, Tensor, Tensor]]:
        """The tokens for this rank's experts, with ids that count from its first expert, and their routing weights."""
        if not self.hops:
            return lambda: (x, expert_ids, weights)
        return start_transfer(self._deliver, self._collect_grads, x, expert_ids, weights)

    def combine(self, y: Tensor) -> Tensor:
        """For each of this rank's own tokens, the sum of all ranks' results `y`."""
        if not self.hops:
            return y
        (combined,) = start_transfer(self._collect, self._spread, y)()
        return combined

    def choices_in(self, parts: Sequence[Tensor]) -> Sequence[int | None]:
        """As `choices`, for each part of the ids that have arrived. With EP this is a second host sync."""
        if not self.hops:
            return [None] * len(parts)
        return torch.stack([count_experts(ids, self.experts_per_rank).sum() for ids in parts]).tolist()

    def _deliver(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Pending[tuple[Tensor, Tensor, Tensor]]:
        counts, dtype = self._count(expert_ids), x.dtype
        if self.on_load:
            rows = max(sum(side) for sides in counts.values() for side in sides)
            self.on_load(max(rows, self.choices or 0) / max(1, expert_ids.numel()))

        def hop(group: Group, ids: Tensor, *payload: Tensor) -> Pending[tuple[Tensor, ...]]:
            self.routes.append(Route(group, self._wanted(ids, group), *counts[group]))
            return self.routes[-1].send(ids, *payload)

        first = hop(self.hops[0], expert_ids, weights, *(quantize_rows(x) if self.fp8 else (x,)))

        def wait() -> tuple[Tensor, Tensor, Tensor]:
            arrived = first()
            for group in self.hops[1:]:
                arrived = hop(group, *arrived)()
            ids, weights, *rows = arrived
            # The scales are powers of two, so the experts' own cast gives back the very values that were sent.
            x = dequantize_rows(rows[0], rows[1], dtype) if self.fp8 else rows[0]
            return x, ids - self.mesh.ep_index * self.experts_per_rank, weights

        return wait

    def _wanted(self, expert_ids: Tensor, group: Group) -> Tensor:
        """bool [tokens, ranks of `group`]: where each token goes on that hop."""
        ranks, per_node = expert_ids // self.experts_per_rank, self.mesh.ep_within.size
        if group is self.mesh.ep_across:
            return mark_columns(ranks // per_node, group.size)
        return mark_columns(ranks - self.mesh.ep_across.index * per_node, group.size)

    def _count(self, expert_ids: Tensor) -> dict[Group, tuple[list[int], list[int]]]:
        """How many tokens this rank sends and receives on each hop. This is the layer's one host sync."""
        across, within = self.mesh.ep_across, self.mesh.ep_within
        ranks, grid = expert_ids // self.experts_per_rank, (across.size, within.size)
        wanted = mark_columns(ranks, across.size * within.size).unflatten(1, grid)
        to_nodes, choices = wanted.any(2).sum(0), count_experts(ranks, across.size * within.size).view(grid)
        from_nodes = across.all_to_all(torch.cat([to_nodes[:, None], wanted.sum(0), choices], dim=1))()
        to_ranks = from_nodes[:, 1:].sum(0).view(2, -1).T  # Tokens and choices.
        from_ranks = within.all_to_all(to_ranks)()
        parts = [to_nodes, from_nodes[:, 0], to_ranks[:, 0], *from_ranks.T]
        counts = [part.tolist() for part in torch.cat(parts).cpu().split([len(part) for part in parts])]
        self.choices = sum(counts[4])
        return {across: (counts[0], counts[1]), within: (counts[2], counts[3])}

    def _spread(self, rows: Tensor) -> Pending[tuple[Tensor, ...]]:
        for route in self.routes[:-1]:
            (rows,) = route.send(rows)()
        return self.routes[-1].send(rows)

    def _collect(self, *tensors: Tensor) -> Pending[tuple[Tensor, ...]]:
        for route in self.routes[:0:-1]:
            tensors = route.collect(*tensors)()
        return self.routes[0].collect(*tensors)

    def _collect_grads(self, grad_x: Tensor, grad_weights: Tensor) -> Pending[tuple[Tensor, None, Tensor]]:
        pending = self._collect(grad_x, grad_weights)

        def wait() -> tuple[Tensor, None, Tensor]:
            grad_x, grad_weights = pending()
            return grad_x, None, grad_weights

        return wait
