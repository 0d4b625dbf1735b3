"""A small network with its optimizer, whole on every rank."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw  # The class would import torch._dynamo, which takes as long as torch itself.

from megatron_ernie.parallel.group import Group

BETAS, EPSILON, WEIGHT_DECAY, CLIP = (0.9, 0.95), 1e-8, 0.01, 1.0


class Learner:
    """AdamW on the weights that require a gradient. One that a step did not use has a zero gradient."""

    def __init__(self, network: nn.Module, lr: float, ranks: Group) -> None:
        self.network, self.lr, self.ranks = network, lr, ranks
        self.named = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        self.weights = list(self.named.values())
        sizes = [weight.numel() for weight in self.weights]
        self.gradient = self.weights[0].new_zeros(sum(sizes))
        for weight, part in zip(self.weights, self.gradient.split(sizes), strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())
        self.optimizer = {
            "exp_avg": [torch.zeros_like(weight) for weight in self.weights],
            "exp_avg_sq": [torch.zeros_like(weight) for weight in self.weights],
            "step": [torch.zeros((), device=weight.device) for weight in self.weights],
        }

    def backward(self, loss: Tensor, keep_graph: bool) -> None:
        """Take the gradient of this rank's `loss` for this network alone."""
        self.gradient.zero_()
        loss.backward(inputs=self.weights, retain_graph=keep_graph)

    def reduce(self) -> Tensor:
        """Sum the ranks' gradients and clip them. Returns the norm before clipping."""
        norm = self.ranks.all_reduce(self.gradient)().norm()
        self.gradient /= (norm / CLIP).clamp(min=1)
        return norm

    @torch.no_grad()
    def update(self, rate_factor: float) -> None:
        columns: list[list[Any]] = [self.weights, [weight.grad for weight in self.weights], *self.optimizer.values()]
        for decays in (True, False):
            chosen = [(weight.ndim > 1) == decays for weight in self.weights]
            weights, gradients, means, squares, steps = (list(compress(column, chosen)) for column in columns)
            adamw(
                weights, gradients, means, squares, [], steps, fused=True, lr=self.lr * rate_factor, beta1=BETAS[0],
                beta2=BETAS[1], eps=EPSILON, weight_decay=WEIGHT_DECAY * decays, amsgrad=False, maximize=False,
            )  # fmt: skip

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the network and the optimizer."""
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for part, column in self.optimizer.items():
            tensors |= {f"optimizer.{name}.{part}": tensor for name, tensor in zip(self.named, column, strict=True)}
        return tensors
