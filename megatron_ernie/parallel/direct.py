"""All-gather and reduce-scatter over gloo, as one message from each rank to each other.

gloo's own all-gather fills a buffer and then copies it, and its reduce-scatter is an all-reduce of a copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

TAG = 1
"""Keeps these messages apart from the pipeline's."""


@dataclass
class Messages:
    works: list[dist.Work]
    total: Tensor | None = None
    terms: Sequence[Tensor] = ()
    """What is added to `total`, in this order, once it has arrived."""

    def wait(self) -> None:
        for work in self.works:
            work.wait()
        if self.total is not None:
            for term in self.terms:
                self.total += term


def all_gather(whole: Tensor, part: Tensor, group: dist.ProcessGroup) -> Messages:
    places = list(whole.view(group.size(), *part.shape))
    own = places.pop(group.rank()).copy_(part)
    return Messages(_swap([own] * len(places), places, group))


def reduce_scatter(part: Tensor, whole: Tensor, group: dist.ProcessGroup) -> Messages:
    shares = list(whole.view(group.size(), *part.shape))
    part.copy_(shares.pop(group.rank()))
    # numpy asks for huge pages, without which touching new memory takes longer than the transfer.
    arrivals = torch.from_numpy(np.empty((len(shares), part.numel()), f"i{part.itemsize}"))
    terms = list(arrivals.view(part.dtype).view(len(shares), *part.shape))
    return Messages(_swap(shares, terms, group), part, terms)


def _swap(sends: list[Tensor], receives: list[Tensor], group: dist.ProcessGroup) -> list[dist.Work]:
    """Each list has a tensor for every other rank."""
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    works = [group.recv([tensor], peer, TAG) for peer, tensor in zip(peers, receives, strict=True)]
    return works + [group.send([tensor], peer, TAG) for peer, tensor in zip(peers, sends, strict=True)]
