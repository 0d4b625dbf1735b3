"""An engine step as the model's layers see it: ragged spans of rows end to end, attending to the cache."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ernie_kernels import ColumnMask, decode_attention, flashmask_attention
from megatron_ernie.inference.cache import PAGE, Cache, count_pages
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.batch import Batch


class Span(NamedTuple):
    """Consecutive positions of one request. Each sees itself and all before it."""

    tokens: list[int]
    start: int
    pages: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def decodes(self) -> bool:
        """Whether it is a token, or a token and its draft. A tile of attention would be wasted on so few rows."""
        return len(self.tokens) <= 2


class Plan(NamedTuple):
    """A step as tensors. The rows that decode come first, then those that prefill, then padding."""

    fields: Tensor
    """int64 [4, rows]: each row's token, position, slot in the cache, and how many keys it sees (0 on padding)."""
    page_table: Tensor
    """int32 [decoding rows, pages]. Where no row prefills, padding decodes too."""
    prefill_keys: Tensor
    """int64 [3, keys]: the slot of each key that prefilling rows see, and those rows [start, end) among them."""

    @classmethod
    def of(cls, spans: Sequence[Span], rows: int, pages: int = 1) -> "Plan":
        """On the host, padded to `rows`, and with a page table at least `pages` wide."""
        decoding = [span for span in spans if span.decodes]
        places = [(span, position) for span in decoding for position in range(span.start, span.end)]
        width = max([pages, *(count_pages(span.end) for span in decoding)])
        page_table = np.zeros((rows if len(decoding) == len(spans) else len(places), width), np.int32)
        fields = np.zeros((4, rows), np.int64)
        for row, (span, position) in enumerate(places):
            page_table[row, : len(span.pages)] = span.pages[:width]
            fields[:, row] = span.tokens[position - span.start], position, _slots(span, position), position + 1

        row, keys = len(places), [np.empty((3, 0), np.int64)]
        for span in spans[len(decoding) :]:
            seen, first, count = np.arange(span.end), row - len(places), len(span.tokens)
            own, slots = seen[span.start :], _slots(span, seen)
            fields[:, row : row + count] = span.tokens, own, slots[span.start :], own + 1
            keys.append(np.stack([slots, first + (seen - span.start).clip(0), np.full_like(seen, first + count)]))
            row += count
        return cls(*map(torch.from_numpy, (fields, page_table, np.concatenate(keys, axis=1))))

    def to(self, device: torch.device) -> "Plan":
        return Plan(*(tensor.to(device) for tensor in self))


def _slots(span: Span, positions: np.ndarray | int) -> np.ndarray:
    return span.pages[positions // PAGE] * PAGE + positions % PAGE


class CachedRows(Rows):
    """Nothing here reads a tensor's values on the host, so a step that only decodes can be a CUDA graph."""

    def __init__(self, plan: Plan, cache: Cache, backbone: Backbone) -> None:
        self.plan, self.cache, self.settings, self.choices = plan, cache, backbone.settings, []
        tokens, positions, self.slots, lengths = plan.fields.unbind()
        self.decoding, self.count = len(plan.page_table), len(tokens) // backbone.tp.size
        self.lengths = lengths[: self.decoding].int()
        nothing = tokens.new_empty(1, len(tokens), 0)
        self.batch = self.own = Batch(
            tokens=tokens[None],
            positions=positions.float().view(1, -1, 1).expand(-1, -1, 3),
            intervals=nothing,
            targets=nothing,
            weights=nothing,
            real=lengths[None] > 0,
        )
        if backbone.tp.size > 1:
            self.own = self.batch.take(slice(backbone.tp.index * self.count, (backbone.tp.index + 1) * self.count))

    @cached_property
    def mask(self) -> ColumnMask:
        intervals = self.plan.prefill_keys[1:].T.int().contiguous()
        return ColumnMask(intervals[None, :, None], queries=len(self.slots) - self.decoding)

    def attention(self, layer: nn.Module, key: Tensor, value: Tensor) -> Callable[[Tensor], Tensor]:
        keys, values = self.cache.layers[layer]
        keys.flatten(0, 1).index_copy_(0, self.slots, key[0])
        values.flatten(0, 1).index_copy_(0, self.slots, value[0])
        return partial(self._attend, keys, values)

    def _attend(self, keys: Tensor, values: Tensor, query: Tensor) -> Tensor:
        parts = []
        if self.decoding:
            decoded = decode_attention(query[0, : self.decoding], keys, values, self.plan.page_table, self.lengths)
            parts.append(decoded[None])
        if self.decoding < query.shape[1]:
            key, value = (pages.flatten(0, 1).index_select(0, self.plan.prefill_keys[0]) for pages in (keys, values))
            parts.append(flashmask_attention(query[:, self.decoding :], key[None], value[None], self.mask))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
