"""The terms of the loss. Each is a weighted sum over rows, to be divided by the whole step's weight for it."""

import torch
from torch import Tensor

from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.model.vision import bit_weights
from megatron_ernie.sequence.batch import Batch


def text_terms(settings: ModelSettings) -> list[str]:
    return ["text", *(f"mtp {depth}" for depth in range(1, settings.mtp_depth + 1))]


def loss_terms(settings: ModelSettings) -> list[str]:
    plain = ["plain image", "plain video"] if settings.vision else []
    return [*text_terms(settings), *settings.modalities[1:], *plain]


def term_weights(batch: Batch, settings: ModelSettings) -> Tensor:
    """fp64 [terms]: the sum of each term's weights in `batch`."""
    text = batch.weights.sum((0, 1), dtype=torch.float64)
    totals = dict.fromkeys(loss_terms(settings), text.new_zeros(())) | dict(
        zip(text_terms(settings), text, strict=True)
    )
    for kind, media in batch.media.items():
        if kind.startswith("drawn/"):
            for term, weights in bit_weights(media.values).items():
                totals[term] = totals[term] + weights.sum(dtype=torch.float64)
        elif kind == "spoken":
            # Every row has a first level, be it only the end.
            totals["audio"] = (media.values["codes"][:, 1:] >= 0).sum(dtype=torch.float64) + len(media.rows)
    return torch.stack(list(totals.values()))
