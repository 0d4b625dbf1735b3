"""What follows a step for the routers: moving their biases, and keeping track of the experts' use."""

import torch
from torch import Tensor

from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.moe import rebalance
from megatron_ernie.model.subnet import Subnet
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.training.selection import first_match

USE_DECAY = 0.99


class Routers:
    def __init__(self, model: Backbone, mesh: Mesh, frozen: tuple[str, ...]) -> None:
        settings, routers = model.settings, model.routers()
        self.mesh, self.routers = mesh, list(routers.values())
        self.numbers = torch.tensor([router.number for router in self.routers], dtype=torch.int64, device=mesh.device)
        moving = [first_match(f"{name}.bias", frozen) is None for name in routers]
        self.moving = torch.tensor(moving, device=mesh.device).view(-1, 1)
        shape = settings.layers - settings.dense_layers, settings.experts
        self.use = torch.zeros(shape, dtype=torch.float64, device=mesh.device)
        """A running mean of each expert's tokens, over the steps that could choose all. A cut keeps the most used."""

    def rebalance(self, speed: float, subnet: Subnet, skipped: Tensor) -> dict[str, Tensor]:
        """Move the biases unless `skipped` is 1, and measure how evenly this step used the experts that it could."""
        if not len(self.use):
            return {}
        counts, taken = torch.zeros_like(self.use), 1 - skipped
        if self.routers:
            own = None if subnet.experts is None else subnet.experts[self.numbers]
            counts[self.numbers] = rebalance(self.routers, self.mesh.stage, self.moving * speed * taken, own).double()
        counts = self.mesh.pp.all_reduce(counts)()
        totals = counts.sum(1, keepdim=True)
        allowed = (totals > 0).expand_as(counts)
        if subnet.experts is None:
            self.use.lerp_(counts, (1 - USE_DECAY) * taken.double())
        else:
            allowed = allowed & subnet.experts
        loads = counts.amax(1) * allowed.sum(1) / totals[:, 0].clamp(min=1)
        return {
            "experts/unused": (allowed & (counts == 0)).sum(),
            "experts/max_load": loads.sum() / (totals > 0).sum().clamp(min=1),
        }
