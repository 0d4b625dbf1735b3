"""Elastic training: which part of the model each step trains."""

import math

import numpy as np
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.model.subnet import WHOLE, Subnet
from megatron_ernie.sequence.batch import to_device
from megatron_ernie.training.settings import ElasticSettings


def check_elastic(elastic: ElasticSettings, layers: int, audio_levels: int) -> None:
    if elastic.enabled and elastic.depth_chance and 2 * audio_levels > layers:
        raise UserError(
            f"with elastic depth, at most half of the layers may carry audio heads, and the codec has {audio_levels} "
            f"levels. Set model.layers to {2 * audio_levels} or more, or elastic.depth_chance=0."
        )


def draw_subnet(elastic: ElasticSettings, model: ModelSettings, seed: int, step: int, device: torch.device) -> Subnet:
    """A function of the seed and the step alone, so all ranks agree. The three dimensions are drawn independently."""
    if not elastic.enabled:
        return WHOLE
    random = np.random.default_rng([seed, step, *b"elastic"])
    shallow, narrow, sparse = random.random(3) < [elastic.depth_chance, elastic.width_chance, elastic.sparsity_chance]
    fewest = max(math.ceil(elastic.least_depth * model.layers), model.audio_levels)
    layers = int(random.integers(fewest, model.layers)) if shallow and fewest < model.layers else None
    top_k = int(random.integers(1, model.experts_per_token)) if sparse and model.experts_per_token > 1 else None
    if not narrow:
        return Subnet(layers, None, top_k)
    kept = max(round(elastic.width * model.experts), model.experts_per_token)
    ranks = random.permuted(np.tile(np.arange(model.experts), (model.layers - model.dense_layers, 1)), axis=1)
    return Subnet(layers, to_device(torch.from_numpy(ranks < kept), device), top_k)
