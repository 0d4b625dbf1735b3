"""Two grids over the same ranks: PP x DP x CP x TP for attention, and PP x expert-DP x EP for routed experts."""

import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.settings import TIMEOUT_MINUTES, ParallelSettings
from megatron_ernie.parallel.world import World


class Mesh:
    """This rank's device and groups. The last axis of each grid holds neighbouring ranks.

    On the meta device it connects to nobody, and only says what the rank would hold.
    """

    def __init__(self, layout: ParallelSettings, world: World, device: torch.device, kv_heads: int) -> None:
        self.layout, self.world, self.device = layout, world, device
        self.groups: list[Group] = []
        ranks = torch.arange(world.size)

        grid = ranks.view(layout.pp, -1, layout.cp, layout.tp)
        self.pp = self._group("pp", grid, 0)
        self.dp = self._group("dp", grid, 1)
        self.cp = self._group("cp", grid, 2)
        self.tp = self._group("tp", grid, 3)
        self.replica = self._group("replica", grid, 0, 2, 3)
        """The ranks that work on the same sequences."""

        # The groups below hold copies of the same weights.
        self.stage = self._group("stage", grid, 1, 2, 3)
        self.split_copies = self._group("split copies", grid, 1, 2) if layout.tp > 1 else self.stage
        self.kv_copies = self.split_copies
        """With fewer KV heads than TP ranks, neighbouring TP ranks share a head."""
        if layout.tp > kv_heads:
            self.kv_copies = self._group("kv copies", grid.unflatten(3, (kv_heads, -1)), 1, 2, 4)
        self.end_copies = self.split_copies
        """The first and the last stage together."""
        if layout.pp > 1:
            self.end_copies = self._group("end copies", grid[[0, -1]], 0, 1, 2)

        within = math.gcd(layout.ep, layout.ranks_per_node or self._ranks_per_node()) if layout.ep > 1 else 1
        expert_grid = ranks.view(layout.pp, -1, layout.ep // within, within)
        self.expert_copies = self._group("expert copies", expert_grid, 1) if layout.ep > 1 else self.stage
        self.ep_across = self._group("ep across nodes", expert_grid, 2)
        self.ep_within = self._group("ep within a node", expert_grid, 3)
        self.ep_index = self.ep_across.index * within + self.ep_within.index
        self._connect()

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks."""
        return self.pp.all_reduce(self.stage.all_reduce(tensor)())()

    def any(self, condition: object) -> bool:
        """As `World.any`, for use between steps, when a save may have the world to itself."""
        if self.world.size == 1:
            return bool(condition)
        return bool(self.sum(torch.full((), float(bool(condition)), device=self.device)))

    def _group(self, name: str, grid: Tensor, *axes: int) -> Group:
        """The ranks that differ from this one only along `axes`; just this one, if it is not in `grid`."""
        grid = grid.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        partition = grid.reshape(-1, grid.shape[-1]).tolist()
        handle = None
        if len(partition[0]) > 1 and self.device.type != "meta":
            # The watch comes first, and excuses compiling. This is for a transfer that all ranks began, and never ends.
            timeout = timedelta(minutes=3 * max(self.world.timeout_minutes, TIMEOUT_MINUTES))
            backend = "nccl" if self.device.type == "cuda" else None
            with self.world.ledger.talking(f"connecting the group '{name}'"):
                handle, _ = dist.new_subgroups_by_enumeration(partition, timeout, backend, group_desc=name)
        ranks = next((ranks for ranks in partition if self.world.rank in ranks), [self.world.rank])
        self.groups.append(Group(name, tuple(ranks), ranks.index(self.world.rank), handle, self.world.ledger))
        return self.groups[-1]

    def _ranks_per_node(self) -> int:
        """Where nodes differ in size, the largest number that divides all."""
        here = int(os.environ.get("LOCAL_WORLD_SIZE", self.world.size))
        return here if self.device.type == "meta" else self.world.share(math.gcd(*self.world.gather(here)))

    def _connect(self) -> None:
        """Use each group once, now.

        NCCL connects at first use. It blocks the host for that, needs all ranks in a group's first transfer, and
        allocates outside PyTorch's cache, which in the middle of a step may hold all the memory there is.
        """
        for group in (group for group in self.groups if group.handle):
            sent, received = torch.zeros(2, group.size, device=self.device)
            group.all_reduce(sent)()
            group.all_gather(sent)()
            if group in (self.tp, self.cp, self.ep_across, self.ep_within):
                group.all_to_all(sent)()
            for step in (1, -1) if group is self.pp else ():
                to, source = (group.index + step) % group.size, (group.index - step) % group.size
                group.send_receive([(sent, to)], [(received, source)])()
            group.bytes_sent = 0
