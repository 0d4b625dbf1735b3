"""The KV cache: one pool of pages for all requests."""

import numpy as np
import torch
from torch import Tensor, nn

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.layers import Attention

PAGE = 16
"""Positions in a page."""


def count_pages(positions: int) -> int:
    return -(-positions // PAGE)


def page_bytes(backbone: Backbone) -> int:
    """What one page takes on this rank, over all layers."""
    return PAGE * sum(layer.key_value[..., 0].nbytes for layer in _cached_layers(backbone))


class Cache:
    """A page has the same number in every layer. Page 0 is never given out: it takes the keys of padding rows."""

    def __init__(self, backbone: Backbone, pages: int) -> None:
        self.capacity = pages
        self.free = list(range(pages, 0, -1))
        self.layers: dict[nn.Module, tuple[Tensor, ...]] = {}
        """Keys and values, each [pages, PAGE, kv heads, dim]."""
        for layer in _cached_layers(backbone):
            shape = 2, 1 + pages, PAGE, layer.key_value.shape[1] // layer.head_dim, layer.head_dim
            self.layers[layer] = torch.empty(shape, dtype=backbone.dtype, device=layer.key_value.device).unbind()
        self._of_drafts = self.layers[_cached_layers(backbone)[-1]] if backbone.mtp else ()

    def take(self, count: int) -> np.ndarray:
        """The pages that were given back last. On a CPU, a page takes memory only once it has been written."""
        pages = np.array([self.free.pop() for _ in range(count)], np.int32)
        # The MTP block runs only while some request drafts, and then reads keys that it never wrote for the others.
        # A NaN among them would spread to all rows in its tile of attention.
        for tensor in self._of_drafts:
            tensor.index_fill_(0, torch.from_numpy(pages).to(tensor.device, torch.int64), 0)
        return pages

    def give_back(self, pages: np.ndarray) -> None:
        self.free += pages[::-1].tolist()


def _cached_layers(backbone: Backbone) -> list[Attention]:
    """The backbone's, and that of the first MTP depth, which drafts."""
    parts = backbone.layers, backbone.mtp[:1]
    return [module for part in parts for module in part.modules() if isinstance(module, Attention)]
