"""Whether a job can fit."""

import torch

from megatron_ernie.errors import UserError
from megatron_ernie.parallel.device import host_memory
from megatron_ernie.training.recipe import Stage
from megatron_ernie.training.settings import Config


def check_memory(
    config: Config, train: Stage, vocab_size: int, device: torch.device, precision: str, ranks: int
) -> None:
    """Refuse a job that cannot fit by a lower bound on what its fullest rank holds."""
    model, layout = config.model, train.parallel
    width = 4 if precision == "fp32" else 2
    parameters = model.parameters(vocab_size)
    copies = parameters * (width + 4) / (layout.pp * max(layout.tp, layout.ep))
    state = copies + parameters * (8 if precision == "fp32" else 12) / ranks
    sequences = -(-train.global_batch * layout.pp * layout.cp * layout.tp // ranks)
    rows = min(train.micro_batch, sequences) * train.seq_len / (layout.tp * layout.cp)
    per_row = 4 * model.hidden + 2 * model.head_dim * (model.heads + model.kv_heads)
    activations = rows * model.layers / layout.pp * per_row * width
    batch = sequences * train.seq_len * 40
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()
    if (needed := state + activations + batch) > memory:
        causes = {
            state: f"the model has {parameters:,} parameters. Lower model.hidden, model.layers or model.experts",
            activations: "the activations are too large. Lower train.micro_batch or train.seq_len",
            batch: "the batch is too large. Lower train.global_batch",
        }
        raise UserError(
            f"a rank needs at least {needed / 2**30:,.1f} GiB and has {memory / 2**30:,.1f}: "
            f"{causes[max(causes)]}, or use more ranks."
        )
