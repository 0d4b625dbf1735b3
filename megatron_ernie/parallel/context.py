"""Context parallelism for any column mask.

The sequence is cut into chunks, which are dealt out by the work that their queries cause. A rank keeps its chunks in
order, fetches only those chunks of keys that its queries see, and makes one ordinary attention call.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_ernie.parallel.collectives import start_transfer
from megatron_ernie.parallel.group import Group, Pending
from megatron_ernie.parallel.route import Route

CHUNKS_PER_RANK = 16
TILE = 128


def chunk_size(length: int, ranks: int) -> int:
    """Rows per chunk: whole attention tiles wherever a rank has a tile's worth of rows."""
    share = -(-length // ranks)
    if share < TILE:
        return max(1, share // 4)
    return max(1, share // (CHUNKS_PER_RANK * TILE)) * TILE


def query_work(intervals: np.ndarray) -> np.ndarray:
    """[length]: how many keys each query sees, from `intervals` [length, R, 2] that do not overlap."""
    starts, ends = (np.bincount(intervals[..., side].ravel(), minlength=len(intervals) + 1) for side in (0, 1))
    return np.cumsum(starts - ends)[:-1]


def balanced_owners(intervals: np.ndarray, size: int, ranks: int) -> np.ndarray:
    """The rank of each chunk of `size` rows: heaviest first, to the least loaded rank with room. All get as many."""
    work = query_work(intervals).reshape(-1, size).sum(1)
    owners = np.empty(len(work), dtype=np.int64)
    loads, room = [0] * ranks, [len(work) // ranks] * ranks
    for chunk in np.argsort(-work, kind="stable"):
        owners[chunk] = owner = min((rank for rank in range(ranks) if room[rank]), key=loads.__getitem__)
        loads[owner] += int(work[chunk])
        room[owner] -= 1
    return owners


@dataclass(frozen=True)
class Share:
    """One rank's part of a sequence, worked out on the host from the mask alone."""

    rows: np.ndarray
    """The rows whose queries, keys and values this rank computes."""
    intervals: np.ndarray
    """[keys, R, 2]: the mask of the keys that it fetches, in the order of their arrival, over its own rows."""
    wanted: np.ndarray
    """bool [own chunks, ranks]: who fetches each of its chunks."""
    receive_counts: list[int]

    @classmethod
    def of(cls, intervals: np.ndarray, owners: np.ndarray, rank: int) -> "Share":
        """`intervals` is [length, R, 2], and `owners` gives the rank of each equal chunk."""
        ranks, size = int(owners.max()) + 1, len(intervals) // len(owners)
        by_chunk = intervals.reshape(len(owners), size, *intervals.shape[1:])
        own = np.flatnonzero(owners == rank)

        def seen_by(reader: int, chunks: np.ndarray) -> np.ndarray:
            """The intervals of `chunks`, with each end replaced by the number of `reader`'s rows before it."""
            before = np.zeros(len(intervals) + 1, dtype=np.int32)
            np.cumsum(np.repeat(owners == reader, size), out=before[1:])
            return before[chunks]

        def any_seen(local: np.ndarray) -> np.ndarray:
            return (local[..., 1] - local[..., 0]).max(axis=(1, 2)) > 0

        wanted = np.stack([any_seen(seen_by(reader, by_chunk[own])) for reader in range(ranks)], axis=1)
        local = seen_by(rank, by_chunk)
        needed = any_seen(local)
        wanted[0, rank] = needed[own[0]] = True  # A share of pure padding still has keys.
        by_owner = np.argsort(owners, kind="stable")
        fetched = by_owner[needed[by_owner]]
        return cls(
            rows=(own[:, None] * size + np.arange(size)).ravel(),
            intervals=local[fetched].reshape(-1, *intervals.shape[1:]),
            wanted=wanted,
            receive_counts=np.bincount(owners[fetched], minlength=ranks).tolist(),
        )

    def route(self, group: Group, device: torch.device) -> Route:
        wanted = torch.from_numpy(self.wanted).to(device)
        return Route(group, wanted, self.wanted.sum(0).tolist(), self.receive_counts)


def fetch_chunks(route: Route, *tensors: Tensor) -> Pending[tuple[Tensor, ...]]:
    """Start to fetch the needed chunks of `tensors` [own rows, ...]. Their gradients return to the owners."""
    chunks = route.rows
    pending = start_transfer(route.send, route.collect, *(tensor.reshape(chunks, -1) for tensor in tensors))
    shapes = [tensor.shape[1:] for tensor in tensors]
    return lambda: tuple(rows.view(-1, *shape) for rows, shape in zip(pending(), shapes, strict=True))
