"""Context parallelism on 8 ranks: the slowest rank's attention, forward and backward, by how the chunks are dealt.

Each rank's share is timed in turn on one device, without its transfers.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks import masks
from benchmarks.measure import OURS, Options, Result, race
from ernie_kernels import ColumnMask, flashmask_attention
from megatron_ernie.parallel.context import Share, balanced_owners, chunk_size

RANKS = 8


def run(options: Options) -> Iterator[Result]:
    length = 131_072 if options.device.type == "cuda" else 16_384
    for name in ["mixed"] if options.quick else masks.ERNIE:
        intervals = masks.generate(name, length, 1)[0].intervals.numpy()
        seconds, notes = {}, {}
        for dealing, shares in deal(intervals).items():
            steps = {str(rank): _attention(share, options.device) for rank, share in enumerate(shares)}
            seconds[dealing] = max(race(steps, options.device, rounds=3).values())
            notes[dealing] = f"{imbalance(shares):.3f}x the mean work; fetches {fetched(shares):.0%} of an all-gather"
        yield Result(f"{name}, {length} tokens, slowest of {RANKS} ranks", seconds, notes=notes)


def deal(intervals: np.ndarray) -> dict[str, list[Share]]:
    """All ranks' shares under each way of dealing. The peers' fetch only the keys that they need, too."""
    ours = balanced_owners(intervals, chunk_size(len(intervals), RANKS), RANKS)
    orders = {"zigzag": [*range(RANKS), *reversed(range(RANKS))], "contiguous": list(range(RANKS))}
    owners = {OURS: ours} | {name: np.repeat(order, len(ours) // len(order)) for name, order in orders.items()}
    return {name: [Share.of(intervals, each, rank) for rank in range(RANKS)] for name, each in owners.items()}


def imbalance(shares: list[Share]) -> float:
    """The most visible pairs on a rank, over the mean."""
    pairs = [np.diff(share.intervals).sum(dtype=np.int64) for share in shares]
    return float(max(pairs) / np.mean(pairs))


def fetched(shares: list[Share]) -> float:
    """The most chunks that a rank fetches from the others, over all that they hold."""
    remote = max(sum(share.receive_counts) - share.receive_counts[rank] for rank, share in enumerate(shares))
    return remote / (len(shares[0].wanted) * (len(shares) - 1))


def _attention(share: Share, device: torch.device) -> functools.partial:
    heads, kv_heads, dim = (16, 2, 128) if device.type == "cuda" else (2, 2, 64)
    mask = ColumnMask(torch.from_numpy(share.intervals)[None].to(device), queries=len(share.rows))
    q, k, v = (
        torch.randn(1, rows, count, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for rows, count in ((mask.queries, heads), (mask.keys, kv_heads), (mask.keys, kv_heads))
    )
    return functools.partial(_step, q, k, v, mask)


def _step(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: ColumnMask) -> None:
    torch.autograd.grad(flashmask_attention(q, k, v, mask), (q, k, v), q.detach())
