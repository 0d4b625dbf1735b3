"""A micro-batch as one rank sees it."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from ernie_kernels import ColumnMask, flashmask_attention, rotary_table
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.parallel.context import Share, balanced_owners, chunk_size, fetch_chunks
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import Batch


class Rows:
    """The micro-batch's sequences end to end, padded to split evenly, and cut down to this rank's part.

    `batch` holds the rows of this CP rank, which all of its TP ranks see inside attention and dense layers.
    `own` holds this TP rank's share of them, which is all that it sees between layers and in the experts.
    """

    choices: list[Tensor] | None = None
    """If it is a list, each MoE layer adds the experts [own rows, k] that it chose."""

    def __init__(self, batch: Batch, settings: ModelSettings, mesh: Mesh) -> None:
        self.settings, self.route = settings, None
        cp, tp, length = mesh.cp, mesh.tp, batch.tokens.numel()
        chunk = chunk_size(length, cp.size) if cp.size > 1 else 1
        self.batch = batch.join(multiple=cp.size * math.lcm(chunk, tp.size))
        self.intervals = self.batch.intervals
        if cp.size > 1:
            intervals = self.intervals[0].cpu().numpy()
            share = Share.of(intervals, balanced_owners(intervals, chunk, cp.size), cp.index)
            self.batch = self.batch.take(torch.from_numpy(share.rows).to(mesh.device))
            self.intervals = torch.from_numpy(share.intervals)[None].to(mesh.device)
            self.route = share.route(cp, mesh.device)
        self.count = self.batch.tokens.numel() // tp.size
        self.own = self.batch.take(slice(tp.index * self.count, (tp.index + 1) * self.count))

    @cached_property
    def mask(self) -> ColumnMask:
        return ColumnMask(self.intervals, queries=self.batch.tokens.numel())

    @cached_property
    def rotary(self) -> Tensor:
        settings = self.settings
        return rotary_table(self.batch.positions, settings.head_dim, settings.rope_base, settings.rope_scaling)

    def attention(self, layer: nn.Module, key: Tensor, value: Tensor) -> Callable[[Tensor], Tensor]:
        """From `layer`'s keys and values, the function that attends its queries. All are [1, rows, heads, dim].

        Other ranks' keys travel while the caller prepares the queries.
        """
        if self.route is None:
            return lambda query: flashmask_attention(query, key, value, self.mask)
        pending = fetch_chunks(self.route, key[0], value[0])

        def attend(query: Tensor) -> Tensor:
            keys, values = pending()
            return flashmask_attention(query, keys[None], values[None], self.mask)

        return attend
