"""Attention masks stored by column: for each key, the few runs of query rows that see it."""

from typing import Self

import torch
from torch import Tensor

from ernie_kernels.attention.plan import plan_tiles

MAX_INTERVALS = 3
MAX_LENGTH = 2**21
"""The tile lists grow with queries x keys, and take 2 GiB a sequence here."""


class ColumnMask:
    """Query i sees key j if `start <= i < end` for any (start, end) in `intervals[batch, j]`.

    `intervals` is int32 [batch, keys, R, 2] with R from 1 to 3; a batch of 1 serves any batch. A key's intervals may
    be empty, overlap, come in any order and reach outside the `queries` rows (by default, as many as there are keys).
    Making a mask plans its tiles, so make one for each batch and give it to every layer.
    """

    def __init__(self, intervals: Tensor, queries: int | None = None) -> None:
        if intervals.dtype != torch.int32:
            raise ValueError(f"intervals must be int32, not {intervals.dtype}; convert them with .int()")
        if intervals.dim() != 4 or intervals.shape[3] != 2 or not 1 <= intervals.shape[2] <= MAX_INTERVALS:
            raise ValueError(
                f"intervals must be [batch, keys, R, 2] with R from 1 to {MAX_INTERVALS}, not {list(intervals.shape)}"
            )
        self.intervals = intervals
        self.queries = self.keys if queries is None else queries
        _check_length("queries", self.queries)
        _check_length("keys", self.keys)
        self.bounds, self.by_query, self.by_key = plan_tiles(intervals, self.queries)

    @property
    def batch(self) -> int:
        return self.intervals.shape[0]

    @property
    def keys(self) -> int:
        return self.intervals.shape[1]

    @classmethod
    def causal(cls, keys: int, queries: int | None = None, *, device: torch.device | str | None = None) -> Self:
        """Each query sees the keys up to its own. The last query belongs to the last key, as with a KV cache."""
        queries = keys if queries is None else queries
        _check_length("queries", queries)
        _check_length("keys", keys)
        start = torch.arange(queries - keys, queries, dtype=torch.int32, device=device)
        return cls(_stack_intervals(start, torch.full_like(start, queries))[None], queries)

    @classmethod
    def from_cu_seqlens(cls, cu_seqlens: Tensor, length: int | None = None, *, causal: bool = True) -> Self:
        """Documents packed into one sequence, where document n takes the rows from cu_seqlens[n] to cu_seqlens[n + 1].

        The offsets must not decrease. Rows outside every document are padding: they see nothing and are not seen.
        `length` defaults to the last offset; give it to avoid a host sync, and under `torch.compile`.
        """
        if cu_seqlens.dim() != 1 or len(cu_seqlens) == 0 or cu_seqlens.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"cu_seqlens must be int32 or int64 [documents + 1], not {cu_seqlens.dtype} {list(cu_seqlens.shape)}"
            )
        if length is None:
            if (cu_seqlens.diff() < 0).any():
                raise ValueError("cu_seqlens must not decrease: give the running sum of the lengths, from 0")
            length = int(cu_seqlens[-1])
        _check_length("length", length)
        offsets = cu_seqlens.int().contiguous()
        key = torch.arange(length, dtype=torch.int32, device=offsets.device)
        following = torch.searchsorted(offsets, key, right=True)
        start, end = offsets[(following - 1).clamp(min=0)], offsets[following.clamp(max=len(offsets) - 1)]
        return cls(_stack_intervals(torch.maximum(start, key) if causal else start, end)[None])

    @classmethod
    def from_flashmask(cls, startend_row_indices: Tensor, *, causal: bool, queries: int | None = None) -> Self:
        """From FlashMask's int32 [batch, 1, keys, columns], whose columns (a, b, c, d) name each key's hidden rows.

        Causal, besides the rows above the diagonal: 1 column hides [a, queries), and 2 hide [a, b).
        Not causal: 2 columns hide [a, queries) and [0, b), and 4 hide [a, b) and [c, d).
        The diagonal is that of `ColumnMask.causal`.
        """
        shape, allowed = startend_row_indices.shape, (1, 2) if causal else (2, 4)
        if len(shape) != 4 or shape[1] != 1 or shape[3] not in allowed or startend_row_indices.dtype != torch.int32:
            raise ValueError(
                f"with causal={causal}, startend_row_indices must be int32 [batch, 1, keys, {allowed[0]} or "
                f"{allowed[1]}] (all heads share a mask), not {startend_row_indices.dtype} {list(shape)}"
            )
        keys = shape[2]
        queries = keys if queries is None else queries
        columns = startend_row_indices[:, 0].unbind(2)
        top, bottom = torch.zeros_like(columns[0]), torch.full_like(columns[0], queries)
        if causal:
            diagonal = top + torch.arange(queries - keys, queries, dtype=torch.int32, device=top.device)
            below = () if len(columns) == 1 else (torch.maximum(diagonal, columns[1]), bottom)
            return cls(_stack_intervals(diagonal, columns[0], *below), queries)
        if len(columns) == 2:
            return cls(_stack_intervals(columns[1], columns[0]), queries)
        a, b, c, d = columns
        # A visible row is before or after each hidden interval. Of the two ways to lie between them, one suffices.
        between = torch.where(c < a, d, b), torch.maximum(a, c)
        return cls(_stack_intervals(top, torch.minimum(a, c), *between, torch.maximum(b, d), bottom), queries)

    def to_dense(self) -> Tensor:
        """bool [batch, queries, keys], true where the query sees the key."""
        row = torch.arange(self.queries, device=self.intervals.device)[:, None, None]
        start, end = self.intervals[:, None].unbind(-1)
        return ((start <= row) & (row < end)).any(-1)

    def visible_pairs(self) -> Tensor:
        """int64 [batch]: how many (query, key) pairs are visible."""
        return self.bounds[:, :, 1].sum((1, 2))


def _stack_intervals(*edges: Tensor) -> Tensor:
    """[..., R, 2] from start, end, start, end, ..."""
    return torch.stack(edges, dim=-1).unflatten(-1, (-1, 2))


def _check_length(name: str, length: int) -> None:
    if not 0 <= length <= MAX_LENGTH:
        raise ValueError(f"a mask's {name} must be from 0 to {MAX_LENGTH:,}, not {length}")
