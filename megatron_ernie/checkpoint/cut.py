"""Sub-models: a stored model with fewer layers, fewer experts or a lower top-k."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.checkpoint.weights import Weights
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.sharding import Box


def cut_model(
    model: StoredModel, layers: int | None = None, experts: int | None = None, experts_per_token: int | None = None
) -> StoredModel:
    """A model of its own, which reads only the weights that it keeps. None leaves that dimension whole."""
    if (layers, experts, experts_per_token) == (None, None, None):
        return model
    whole = model.settings
    heads = f", as {whole.audio_levels} layers carry its audio heads" if whole.audio else ""
    layers = _within("--layers", layers, max(whole.audio_levels, 1), whole.layers, heads)
    top_k = _within("--experts-per-token", experts_per_token, 1, whole.experts_per_token)
    experts = _within(
        "--experts", experts, top_k, whole.experts, f", as each token takes {top_k} (--experts-per-token)"
    )
    kept_layers = whole.kept_layers(layers)
    sparse = [layer for layer in kept_layers if layer >= whole.dense_layers]
    sizes = {"layers": layers, "dense_layers": layers - len(sparse), "experts": experts, "experts_per_token": top_k}
    kept = {layer: most_used(model, layer, experts) for layer in sparse}
    use = [[model.expert_use[layer - whole.dense_layers][n] for n in kept[layer]] for layer in kept if model.expert_use]
    weights = CutWeights(model.weights, kept_layers, kept, whole.experts)
    return replace(model, settings=whole.model_copy(update=sizes), weights=weights, expert_use=use)


def most_used(model: StoredModel, layer: int, count: int) -> list[int]:
    """That many of a layer's experts, in their own order.

    An import brings no record of use. There the lowest biases tell which experts the router wants most.
    """
    if model.expert_use:
        use = torch.tensor(model.expert_use[layer - model.settings.dense_layers])
    else:
        bias = torch.empty(model.settings.experts)
        model.read([Box(f"layers.{layer}.mlp.router.bias", (len(bias),), (0,), bias)])
        use = -bias
    return sorted(use.argsort(descending=True, stable=True)[:count].tolist())


@dataclass(frozen=True)
class CutWeights:
    whole: Weights
    layers: list[int]
    """For each layer, its number in the whole model."""
    experts: dict[int, list[int]]
    """The experts that are kept, by the whole model's layer."""
    all_experts: int

    def dtype(self, name: str) -> torch.dtype:
        return self.whole.dtype(self._origin(name)[0])

    def read(self, boxes: Sequence[Box]) -> None:
        self.whole.read([part for box in boxes for part in self._parts(box)])

    def _origin(self, name: str) -> tuple[str, list[int] | None]:
        """The name in the whole model and, if the tensor's first dimension is the experts, those that are kept."""
        if not (match := re.fullmatch(r"layers\.(\d+)\.(.*)", name)):
            return name, None
        layer = self.layers[int(match[1])]
        by_expert = match[2].startswith(("mlp.router.", "mlp.experts."))
        return f"layers.{layer}.{match[2]}", self.experts[layer] if by_expert else None

    def _parts(self, box: Box) -> Iterator[Box]:
        name, experts = self._origin(box.name)
        if experts is None or len(experts) == self.all_experts:
            yield replace(box, name=name)
            return
        for values, expert in zip(box.values.detach().split(1), experts[box.offsets[0] :], strict=False):
            yield Box(name, (self.all_experts, *box.shape[1:]), (expert, *box.offsets[1:]), values)


def _within(option: str, value: int | None, least: int, most: int, reason: str = "") -> int:
    if value is not None and not least <= value <= most:
        why = reason if value < least else ""
        raise UserError(f"{option} {value} is not possible for this model{why}. Give {least} to {most}.")
    return most if value is None else value
