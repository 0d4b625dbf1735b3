"""All ranks of a job, talking over gloo outside the training step: joining, agreeing and failing together."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.ledger import Ledger
from megatron_ernie.parallel.settings import TIMEOUT_MINUTES
from megatron_ernie.parallel.watch import Watch

T = TypeVar("T")

# One rank may index a corpus for hours while the others wait. The watch notices one that dies or freezes.
PATIENCE = timedelta(days=20)
JOINING = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    timeout_minutes: float = TIMEOUT_MINUTES
    ledger: Ledger = field(default_factory=Ledger, compare=False)

    @property
    def leads(self) -> bool:
        """Whether this rank prints, and writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on the leader, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if self.leads else None
        with self.ledger.talking("a gather among all ranks"):
            dist.gather_object(value, values)
        return values or []

    def share(self, value: T) -> T:
        """The leader's `value`."""
        box = [value]
        if self.size > 1:
            with self.ledger.talking("a broadcast among all ranks"):
                dist.broadcast_object_list(box)
        return box[0]

    def any(self, condition: object) -> bool:
        return self.share(any(self.gather(bool(condition))))

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives. If any rank raises a `UserError` in it, all do, so that none waits for ever."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        if verdict := self.share(_first_failure(self.gather(message))):
            raise UserError(verdict)

    def agree(self, facts: Mapping[str, object], remedy: str) -> None:
        """Stop all ranks unless they hold the same `facts`."""
        reference = self.share(facts)
        with self.together():
            for key in {**reference, **facts}:
                if facts.get(key) != reference.get(key):
                    raise UserError(
                        f"the ranks disagree on {key}: it is {facts.get(key)} here "
                        f"and {reference.get(key)} on rank 0. {remedy}"
                    )


def _first_failure(messages: list[str | None]) -> str | None:
    if len(set(messages)) == 1:
        return messages[0]
    return next((f"on rank {rank}, {message}" for rank, message in enumerate(messages) if message), None)


@contextmanager
def join_world(timeout_minutes: float = TIMEOUT_MINUTES) -> Iterator[World]:
    """The ranks that torchrun started, which watch each other, or this process alone."""
    if dist.is_initialized():
        yield World(dist.get_rank(), dist.get_world_size(), timeout_minutes)
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
    else:
        store, rank, size = next(dist.rendezvous("env://"))
        world = World(rank, size, timeout_minutes)
        store = dist.PrefixStore(f"launch {_number_launch(store, world)}", store)
        own_connection = store.clone()  # type: ignore[attr-defined]
        with Watch(own_connection, rank, size, world.ledger, timeout_minutes).running():
            with world.ledger.talking("connecting"):
                dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
            yield world
        dist.destroy_process_group()


def _number_launch(store: dist.Store, world: World) -> int:
    """A number that all ranks share, and no earlier launch had.

    torchrun keeps its store, with the addresses of dead ranks, when it restarts a job, and its count of restarts
    differs between nodes. So the leader opens a launch, and the others trust only one that begins after they joined it.
    """
    joined, pause = None, 0.02 + world.size / 5000
    store.add("launches", int(world.leads))
    for _ in range(int(JOINING.total_seconds() / pause)):
        launch = store.add("launches", 0)
        if store.check([f"launch {launch}/begun"]):
            if launch == joined:
                return launch
        elif launch != joined:
            joined = launch
            store.add(f"launch {launch}/ranks", 1)
        if world.leads and store.add(f"launch {launch}/ranks", 0) == world.size:
            store.set(f"launch {launch}/begun", "")
            return launch
        time.sleep(pause)
    raise UserError(f"not all {world.size} ranks have started after {JOINING}. Look at the other nodes' output.")
