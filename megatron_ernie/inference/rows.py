"""An engine step as the model's layers see it: ragged spans of rows end to end, attending to the cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ernie_kernels import ColumnMask, decode_attention, flashmask_attention
from megatron_ernie.inference.cache import PAGE, Cache, count_pages
from megatron_ernie.inference.lane import Span
from megatron_ernie.inference.sampling import Draw, choose, gumbel_noise
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.batch import Batch, Media, to_device
from megatron_ernie.sequence.document import NO_CODE


class Plan(NamedTuple):
    """A step as tensors. The rows that decode come first, then those that prefill, then padding."""

    fields: Tensor
    """int64 [4, rows]: each row's token, index, slot in the cache, and how many keys end with it (0 on padding)."""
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
            lane = span.lane
            page_table[row, : len(lane.pages)] = lane.pages[:width]
            token = span.tokens[position - span.start]
            fields[:, row] = token, position + lane.shift, _slots(span, position), position + 1

        row, keys = len(places), [np.empty((3, 0), np.int64)]
        for span in spans[len(decoding) :]:
            cached, first, count = np.arange(span.end), row - len(places), len(span.tokens)
            own, slots, (starts, ends) = cached[span.start :], _slots(span, cached), span.seen_by()
            fields[:, row : row + count] = span.tokens, own + span.lane.shift, slots[span.start :], own + 1
            keys.append(np.array([slots, first + starts, first + ends]).compress(starts < ends, axis=1))
            row += count
        return cls(*map(torch.from_numpy, (fields, page_table, np.concatenate(keys, axis=1))))

    def to(self, device: torch.device) -> "Plan":
        return Plan(*(tensor.to(device) for tensor in self))


def _slots(span: Span, positions: np.ndarray | int) -> np.ndarray:
    return span.lane.pages[positions // PAGE] * PAGE + positions % PAGE


class StepMedia(NamedTuple):
    """What a step has besides its plan, if any of its rows are media."""

    positions: Tensor
    """fp32 [rows, 3]."""
    media: dict[str, Media]
    speaking: Mapping[int, Draw]
    """By row, how the next frame of sound is sampled."""

    @classmethod
    def of(cls, spans: Sequence[Span], plan: Plan, speaking: Mapping[int, Draw], device: torch.device) -> "StepMedia":
        """From a plan on the host."""
        positions, first = plan.fields[1].numpy().astype(np.float32)[:, None].repeat(3, axis=1), 0
        kinds: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        for span in spans:
            if (layout := span.lane.layout) and span.start < layout.media_end:
                positions[first : first + len(span.tokens)] = layout.positions[span.start : span.end]
                for kind, rows, values in layout.media_between(span.start, span.end):
                    for name, value in {"rows": rows + (first - span.start), **values}.items():
                        kinds[kind][name].append(value)
            first += len(span.tokens)
        media = {}
        for kind, parts in kinds.items():
            joined = {name: torch.from_numpy(np.concatenate(each)) for name, each in parts.items()}
            media[kind] = Media(joined.pop("rows"), {name: to_device(each, device) for name, each in joined.items()})
        return cls(to_device(torch.from_numpy(positions), device), media, speaking)


class CachedRows(Rows):
    """Nothing here reads a tensor's values on the host, so a step that only decodes text can be replayed."""

    def __init__(self, plan: Plan, cache: Cache, backbone: Backbone, step: StepMedia | None = None) -> None:
        self.plan, self.cache, self.settings, self.choices = plan, cache, backbone.settings, []
        tokens, positions, self.slots, lengths = plan.fields.unbind()
        self.decoding, self.count = len(plan.page_table), len(tokens) // backbone.tp.size
        self.lengths = lengths[: self.decoding].int()
        nothing = tokens.new_empty(1, len(tokens), 0)
        self.batch = self.own = Batch(
            tokens=tokens[None],
            positions=step.positions[None] if step else positions.float().view(1, -1, 1).expand(-1, -1, 3),
            intervals=nothing,
            targets=nothing,
            weights=nothing,
            real=lengths[None] > 0,
            media=step.media if step else {},
        )
        first = backbone.tp.index * self.count
        if backbone.tp.size > 1:
            self.own = self.batch.take(slice(first, first + self.count))
        self.draws = [draw for row, draw in step.speaking.items() if 0 <= row - first < self.count] if step else []
        """Of own rows that speak."""
        self.codes: list[tuple[Tensor, Tensor]] = []
        """For each level, what those rows sampled, and its log-probability."""

    @cached_property
    def _noise(self) -> Tensor | None:
        shape = self.settings.audio
        assert shape
        return gumbel_noise(self.draws, (shape.levels, shape.codebook_size + 1), self.slots.device)

    def choose_codes(self, level: int, logits: Tensor) -> Tensor:
        classes = logits.shape[1]
        if level == 0 and (beginning := [row for row, draw in enumerate(self.draws) if draw.position == 0]):
            logits[beginning, -1] = -math.inf  # A sound has at least one frame.
        noise = None if self._noise is None else self._noise[:, level, :classes]
        codes, log_probs = choose(logits, self.draws, noise, classes)
        if level == 0:
            codes = codes.masked_fill(codes == classes - 1, NO_CODE)
        self.codes.append((codes, log_probs))
        return codes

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
