"""Bringing a stream's sequences to the ranks that train on them."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from megatron_ernie.data.stream import Stream
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.sequence.batch import Batch


def deal_samples(samples: range, ranks: int, rank: int) -> list[int]:
    """`rank`'s equal share of a global batch. A rank left short gets -1, a sequence of padding."""
    share = list(samples[rank::ranks])
    return share + [-1] * (-(-len(samples) // ranks) - len(share))


def feed(stream: Stream, global_batches: Iterable[range], mesh: Mesh) -> Generator[Batch, None, None]:
    """This rank's batch for each range of sample numbers. One rank of each replica loads, a step ahead, and shares."""
    if mesh.replica.index > 0:
        for _ in global_batches:
            yield Batch(**mesh.replica.broadcast(None, mesh.device))
        return
    with ThreadPoolExecutor(1) as loader:
        loads = (
            loader.submit(stream.batch, deal_samples(each, mesh.dp.size, mesh.dp.index)) for each in global_batches
        )
        loading = next(loads, None)
        while loading:
            batch, loading = loading.result(), next(loads, None)
            yield Batch(**mesh.replica.broadcast(batch.to(mesh.device).tensors(), mesh.device))
