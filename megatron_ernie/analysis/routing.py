"""Which experts each kind of input goes to, layer by layer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.inference.model import Model
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.batch import Batch

GROUPS = ("text", "image understanding", "video understanding", "image generation", "video generation", "audio")
"""A row belongs to the group of its input, so captions and prompts are text."""
TOP_SHARE = 0.25

_GROUP_OF = {"seen/image": 1, "seen/video": 2, "heard": 5, "voice": 5, "spoken": 5}
_DRAWN_IMAGE = 3


@dataclass(frozen=True)
class Routing:
    groups: tuple[str, ...]
    """Those of `GROUPS` that the data has."""
    counts: np.ndarray
    """int64 [groups, MoE layers, experts]: the rows that chose each expert."""

    @property
    def use(self) -> np.ndarray:
        """[groups, layers, experts]: each expert's share of a group's choices."""
        return self.counts / self.counts.sum(2, keepdims=True)

    @property
    def entropy(self) -> np.ndarray:
        """[groups, layers]: of `use`, over log E. It is 1 for even use."""
        use = self.use
        return -(use * np.log(np.where(use > 0, use, 1))).sum(2) / math.log(max(use.shape[2], 2))

    @property
    def overlap(self) -> np.ndarray:
        """[groups, groups, layers]: the IoU of two groups' 25% most used experts. An unused one is never among them."""
        ranks = (-self.counts).argsort(2, stable=True).argsort(2)
        top = (ranks < math.ceil(TOP_SHARE * ranks.shape[2])) & (self.counts > 0)
        return (top[:, None] & top).sum(3) / (top[:, None] | top).sum(3)


@torch.no_grad()
def measure_routing(model: Model, batches: Iterable[Batch]) -> Routing:
    """Of a model with at least one MoE layer. All ranks give the same batches, and get the same result."""
    settings, device = model.settings, model.device
    shape = settings.layers - settings.dense_layers, len(GROUPS), settings.experts
    counts = torch.zeros(shape, dtype=torch.int64, device=device)
    for batch in batches:
        rows = Rows(batch.to(device), settings, model.mesh)
        rows.choices = []
        model.backbone(rows)
        groups = _groups(rows)
        for layer, ids in zip(counts, rows.choices, strict=True):
            # Padding has the id -1, and adds 0.
            cells = groups[:, None] * settings.experts + ids.clamp(min=0)
            layer.view(-1).index_add_(0, cells.flatten(), (ids >= 0).flatten().long())
    by_group = model.mesh.tp.all_reduce(counts)().cpu().numpy().swapaxes(0, 1)
    present = np.flatnonzero(by_group.any((1, 2)))
    return Routing(tuple(GROUPS[number] for number in present), by_group[present])


def _groups(rows: Rows) -> Tensor:
    """int64 [own rows]: the place of each row's group in `GROUPS`."""
    groups = torch.zeros_like(rows.own.tokens[0])
    for kind, media in rows.media.items():
        groups[media.rows] = _DRAWN_IMAGE + media.values["video"] if kind.startswith("drawn/") else _GROUP_OF[kind]
    return groups
