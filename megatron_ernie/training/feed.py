"""Bringing a stream's sequences to the ranks that train on them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import Batch

Order = tuple[Callable[[list[int]], Batch], range]
"""What makes a batch of sample numbers, and the numbers of a global batch."""


def deal_samples(samples: range, ranks: int, rank: int) -> list[int]:
    """`rank`'s equal share of a global batch. A rank left short gets -1, a sequence of padding."""
    share = list(samples[rank::ranks])
    return share + [-1] * (-(-len(samples) // ranks) - len(share))


def feed(orders: Iterable[Order], mesh: Mesh, ahead: int = 1) -> Generator[Batch, None, None]:
    """This rank's batch for each order. One rank of each replica loads, `ahead` batches at once, and shares."""
    if mesh.replica.index > 0:
        for _ in orders:
            batch = Batch.from_tensors(mesh.replica.broadcast(None, mesh.device))
            if mesh.pp.index > 0:
                batch = batch.without_inputs()
            yield batch
        return
    with ThreadPoolExecutor(ahead) as loader:
        loads = (loader.submit(make, deal_samples(samples, mesh.dp.size, mesh.dp.index)) for make, samples in orders)
        loading = deque(islice(loads, ahead))
        while loading:
            batch = loading.popleft().result().to(mesh.device)
            loading.extend(islice(loads, 1))
            if mesh.replica.size > 1:
                mesh.replica.broadcast(
                    {name: each.to(mesh.device) for name, each in batch.tensors().items()}, mesh.device
                )
            yield batch
