"""What one micro-batch costs one rank in each part of the model.

Routing is taken to be uniformly random, and each sequence to be one causal document.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megatron_ernie.memory.settings import MemorySettings
from megatron_ernie.model.head import kept_rows
from megatron_ernie.model.settings import MERGED_PATCHES, ModelSettings
from megatron_ernie.parallel.context import TILE, Share, balanced_owners, chunk_size
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.sequence.document import MERGED_SIDE

LOGIT_TILE = 4096, 8192
"""The tokens and words of the logits' gradient that a GPU holds at a time."""
PATCHES = {"image>text": MERGED_SIDE**2, "interleaved": MERGED_SIDE**2, "video>text": MERGED_PATCHES}
"""By class, the latent positions in a token that is read."""
ACROSS, WITHIN = "ep across nodes", "ep within a node"


@dataclass(frozen=True)
class Setup:
    """All that decides a micro-batch's costs, but for its size."""

    model: ModelSettings
    vocab_size: int
    precision: str
    layout: ParallelSettings
    memory: MemorySettings
    ranks_per_node: int
    on_gpu: bool
    shares: Mapping[str, float] = field(default_factory=dict)
    """Of the positions, by class. The rest is text."""

    @property
    def ep_grid(self) -> tuple[int, int]:
        """The nodes that share the experts, and the ranks in each."""
        within = math.gcd(self.layout.ep, self.layout.ranks_per_node or self.ranks_per_node)
        return self.layout.ep // within, within


class Part(NamedTuple):
    saved: float
    """Bytes that it holds from forward to backward."""
    working: float
    """The most bytes that it needs on top of those."""
    flops: float
    """Of the products in forward and backward."""
    sent: Mapping[str, tuple[float, float]]
    """Bytes in forward and in backward, by the name of the group."""

    def then(self, other: "Part") -> "Part":
        sent = dict(self.sent)
        for name, (forward, backward) in other.sent.items():
            before = sent.get(name, (0, 0))
            sent[name] = before[0] + forward, before[1] + backward
        # While the first runs, the second holds nothing.
        working = max(self.working - other.saved, other.working)
        return Part(self.saved + other.saved, working, self.flops + other.flops, sent)

    def recomputed(self, kept: float) -> "Part":
        sent = {name: (forward, forward + backward) for name, (forward, backward) in self.sent.items()}
        return Part(kept, self.saved + self.working, self.flops * 4 / 3, sent)


class Parts:
    """For `sequences` of `length`, on the CP rank `cp_index`. Sizes are bytes, and rows are as in `Rows`."""

    def __init__(self, setup: Setup, sequences: int, length: int, cp_index: int = 0) -> None:
        model, tp, cp = setup.model, setup.layout.tp, setup.layout.cp
        self.setup, self.model, self.tp, self.sequences, self.length = setup, model, tp, sequences, length
        self.width = 4 if setup.precision == "fp32" else 2
        multiple = cp * math.lcm(chunk_size(sequences * length, cp) if cp > 1 else 1, tp)
        self.all_rows = -(-sequences * length // multiple) * multiple // cp
        self.rows = self.all_rows // tp
        self.keys, self.keys_out, self.keys_in = _keys(sequences, length, self.all_rows, cp, cp_index)
        self.hidden = self.rows * model.hidden * self.width
        """What passes from block to block."""
        self.gathered, self.ring = self.hidden * tp, self.hidden * (tp - 1)
        self.tables = self.all_rows * model.head_dim * 4 + 8 * self.keys * (1 + self.all_rows / TILE**2)
        """The rotary table and the mask, which all blocks share."""
        self.dense, self.sparse = self._block(self._mlp), self._block(self._experts)
        self.first, self.last = self._inputs(), self._heads()

    def wanting(self, experts: int) -> float:
        """How many of a rank's tokens choose one or more of so many experts."""
        return self.rows * chance_of_any(experts, self.model.experts, self.model.experts_per_token)

    def _block(self, feed_forward: Callable[[bool], Part]) -> Part:
        recompute, fp8 = self.setup.memory.recompute, self.setup.memory.fp8_activations
        if recompute == "full":
            return self._attention(False).then(feed_forward(False)).recomputed(self.hidden)
        second = feed_forward(False).recomputed(self.hidden) if recompute == "selective" else feed_forward(fp8)
        return self._attention(fp8).then(second)

    def _row(self, size: float, fp8: bool) -> float:
        return size + 4 * math.ceil(size / 128) if fp8 else size * self.width

    def _swiglu(self, size: float, fp8: bool) -> float:
        """A row of its input and of its output, which FP8 storage makes again."""
        return self._row(2 * size, fp8) + size * self.width * (not fp8)

    def _attention(self, fp8: bool) -> Part:
        """With both norms."""
        model, rows, width = self.model, self.all_rows, self.width
        heads = model.heads // self.tp
        query, key = heads * model.head_dim, max(1, model.kv_heads // self.tp) * model.head_dim
        # Without CP, the values are a view that also holds the keys from before their rotation.
        keys_and_values = self.keys * key * width * (2 if fp8 or self.setup.layout.cp > 1 else 3)
        saved = (2 if fp8 else 3) * self.rows * self._row(model.hidden, fp8) + keys_and_values
        saved += rows * (2 * query * width + 4 * heads)
        gradients = 2 * (rows * query + self.keys * key) * width
        working = 2 * self.hidden + max(gradients, 2 * self.gathered)
        flops = 12 * rows * (model.hidden * (query + key) + query * (self.length + 1) / 2)
        keys = 2 * key * width * self.keys_out, 2 * key * width * self.keys_in
        return Part(saved, working, flops, {"tp": (2 * self.ring, 3 * self.ring), "cp": keys})

    def _mlp(self, fp8: bool) -> Part:
        hidden, inner = self.model.hidden, self.model.dense_width / self.tp
        saved = self.rows * self._row(hidden, fp8) + self.all_rows * self._swiglu(inner, fp8)
        working = 2 * self.hidden + self.gathered + (self.all_rows * (2 + 2 * fp8) + 2 * hidden) * inner * self.width
        return Part(saved, working, 18 * self.all_rows * hidden * inner, {"tp": (2 * self.ring, 3 * self.ring)})

    def _experts(self, fp8: bool) -> Part:
        model, ep, width, in_fp8 = self.model, self.setup.layout.ep, self.width, self.setup.precision == "fp8"
        hidden, inner, top_k = model.hidden, model.expert_width, model.experts_per_token
        shared, choices, tokens = (
            model.shared_experts * inner,
            self.rows * top_k,
            ep * self.wanting(model.experts // ep),
        )
        copied = width == 2 and not fp8  # The router's input, in fp32.
        saved: float = 2 * self.hidden * copied + self.hidden * bool(not copied or shared or (ep == 1 and not in_fp8))
        saved += self.rows * (4 * model.experts + self._swiglu(shared, fp8))
        saved += choices * (8 + self._row(2 * inner, fp8 or in_fp8)) + tokens * top_k * 8
        saved += tokens * self._row(hidden, fp8 or in_fp8) * (ep > 1 or in_fp8)
        nodes, within = self.setup.ep_grid
        relayed = nodes * self.wanting(model.experts // nodes)
        saved += 12 * (self.rows * nodes * (nodes > 1) + relayed * within * (within > 1))

        parts = self.setup.memory.expert_parts(choices, choices)
        restored = fp8 and not in_fp8
        workspace = choices * (hidden * width + 3 * self._row(inner, in_fp8) + 2 * inner * width * restored)
        workspace += tokens * hidden * (in_fp8 + width * restored * (ep > 1))
        if in_fp8 and self.setup.on_gpu:  # Its weight gradients read transposed copies.
            workspace += choices * (hidden * (2 - width) + 3 * inner)
        working = self.hidden + tokens * hidden * width * (1 + (ep > 1)) + workspace / parts

        outward, back = 8 * top_k + self._row(hidden, in_fp8), hidden * width
        crossing = {ACROSS: relayed / nodes * (nodes - 1), WITHIN: tokens / within * (within - 1)}
        counts = {ACROSS: 8 * (nodes - 1) * (1 + 2 * within), WITHIN: 16 * (within - 1)}
        sent = {hop: (counts[hop] + n * (outward + back), n * (2 * back + 4 * top_k)) for hop, n in crossing.items()}
        return Part(saved, working, 6 * self.rows * hidden * (3 * (top_k * inner + shared) + model.experts), sent)

    def _inputs(self) -> Part:
        """The embedding, and the patch merger on its share of the rows."""
        size = self.model.vision.vit_width if self.model.vision else 0
        slots = {2 * patches: 0.0 for patches in PATCHES.values()}
        for name, patches in PATCHES.items():
            slots[2 * patches] += self.rows * self.setup.shares.get(name, 0)
        saved = sum(rows * count * size * (6 * self.width + count / 8) for count, rows in slots.items())
        return Part(saved, saved + 2 * self.gathered, 0, {"tp": (self.ring, self.ring)})

    def _heads(self) -> Part:
        """The depths of multi-token prediction, and the loss of each."""
        model, words = self.model, self.setup.vocab_size / self.tp
        most = kept_rows(self.setup.vocab_size, self.tp, self.setup.memory.loss_rows)
        rows = self.all_rows / math.ceil(self.all_rows / most)
        tile = min(rows, LOGIT_TILE[0]) * min(words, LOGIT_TILE[1]) * self.width * self.setup.on_gpu
        ring = self.ring + 12 * self.rows * (self.tp - 1)
        working = rows * (4 * words + model.hidden * (4 + 2 * self.width) + 40) + tile
        loss = Part(2 * self.hidden, working, 6 * self.all_rows * model.hidden * words, {"tp": (2 * ring, 0)})
        joining = Part(3 * self.hidden, 0, 12 * self.rows * model.hidden**2, {"tp": (self.ring, self.ring)})
        return functools.reduce(Part.then, [joining, self.dense] * model.mtp_depth + [loss] * (1 + model.mtp_depth))


def chance_of_any(some: int, experts: int, top_k: int) -> float:
    """That `top_k` of `experts`, drawn at random, include one or more of `some` given ones."""
    return 1 - math.comb(experts - some, top_k) / math.comb(experts, top_k)


@functools.cache
def _keys(sequences: int, length: int, rows: int, ranks: int, rank: int) -> tuple[int, int, int]:
    """How many keys a CP rank with `rows` attends to, sends to the others, and gets from them."""
    if ranks == 1:
        return rows, 0, 0
    size, row = chunk_size(sequences * length, ranks), np.arange(rows * ranks)
    intervals = (np.stack([row, (row // length + 1) * length], axis=1) * (row < sequences * length)[:, None])[:, None]
    share = Share.of(intervals, balanced_owners(intervals, size, ranks), rank)
    own = share.receive_counts[rank]
    return len(share.intervals), size * (int(share.wanted.sum()) - own), len(share.intervals) - size * own
