"""The pool of CPU workers on a Ray cluster. No torch here, so a worker starts quickly."""

import os
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from megatron_ernie.errors import UserError
from megatron_ernie.rl.pools import Answer, Call, Failure
from megatron_ernie.rl.processes import MOST_TRIES, Process
from megatron_ernie.rl.settings import RLSettings

MOMENT = 0.02
"""Seconds that a poll waits."""


def explain(error: RayError) -> str:
    """In one line, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return f"it raised {error.cause!r}"
    if isinstance(error, ActorUnavailableError):
        return "its process cannot be reached"
    return str(error).strip().rpartition("\n")[2].rstrip(".")


@cache
def _process(folder: Path, seconds: float) -> Process:
    os.chdir(folder)
    lifeline, _held = os.pipe()  # Open for as long as this worker lives.
    return Process(seconds, lifeline)


def _ask(folder: Path, seconds: float, call: Call) -> Answer:
    """The call runs in a child of Ray's worker, so its time is counted, and a hang is ended, on its own node."""
    return _process(folder, seconds).ask(call)


class ClusterWorkers:
    """A call is a Ray task that holds one CPU while it runs, so the pool is as large as the work and the nodes allow.

    Ray itself runs a call again if its worker or its node is lost.
    """

    def __init__(self, settings: RLSettings) -> None:
        self.settings, self.folder = settings, Path.cwd()
        self.task = ray.remote(num_cpus=1, max_retries=MOST_TRIES)(_ask)
        self.calls: dict[int, ray.ObjectRef] = {}
        self.moved = time.monotonic()
        """When a call last ended, or there was none."""

    def submit(self, key: int, call: Call) -> None:
        if not self.calls:
            self.moved = time.monotonic()
        self.calls[key] = self.task.remote(self.folder, self.settings.timeout_seconds, call)

    def poll(self, needed: Sequence[int]) -> dict[int, Answer]:
        ray.wait([self.calls[key] for key in needed], timeout=MOMENT)
        keys = {result: key for key, result in self.calls.items()}
        ended, _ = ray.wait(list(keys), num_returns=len(keys), timeout=0)
        cluster = self.settings.cluster
        if ended:
            self.moved = time.monotonic()
        elif time.monotonic() - self.moved > self.settings.timeout_seconds + cluster.wait_seconds:
            raise UserError(
                f"the Ray cluster at {cluster.address} has run no reward or environment within "
                f"rl.cluster.wait_seconds={cluster.wait_seconds:g}. They need a CPU that no sampler and no other job "
                "holds. Add one, and run the same command again."
            )
        return {keys[result]: self._take(keys[result]) for result in ended}

    def _take(self, key: int) -> Answer:
        try:
            return ray.get(self.calls.pop(key))
        except RayError as error:
            return Failure(f"its Ray worker was lost: {explain(error)}")
