"""Bringing a stream's sequences to the ranks that train on them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import Batch, Tally

Order = tuple[Callable[[list[int]], Batch], range]
"""What makes a batch of sample numbers, and the numbers of a global batch."""


class Unfed(Exception):
    """Raised on all ranks when some could not load their batch. On those, its cause says why."""


def deal_samples(samples: range, ranks: int, rank: int) -> list[int]:
    """`rank`'s equal share of a global batch. A rank left short gets -1, a sequence of padding."""
    share = list(samples[rank::ranks])
    return share + [-1] * (-(-len(samples) // ranks) - len(share))


def feed(orders: Iterable[Order], mesh: Mesh, ahead: int = 1) -> Generator[Batch, None, None]:
    """This rank's batch for each order. One rank of each replica loads, `ahead` batches at once, and shares."""
    with closing(_loads(orders, mesh, ahead)) as loads:
        for load in loads:
            failure = load.exception() if load else None
            if mesh.any(mistake := failure if isinstance(failure, UserError) else None):
                raise Unfed from mistake
            if load is None:
                batch = Batch.from_tensors(mesh.replica.broadcast(None, mesh.device))
                yield batch.without_inputs() if mesh.pp.index > 0 else batch
                continue
            batch = _level(load.result().to(mesh.device), mesh)
            if mesh.replica.size > 1:
                tensors = {name: each.to(mesh.device) for name, each in batch.tensors().items()}
                mesh.replica.broadcast(tensors, mesh.device)
            yield batch


def _level(batch: Batch, mesh: Mesh) -> Batch:
    """With as many rows as the replica that has most, and the tally of the global batch. Plain text needs neither."""
    if batch.tally is None or mesh.dp.size == 1:
        return batch
    own = torch.tensor([[len(batch.tokens), *batch.tally]], device=mesh.device)
    rows, records, damaged = mesh.dp.all_gather(own)().T.tolist()
    return replace(batch.padded(max(rows)), tally=Tally(sum(records), sum(damaged)))


def _loads(orders: Iterable[Order], mesh: Mesh, ahead: int) -> Generator[Future[Batch] | None, None, None]:
    """Each has ended. A rank that does not load gets None."""
    if mesh.replica.index > 0:
        yield from (None for _ in orders)
        return
    with ThreadPoolExecutor(ahead) as loader:
        loads = (loader.submit(make, deal_samples(samples, mesh.dp.size, mesh.dp.index)) for make, samples in orders)
        loading = deque(islice(loads, ahead))
        while loading:
            wait([loading[0]])
            loading.extend(islice(loads, 1))
            yield loading.popleft()
