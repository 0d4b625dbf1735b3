"""What each rank has begun to exchange with the others, and what follows from comparing all ranks' counts.

NCCL's waits do not block the host, so nobody can be caught waiting. But on any backend, a rank whose count of a group's
collectives stays below its peers' has not arrived.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

KINDS = ("an all-reduce", "an all-gather", "a reduce-scatter", "an all-to-all", "a broadcast", "a transfer")
REMEMBERED = 256
"""Operations of each channel. On a GPU the host runs ahead of the one that is stuck."""


class History(NamedTuple):
    """Of one channel: a group, or one direction between two of its ranks. All members of a channel count alike."""

    group: str
    length: int = 0
    latest: str = ""
    """A digit for each operation: its place in `KINDS`."""

    def describe(self, number: int) -> str:
        """Operation `number`, from 1."""
        since = self.length - number
        kind = KINDS[int(self.latest[-1 - since])] if 0 <= since < len(self.latest) else "an operation"
        return f"{kind} of the group '{self.group}'"


class Ledger:
    def __init__(self) -> None:
        self.channels: dict[str, History] = {}
        self.waits: dict[int, str] = {}
        """The operation in which each thread is now."""
        self.on_loss: Callable[[str], None] | None = None
        """Is told the operation in which a connection broke."""

    def note(self, channel: str, group: str, kind: str) -> str:
        """Count an operation that this rank begins, and describe it."""
        _, length, latest = self.channels.get(channel) or History(group)
        self.channels[channel] = History(group, length + 1, f"{latest}{KINDS.index(kind)}"[-REMEMBERED:])
        return self.channels[channel].describe(length + 1)

    @contextmanager
    def talking(self, operation: str) -> Iterator[None]:
        """Around each call that needs other ranks."""
        self.waits[threading.get_ident()] = operation
        try:
            yield
        except RuntimeError as error:
            # gloo's errors have no class of their own.
            if self.on_loss and (isinstance(error, dist.DistNetworkError) or "gloo/transport" in str(error)):
                self.on_loss(operation)
            raise
        finally:
            del self.waits[threading.get_ident()]


class Report(NamedTuple):
    """A rank's sign of life."""

    beats: int
    counts: dict[str, int]
    """The operations that it has begun, by channel."""
    compiling_beats: int = 0
    is_waiting: bool = False
    has_left: bool = False


class Lag(NamedTuple):
    """The rank `late` has not begun operation `number` (from 1) of `channel`, and the rank `waiting` has."""

    late: int
    waiting: int
    channel: str
    number: int


def find_silent(before: Sequence[Report], now: Sequence[Report]) -> list[int]:
    """From two surveys of all ranks."""
    return [rank for rank, report in enumerate(now) if report.beats == before[rank].beats]


def find_lag(before: Sequence[Report], now: Sequence[Report]) -> Lag | None:
    """The rank that has held others up from one survey to the next, unless any rank compiled meanwhile."""
    if any(old.compiling_beats != new.compiling_beats for old, new in zip(before, now, strict=True)):
        return None
    foremost: dict[str, tuple[int, int]] = {}
    for rank, report in enumerate(before):
        for channel, count in report.counts.items():
            if count > foremost.get(channel, (0, 0))[0]:
                foremost[channel] = count, rank
    lags = [
        Lag(rank, foremost[channel][1], channel, count + 1)
        for rank, report in enumerate(now)
        for channel, count in report.counts.items()
        if count == before[rank].counts.get(channel) and count < foremost[channel][0]
    ]
    # One late rank makes its peers late in their other groups. It is the one that waits for nobody.
    slowest = {lag.channel: lag.number - 1 for lag in sorted(lags, key=lambda lag: -lag.number)}

    def excuses(lag: Lag) -> tuple[bool, int]:
        report = now[lag.late]
        return report.is_waiting, sum(count > slowest.get(name, count) for name, count in report.counts.items())

    return min(lags, key=excuses, default=None)
