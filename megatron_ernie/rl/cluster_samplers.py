"""The pool of samplers on a Ray cluster, which replaces those that it loses."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.rl.cluster_replica import Packed, Replica
from megatron_ernie.rl.cluster_workers import MOMENT, explain
from megatron_ernie.rl.pools import Sample, Turn
from megatron_ernie.rl.sampler import Blueprint

log = logging.getLogger(__name__)

MOST_LOSSES = 3
"""For each sampler, with no turn ended in between. More means that replacing them does not help."""
RESIZE_SECONDS = 1


class Member:
    """The controller's end of a `Replica`. One question to it is always open: at first, whether it has started."""

    def __init__(self, actor: Any, opening: ray.ObjectRef) -> None:
        self.actor, self.ready, self.turns = actor, False, dict[int, Turn]()
        self.asked, self.asked_at = [opening], time.monotonic()
        """The question, after the orders that went before it."""
        self.orders: list[ray.ObjectRef] = []

    def hear(self) -> dict[int, Sample]:
        """The answer, which has come. It raises if an order failed, so nothing is sampled with weights left over."""
        samples = ray.get(self.asked)[-1] or {}
        self.asked, self.asked_at, self.orders = [*self.orders, self.actor.collect.remote()], time.monotonic(), []
        for key in samples:
            del self.turns[key]
        return samples


class ClusterSamplers:
    """A replica gets turns once it has started. One that has no room yet waits in Ray until a node brings some."""

    def __init__(self, blueprint: Blueprint, say: Callable[[str], None]) -> None:
        self.blueprint, self.settings, self.say = blueprint, blueprint.config.rl.cluster, say
        self.device: str = self.settings.device
        if self.device == "auto":
            self.device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        needs: dict[str, Any] = {"num_cpus": self.settings.sampler_cpus, "num_gpus": int(self.device == "cuda")}
        self.actors: Any = ray.remote(scheduling_strategy="SPREAD", **needs)(Replica)
        self.members: list[Member] = []
        self.weights: ray.ObjectRef | None = None
        self.waiting: dict[int, Turn] = {}
        """Those that no replica has."""
        self.losses, self.last_loss, self.resized = 0, "", 0.0
        self.none_since: float | None = None
        """Since when turns have had no replica to go to."""
        self._resize()

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = ray.put({name: Packed.of(tensor) for name, tensor in weights.items()})
        for member in self._ready():
            member.orders.append(member.actor.load.remote(self.weights))

    def submit(self, turns: Mapping[int, Turn]) -> None:
        self.waiting |= turns
        shares = {member: dict[int, Turn]() for member in self._ready()}
        for key in list(self.waiting) if shares else ():
            member = min(shares, key=lambda member: len(member.turns))
            member.turns[key] = shares[member][key] = self.waiting.pop(key)
        for member, share in shares.items():
            if share:
                member.orders.append(member.actor.add.remote(share))

    def poll(self) -> dict[int, Sample]:
        self._resize()
        ended: dict[int, Sample] = {}
        questions = [member.asked[-1] for member in self.members]
        ray.wait(questions, timeout=2 * MOMENT)
        answered, _ = ray.wait(questions, num_returns=len(questions), timeout=0)
        for member in list(self.members):
            if member.asked[-1] in answered:
                ended |= self._hear(member)
            elif member.ready and time.monotonic() - member.asked_at > self.settings.wait_seconds:
                self._lose(member, "it did not answer within rl.cluster.wait_seconds")
        self._check()
        self.submit({})
        return ended

    def _ready(self) -> list[Member]:
        return [member for member in self.members if member.ready]

    def _hear(self, member: Member) -> Mapping[int, Sample]:
        try:
            samples = member.hear()
        except RayError as error:
            self._lose(member, explain(error))
            return {}
        if samples:
            self.losses = 0
        if not member.ready:
            member.ready = True
            member.orders.append(member.actor.load.remote(self.weights))
            self.say(f"{len(self._ready())} of {self.settings.samplers} samplers run on Ray ({self.device})")
        return samples

    def _lose(self, member: Member, reason: str) -> None:
        ray.kill(member.actor)
        self.members.remove(member)
        self.losses, self.last_loss = self.losses + 1, f" The last was lost because: {reason}."
        log.warning("A sampler is lost, and its %d turns are sampled again: %s.", len(member.turns), reason)
        self.waiting |= member.turns

    def _resize(self) -> None:
        """To as many as are wanted, but leaving a CPU for rewards."""
        settings = self.settings
        if self.members and time.monotonic() - self.resized < RESIZE_SECONDS:
            return
        room = int(ray.cluster_resources().get("CPU", 0) - 1) // settings.sampler_cpus
        self.resized, size = time.monotonic(), max(1, min(settings.samplers, room))
        for member in sorted(self.members, key=lambda member: not member.ready)[size:]:
            self._lose(member, "the cluster has shrunk, and rewards need its CPU")
        while len(self.members) < size:
            actor = self.actors.remote()
            device = "cuda:0" if self.device == "cuda" else "cpu"  # Ray shows an actor only its own GPU.
            self.members.append(Member(actor, actor.open.remote(Path.cwd(), self.blueprint, device)))

    def _check(self) -> None:
        settings, now = self.settings, time.monotonic()
        self.none_since = None if self._ready() else self.none_since or now
        if self.none_since and self.losses >= MOST_LOSSES * settings.samplers:
            raise UserError(
                f"the Ray cluster at {settings.address} has lost {self.losses} samplers in a row.{self.last_loss} "
                f"Mend that, and run the same command again. Every node needs megatron-ernie, {Path.cwd()} and the "
                "run's files."
            )
        if self.none_since and now - self.none_since > settings.wait_seconds:
            free = ray.available_resources()
            raise UserError(
                f"the Ray cluster at {settings.address} has had no sampler for rl.cluster.wait_seconds="
                f"{settings.wait_seconds:g}.{self.last_loss} One needs {settings.sampler_cpus} CPU"
                f"{' and a GPU' * (self.device == 'cuda')} on one node, and {free.get('CPU', 0):g} CPU and "
                f"{free.get('GPU', 0):g} GPU are free. Add a node or wait longer, and run the same command again."
            )
