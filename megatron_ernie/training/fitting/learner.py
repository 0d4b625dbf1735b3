"""A small network with its optimizer, whole on every rank."""

import torch
from torch import Tensor, nn

from megatron_ernie.parallel.group import Group

BETAS, WEIGHT_DECAY, CLIP = (0.9, 0.95), 0.01, 1.0


class Learner:
    """AdamW on the weights that require a gradient. One that a step did not use has a zero gradient."""

    def __init__(self, network: nn.Module, lr: float, ranks: Group) -> None:
        self.network, self.lr, self.ranks = network, lr, ranks
        self.named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.weights = list(self.named.values())
        sizes = [weight.numel() for weight in self.weights]
        self.gradient = self.weights[0].new_zeros(sum(sizes))
        groups = [
            {"params": [weight for weight in self.weights if weight.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [weight for weight in self.weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        for weight, part in zip(self.weights, self.gradient.split(sizes), strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())
            # Made now, and not by the first update, so that a checkpoint always holds the same tensors.
            moments = {moment: torch.zeros_like(weight) for moment in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}

    def backward(self, loss: Tensor, keep_graph: bool) -> None:
        """Take the gradient of this rank's `loss` for this network alone."""
        self.gradient.zero_()
        loss.backward(inputs=self.weights, retain_graph=keep_graph)

    def reduce(self) -> Tensor:
        """Sum the ranks' gradients and clip them. Returns the norm before clipping."""
        norm = self.ranks.all_reduce(self.gradient)().norm()
        self.gradient /= (norm / CLIP).clamp(min=1)
        return norm

    def update(self, rate_factor: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * rate_factor
        self.optimizer.step()

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the network and the optimizer."""
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, weight in self.named.items():
            tensors |= {f"optimizer.{name}.{part}": tensor for part, tensor in self.optimizer.state[weight].items()}
        return tensors
