"""The engine's work on the device: the training model's own layers, over the cache."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ernie_kernels import backend
from megatron_ernie.inference.cache import Cache, count_pages
from megatron_ernie.inference.graphs import Graphs, bucket
from megatron_ernie.inference.lane import Span
from megatron_ernie.inference.rows import CachedRows, Plan, StepMedia
from megatron_ernie.inference.sampling import Draw, check_finite
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import to_device

FEWEST_PAGES = {"cuda": 32, "cpu": 2048}
"""The narrowest page table with a graph of its own. On a CPU, width is free, and each graph holds all its tensors."""
FEW_ROWS = 16
"""Up to here, a linear layer takes hardly longer than reading its weight. So padding costs little on a CPU too."""


def own_precision(device: torch.device) -> torch.autocast:
    """A caller's autocast would change the routing, and a graph would keep it."""
    return torch.autocast(device.type, enabled=False)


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


def can_replay(mesh: Mesh) -> bool:
    """EP reads its token counts on the host, which no graph can. One on a CPU holds no collective and no Triton."""
    is_native = mesh.tp.size == 1 and not backend.uses_triton(mesh.device)
    return mesh.layout.ep == 1 and (mesh.device.type == "cuda" or is_native)


class Runner:
    def __init__(self, backbone: Backbone, cache: Cache, graphs: bool) -> None:
        self.backbone, self.cache, self.device = backbone, cache, backbone.embedding.device
        self.most_replayed = 0 if not graphs else math.inf if self.device.type == "cuda" else FEW_ROWS
        """The rows of the largest step that is replayed."""
        self.replayed = False
        """Whether the latest was."""
        self.steps = Graphs(partial(_forward, backbone, cache), self.device)
        self.drafts = Graphs(partial(_look_ahead_of_plan, backbone, cache), self.device)
        self.heads = Graphs(partial(whole_logits, backbone), self.device)

    def forward(self, spans: Sequence[Span], speaking: Mapping[int, Draw]) -> tuple[CachedRows, Tensor]:
        """Cache `spans`, of which those that decode come first. Returns their rows, and own rows' last hidden state."""
        count = max(1, sum(len(span.tokens) for span in spans))
        has_media = any(span.start < span.lane.media_end for span in spans)
        self.replayed = count <= self.most_replayed and not has_media and all(span.decodes for span in spans)
        if self.replayed:
            pages = max([FEWEST_PAGES[self.device.type], *(count_pages(span.end) for span in spans)])
            return self.steps(*Plan.of(spans, self._even(bucket(count)), bucket(pages)))
        plan = Plan.of(spans, self._even(count))
        media = StepMedia.of(spans, plan, speaking, self.device) if has_media else None
        return _forward(self.backbone, self.cache, *plan.to(self.device), media=media)

    def look_ahead(self, rows: CachedRows, hidden: Tensor, following: list[int]) -> Tensor:
        """The first MTP depth's state, from the latest step's result and the token that follows each of its rows."""
        tokens = torch.from_numpy(np.array(following, np.int64))
        if self.replayed:
            return self.drafts(hidden, tokens, rows.rotary, *rows.plan)
        return self.backbone.look_ahead(0, hidden, tokens.to(self.device), rows)

    def states(self, hidden: Tensor, numbers: np.ndarray | list[int]) -> Tensor:
        """From own rows' `hidden`, that of the rows with these ascending `numbers` among all."""
        whole, first, count = self.backbone.tp.all_gather(hidden)(), numbers[0], len(numbers)
        if numbers[-1] - first + 1 == count:
            return whole[first : first + count]
        return whole.index_select(0, to_device(torch.as_tensor(numbers), self.device))

    def logits(self, states: Tensor) -> Tensor:
        """As `whole_logits`, but valid only until the next call."""
        is_replayed = len(states) <= min(self.most_replayed, FEW_ROWS)
        return self.heads(states) if is_replayed else whole_logits(self.backbone, states)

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

    def _even(self, rows: int) -> int:
        """Each TP rank takes as many rows."""
        return rows + -rows % self.backbone.tp.size


def _forward(
    backbone: Backbone, cache: Cache, *plan: Tensor, media: StepMedia | None = None
) -> tuple[CachedRows, Tensor]:
    rows = CachedRows(Plan(*plan), cache, backbone, media)
    return rows, backbone(rows)


def _look_ahead_of_plan(
    backbone: Backbone, cache: Cache, hidden: Tensor, tokens: Tensor, rotary: Tensor, *plan: Tensor
) -> Tensor:
    rows = CachedRows(Plan(*plan), cache, backbone)
    rows.rotary = rotary  # Making it again takes as long as a small block.
    return backbone.look_ahead(0, hidden, tokens, rows)
