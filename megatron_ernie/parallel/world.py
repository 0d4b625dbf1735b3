"""All ranks of a job, talking over gloo outside the training step: joining, agreeing and failing together."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from megatron_ernie.errors import UserError

T = TypeVar("T")

# One rank may index a corpus for hours while the others wait. One that dies is noticed at once all the same.
PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this rank prints, and writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on the leader, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if self.leads else None
        dist.gather_object(value, values)
        return values or []

    def share(self, value: T) -> T:
        """The leader's `value`."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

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
def join_world() -> Iterator[World]:
    """The ranks that torchrun started, or this process alone."""
    if dist.is_initialized():
        yield World(dist.get_rank(), dist.get_world_size())
    elif int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
    else:
        dist.init_process_group("gloo", timeout=PATIENCE)
        yield World(dist.get_rank(), dist.get_world_size())
        dist.destroy_process_group()
