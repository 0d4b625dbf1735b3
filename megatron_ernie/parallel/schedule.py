"""Pipeline schedules as lists of actions: 1F1B, interleaved where a rank has several stages.

NCCL's sends can block, and it matches messages by order alone. So the whole pipeline is first timed on paper. Each
message is stamped with the moment at which it is produced, and both of its ends post it at that moment of their own
lists, in one batch with the other messages of that moment. All ranks then follow one global order, which cannot
deadlock, and a receive is posted ahead of the compute that it can hide behind.
"""

import functools
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

# On paper a transfer takes time too. Otherwise neighbours would run in lockstep, and no message would come early.
FORWARD_TIME, BACKWARD_TIME, TRANSFER_TIME = 100, 200, 10


class Compute(NamedTuple):
    """One pass of one micro-batch through one stage. Stage s runs on rank s % ranks."""

    stage: int
    micro_batch: int
    backward: bool = False

    def source(self, stages: int) -> "Compute | None":
        """The pass on a neighbouring stage whose result this one starts from."""
        stage = self.stage + (1 if self.backward else -1)
        return self._replace(stage=stage) if 0 <= stage < stages else None


@dataclass(frozen=True)
class Exchange:
    """Transfers that are posted together, and not waited for. A message is named for the pass that will use it."""

    sends: tuple[Compute, ...]
    receives: tuple[Compute, ...]


Action = Compute | Exchange


@functools.lru_cache(maxsize=8)
def build_schedule(ranks: int, virtual: int, micro_batches: int, backward: bool = True) -> list[list[Action]]:
    """Each rank's actions for any number of micro-batches. Without `backward`, only the forward passes."""
    orders = [compute_order(rank, ranks, virtual, micro_batches) for rank in range(ranks)]
    orders = [[compute for compute in order if backward or not compute.backward] for order in orders]
    ends = _end_times(orders, ranks * virtual)

    sends: list[dict[int, list[Compute]]] = [defaultdict(list) for _ in range(ranks)]
    receives: list[dict[int, list[Compute]]] = [defaultdict(list) for _ in range(ranks)]
    for compute in ends:
        if source := compute.source(ranks * virtual):
            sends[source.stage % ranks][ends[source]].append(compute)
            receives[compute.stage % ranks][ends[source]].append(compute)

    schedule = []
    for order, outgoing, incoming in zip(orders, sends, receives, strict=True):
        timed: dict[tuple[int, int], Action] = {(ends[compute], 0): compute for compute in order}
        for moment in {*outgoing, *incoming}:
            timed[moment, 1] = Exchange(tuple(outgoing[moment]), tuple(incoming[moment]))
        schedule.append([timed[key] for key in sorted(timed)])
    return schedule


def compute_order(rank: int, ranks: int, virtual: int, micro_batches: int) -> list[Compute]:
    """A warm-up of forward passes, then one forward and one backward in turn.

    Micro-batches go through a rank's stages in equal rounds of at least `ranks`. The last round is filled up with
    imaginary ones, and leaving those out of an order that completes gives another that does.
    """
    rounds, size = max(1, micro_batches // ranks), round_size(ranks, micro_batches)
    passes = [
        (turn, start + i) for start in range(0, rounds * size, size) for turn in range(virtual) for i in range(size)
    ]
    forwards = [Compute(turn * ranks + rank, micro_batch) for turn, micro_batch in passes]
    backwards = [Compute((virtual - 1 - turn) * ranks + rank, micro_batch, True) for turn, micro_batch in passes]
    after = ranks - 1 - rank
    warmup = min(len(passes), after if virtual == 1 else 2 * after + (virtual - 1) * size)
    steady = [compute for pair in zip(forwards[warmup:], backwards, strict=False) for compute in pair]
    order = forwards[:warmup] + steady + backwards[len(passes) - warmup :]
    return [compute for compute in order if compute.micro_batch < micro_batches]


def round_size(ranks: int, micro_batches: int) -> int:
    return max(ranks, -(-micro_batches // max(1, micro_batches // ranks)))


def _end_times(orders: list[list[Compute]], stages: int) -> dict[Compute, int]:
    """When each pass ends, if it starts as soon as its rank is free and its input exists."""
    queues, free = [deque(order) for order in orders], [0] * len(orders)
    ends: dict[Compute, int] = {}
    while any(queues):
        known = len(ends)
        for rank, queue in enumerate(queues):
            while queue and ((source := queue[0].source(stages)) is None or source in ends):
                start = max(free[rank], ends[source] + TRANSFER_TIME if source else 0)
                free[rank] = start + (BACKWARD_TIME if queue[0].backward else FORWARD_TIME)
                ends[queue.popleft()] = free[rank]
        assert len(ends) > known, "the order of passes has a cycle"
    return ends
