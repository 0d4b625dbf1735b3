"""The engine's work on the device: the training model's own layers, over the cache."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.inference.cache import Cache, count_pages
from megatron_ernie.inference.graphs import Graphs, bucket
from megatron_ernie.inference.lane import Span
from megatron_ernie.inference.rows import CachedRows, Plan, StepMedia
from megatron_ernie.inference.sampling import Draw, check_finite
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.tensor import embed

FEWEST_PAGES = 32
"""The narrowest page table that gets a graph of its own."""


def whole_logits(backbone: Backbone, hidden: Tensor) -> Tensor:
    """The fp32 logits [rows, vocabulary] of `hidden` [rows, hidden]. Both are the same on each TP rank."""
    tp, head = backbone.tp, backbone.output_head
    normed = backbone.norm(hidden)
    if normed.is_cuda and normed.dtype != torch.float32:
        logits = torch.mm(normed, head.T, out_dtype=torch.float32)
    else:
        logits = F.linear(normed, head).float()
    if tp.size == 1:
        return logits
    vocabulary = head.sharding.shape[0]
    sizes = [vocabulary * (rank + 1) // tp.size - vocabulary * rank // tp.size for rank in range(tp.size)]
    shards = tp.all_gather(F.pad(logits, (0, max(sizes) - len(head)))[None])()
    return torch.cat([shard[:, :size] for shard, size in zip(shards, sizes, strict=True)], dim=1)


class Runner:
    def __init__(self, backbone: Backbone, cache: Cache, cuda_graphs: bool) -> None:
        self.backbone, self.cache, self.device = backbone, cache, backbone.embedding.device
        self.graphs = Graphs(self._forward, self.device) if cuda_graphs else None

    def forward(self, spans: Sequence[Span], speaking: Mapping[int, Draw]) -> tuple[CachedRows, Tensor]:
        """Cache `spans`, of which those that decode come first. Returns their rows, and own rows' last hidden state."""
        count = max(1, sum(len(span.tokens) for span in spans))
        if self.backbone.inputs and any(span.start < span.lane.media_end for span in spans):
            plan = Plan.of(spans, self._even(count))
            return self._forward(plan.to(self.device), StepMedia.of(spans, plan, speaking, self.device))
        if self.graphs and all(span.decodes for span in spans):
            pages = max([FEWEST_PAGES, *(count_pages(span.end) for span in spans)])
            return self.graphs(Plan.of(spans, self._even(bucket(count)), bucket(pages)))
        return self._forward(Plan.of(spans, self._even(count)).to(self.device))

    def look_ahead(self, rows: CachedRows, hidden: Tensor, following: list[int]) -> Tensor:
        """The first MTP depth's state, from a step's result and the token that follows each of its rows."""
        tokens = torch.tensor(following, device=self.device)
        return self.backbone.mtp[0](hidden, embed(tokens, self.backbone.tp, self.backbone.embedding), rows)

    def experts(self, rows: CachedRows) -> Tensor:
        """All rows' chosen experts, int32 [rows, MoE layers, k], on the host."""
        if not rows.choices:
            return torch.empty(len(rows.slots), 0, self.backbone.settings.experts_per_token, dtype=torch.int32)
        return self.backbone.tp.all_gather(torch.stack(rows.choices, dim=1))().cpu()

    def codes(self, rows: CachedRows, speaking: list[int]) -> np.ndarray:
        """What the rows that speak have sampled, int64 [rows, levels]. Each was sampled on one TP rank."""
        own = torch.zeros(rows.count, 2, self.backbone.settings.audio_levels, device=self.device)
        if rows.codes:
            sampled = [torch.stack(levels, dim=1).float() for levels in zip(*rows.codes, strict=True)]
            own.index_copy_(0, rows.media["spoken"].rows, torch.stack(sampled, dim=1))
        codes, log_probs = self.backbone.tp.all_gather(own)().cpu().numpy()[speaking].swapaxes(0, 1)
        check_finite(log_probs)
        return codes.astype(np.int64)

    def _forward(self, plan: Plan, media: StepMedia | None = None) -> tuple[CachedRows, Tensor]:
        rows = CachedRows(plan, self.cache, self.backbone, media)
        return rows, self.backbone(rows)

    def _even(self, rows: int) -> int:
        """Each TP rank takes as many rows."""
        return rows + -rows % self.backbone.tp.size
