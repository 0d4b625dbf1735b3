"""Whether a model fits, and how much is left for its cache."""

import torch

from megatron_ernie.checkpoint.stored import StoredModel
from megatron_ernie.errors import UserError
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.model.moe import RoutedExperts
from megatron_ernie.parallel.host import host_memory
from megatron_ernie.parallel.settings import ParallelSettings

CACHE_SHARE = 0.5
"""Of the memory that the weights leave. The rest is for activations, logits and the user."""


def check_fits(stored: StoredModel, layout: ParallelSettings, device: torch.device, precision: str) -> None:
    """Refuse a model by a lower bound on the weights that a rank holds."""
    settings, width = stored.settings, 4 if precision == "fp32" else 2
    experts = (settings.layers - settings.dense_layers) * settings.experts * 3 * settings.hidden * settings.expert_width
    others = settings.parameters(stored.vocab_size) - experts
    # FP8 keeps two one-byte copies of each expert beside its bf16 weights.
    needed = others * width / layout.tp + experts * (width + 2 * (precision == "fp8")) / layout.ep
    if needed > (memory := _available(device)):
        remedies = ["use the precision bf16"] * (precision != "bf16") + ["spread it over more devices with tp and ep"]
        raise UserError(
            f"the model {stored.folder} does not fit: in {precision}, its weights take at least "
            f"{needed / 2**30:,.1f} GiB on each rank, which has {memory / 2**30:,.1f}. "
            f"{', or '.join(remedies).capitalize()}."
        )


def cache_budget(backbone: Backbone, device: torch.device) -> int:
    """The bytes that the cache of a loaded model may take."""
    fp8 = [module for module in backbone.modules() if isinstance(module, RoutedExperts) and module.fp8]
    taken = sum(2 * weight.numel() for module in fp8 if module.quantized is None for weight in module.parameters())
    if device.type == "cpu":
        taken += sum(weight.nbytes for weight in backbone.parameters())
    return max(0, int(CACHE_SHARE * (_available(device) - taken)))


def _available(device: torch.device) -> int:
    """What is free on a GPU, or this rank's share of all the host's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return host_memory()
