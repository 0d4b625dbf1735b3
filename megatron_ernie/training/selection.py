"""Choosing weights by patterns of their names, to freeze them or to give them a learning rate of their own."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import torch

from megatron_ernie.errors import UserError
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.sharding import named_weights
from megatron_ernie.training.settings import Config


def first_match(name: str, patterns: Iterable[str]) -> str | None:
    """A shell pattern matches a weight if it matches its name or that of a module around it."""
    return next((each for each in patterns if fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*")), None)


def freeze(model: Backbone, patterns: Collection[str]) -> None:
    for name, weight in named_weights(model).items():
        weight.requires_grad_(first_match(name, patterns) is None)


def check_patterns(model: Backbone, config: Config, mesh: Mesh) -> None:
    """Refuse a pattern that names nothing on any stage, which is surely a slip, and a model with nothing to train."""
    weights = named_weights(model)
    factors, names = config.optimizer.lr_factors, model.state_dict()
    uses = [("train.freeze", pattern) for pattern in config.train.freeze]
    uses += [("optimizer.lr_factors", pattern) for pattern in factors]
    if not uses:
        return
    found = [any(first_match(name, [pattern]) for name in names) for pattern in config.train.freeze]
    found += [any(first_match(name, factors) == pattern for name in weights) for pattern in factors]
    trained = any(weight.requires_grad for weight in weights.values())
    *found, trained = mesh.pp.all_reduce(torch.tensor([*found, trained], device=mesh.device).int())().tolist()
    for (key, pattern), matched in zip(uses, found, strict=True):
        if not matched:
            raise UserError(
                f"{key}: {pattern} matches no weight{', or none first' * (pattern in factors)}. Names are like "
                "embedding, layers.0.attention.query, layers.1.mlp.router.weight and layers.1.mlp.experts.down."
            )
    if not trained:
        raise UserError("train.freeze matches every weight, so there is nothing to train.")
