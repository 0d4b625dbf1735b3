"""A small network with its optimizer, whole on every rank, and the checkpoint of such networks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from megatron_ernie.errors import UserError
from megatron_ernie.files import write_atomically
from megatron_ernie.parallel.group import Group

VERSION = 1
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


class Checkpoint:
    """One safetensors file, replaced whole. JSON in its header holds the step, and the `facts` that decided it."""

    def __init__(self, path: Path, learners: Mapping[str, Learner], facts: Mapping[str, Any], advice: str) -> None:
        self.path, self.facts, self.advice = path, facts, advice
        self.tensors = {
            f"{role}.{name}": tensor for role, learner in learners.items() for name, tensor in learner.state().items()
        }

    def save(self, step: int) -> None:
        record = json.dumps({"version": VERSION, "step": step, "facts": self.facts})
        copies = {name: tensor.cpu().contiguous().clone() for name, tensor in self.tensors.items()}
        try:
            write_atomically(self.path, safetensors.torch.save(copies, {"record": record}))
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}. Make room, and run again.") from error

    def load(self) -> int:
        """Fill the learners, and return the step. Without a file, that is 0."""
        if not self.path.exists():
            return 0
        try:
            with safe_open(self.path, "pt") as file:
                record = json.loads((file.metadata() or {})["record"])
                self._check(record)
                for name, tensor in self.tensors.items():
                    tensor.copy_(file.get_tensor(name).view_as(tensor))
                return int(record["step"])
        except (SafetensorError, OSError, KeyError, ValueError, RuntimeError) as error:
            raise UserError(f"{self.path} is damaged ({error}). Delete it to train anew.") from error

    def _check(self, record: dict[str, Any]) -> None:
        if record["version"] != VERSION:
            raise UserError(f"{self.path} was written by a newer megatron-ernie. Upgrade to resume it.")
        for key, before in record["facts"].items():
            if before != (now := self.facts.get(key)):
                change = f"other {key}" if " " in key else f"{key}={before}, not {now}"
                raise UserError(
                    f"{self.path.parent} holds a training with {change}, and it can be neither changed nor extended. "
                    f"Go back to that, or delete {self.path.parent.parent} to train anew. {self.advice}".rstrip()
                )
