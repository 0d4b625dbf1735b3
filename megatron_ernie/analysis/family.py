"""The losses of a model's sub-models. Each runs inside the whole model, so no weight is read twice."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_ernie.analysis.evaluation import mean_losses
from megatron_ernie.checkpoint.cut import most_used
from megatron_ernie.data.corpus import Progress
from megatron_ernie.inference.model import Model
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.model.subnet import Subnet
from megatron_ernie.sequence.batch import Batch


class Cut(NamedTuple):
    layers: int
    experts: int
    experts_per_token: int

    @classmethod
    def of(cls, whole: ModelSettings, depth: float = 1, width: float = 1, sparsity: float = 1) -> "Cut":
        """The possible cut nearest to those shares of the layers, the experts and the top-k."""
        layers = max(round(depth * whole.layers), whole.audio_levels, 1)
        if whole.dense_layers == whole.layers:
            width = sparsity = 1
        top_k = max(round(sparsity * whole.experts_per_token), 1)
        return cls(layers, max(round(width * whole.experts), top_k), top_k)

    def __str__(self) -> str:
        layers, experts = "layer" + "s" * (self.layers > 1), "expert" + "s" * (self.experts > 1)
        return f"{self.layers} {layers}, top-{self.experts_per_token} of {self.experts} {experts}"


def measure_cuts(
    model: Model, batches: Sequence[Batch], cuts: Sequence[Cut], progress: Progress
) -> dict[Cut, dict[str, float]]:
    """The loss of each modality that `batches` has targets for, as `ernie eval` gives it for that cut."""
    distinct, losses = dict.fromkeys(cuts), dict[Cut, dict[str, float]]()
    for number, cut in enumerate(distinct):
        progress("Scoring sub-models", number / len(distinct))
        losses[cut], _ = mean_losses(model, batches, _subnet(model, cut))
    return losses


def _subnet(model: Model, cut: Cut) -> Subnet:
    whole = model.settings
    if cut.experts == whole.experts:
        return Subnet(cut.layers, None, cut.experts_per_token)
    kept = torch.tensor([most_used(model.stored, n, cut.experts) for n in range(whole.dense_layers, whole.layers)])
    mask = torch.zeros(len(kept), whole.experts, dtype=torch.bool).scatter_(1, kept, True)
    return Subnet(cut.layers, mask.to(model.device), cut.experts_per_token)
