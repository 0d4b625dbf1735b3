"""Whether a job can fit, what to change if it cannot, and how much room its steps need."""

import os
from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor

from ernie_kernels import backend
from megatron_ernie.errors import UserError
from megatron_ernie.memory.keeper import Keeper
from megatron_ernie.memory.room import GIB, Shortage, format_bytes
from megatron_ernie.parallel.host import host_memory
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.training.footprint.parts import Parts, Setup
from megatron_ernie.training.footprint.state import LEAST_BYTES, Weights
from megatron_ernie.training.footprint.step import Held, Step, class_shares
from megatron_ernie.training.recipe import Stage
from megatron_ernie.training.settings import Config


def check_memory(
    config: Config, stage: Stage, vocab_size: int, device: torch.device, precision: str, ranks: int
) -> None:
    """Refuse a stage whose fullest rank cannot fit, even with all that offload could move on the host."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    check_fp8(config, precision, card, backend.capability(device))
    budget = config.memory.budget_gib
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()
    memory = min(memory, int(budget * GIB)) if budget else memory
    # First without building the model, which may be too large even to describe.
    held = Held(LEAST_BYTES * config.model.parameters(vocab_size) / ranks, 0, 0, 0)
    if held.state <= memory:
        held = _fullest(config, stage, vocab_size, device, precision, ranks)
    if config.memory.offload and (budget or device.type == "cuda"):
        held = held._replace(saved=0)
    if sum(held) > memory:
        sizes = f"at least {format_bytes(sum(held))} and has {format_bytes(memory)}"
        raise UserError(f"a rank needs {sizes}: {remedy(config, held, vocab_size)}")


def explain_shortage(
    error: torch.OutOfMemoryError,
    config: Config,
    stage: Stage,
    vocab_size: int,
    device: torch.device,
    precision: str,
    ranks: int,
) -> str:
    """What follows the name of the rank that has run out of memory."""
    held = _fullest(config, stage, vocab_size, device, precision, ranks)
    usual = f"With even routing the fullest rank needs about {format_bytes(sum(held))}"
    if not isinstance(error, Shortage):
        return f"ran out of memory. {usual}: {remedy(config, held, vocab_size)}"
    sizes = f"it needed at least {format_bytes(error.needed)} and has {format_bytes(error.capacity)}"
    # The weights did fit, so it is the step that has to shrink.
    return f"ran out of memory: {sizes}. {usual}, and {remedy(config, held._replace(state=0), vocab_size)}"


def remedy(config: Config, held: Held, vocab_size: int) -> str:
    """For the largest part of `held`."""
    memory, activations = config.memory, held.saved + held.working
    budget = ", raise memory.budget_gib" * bool(memory.budget_gib)
    if held.state >= max(activations, held.batch):
        return (
            f"the model has {config.model.parameters(vocab_size):,} parameters. Lower model.hidden, model.layers or "
            f"model.experts{budget}, or split it over more ranks with parallel.ep, parallel.pp or parallel.tp."
        )
    if held.batch > activations:
        return f"the batch is too large. Lower train.global_batch{budget}, or use more ranks."
    unused = ["memory.offload=true"] * (not memory.offload) + ["memory.recompute=full"] * (memory.recompute != "full")
    return (
        "the activations are too large. Lower train.micro_batch, train.seq_len, memory.expert_rows or memory.loss_rows"
        f"{budget}{''.join(f', set {each}' for each in unused)}, or split them with parallel.cp or parallel.tp."
    )


def build_keeper(config: Config, vocab_size: int, mesh: Mesh, precision: str, resident: Iterable[Tensor]) -> Keeper:
    """For a trainer whose weights, gradients and optimizer state are `resident`."""
    node, on_gpu, costliest = mesh.ep_within.size, mesh.device.type == "cuda", {"video>text": 1}
    setup = Setup(config.model, vocab_size, precision, mesh.layout, config.memory, node, on_gpu, costliest)
    return Keeper(config.memory, mesh.device, resident, cache(partial(_largest_part, setup)))


def _largest_part(setup: Setup, sequences: int, length: int) -> int:
    """A generous bound on what any one block or head allocates in either pass, with even routing."""
    parts = Parts(setup, sequences, length)
    blocks = [parts.dense] * bool(setup.model.dense_layers) + [parts.sparse]
    return int(2 * max(part.saved + part.working for part in (parts.first, *blocks, parts.last)) + parts.tables)


def _fullest(config: Config, stage: Stage, vocab_size: int, device: torch.device, precision: str, ranks: int) -> Held:
    layout, node = stage.parallel, int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    on_gpu = device.type == "cuda"
    setup = Setup(config.model, vocab_size, precision, layout, config.memory, node, on_gpu, class_shares(stage))
    step = Step(setup, stage, ranks, Weights(setup, config.train.freeze).states(layout, ranks))
    return max(map(step.held, range(layout.pp)), key=sum)


def check_fp8(config: Config, precision: str, card: str, capability: int) -> None:
    if config.memory.fp8_activations and precision == "fp32":
        raise UserError("memory.fp8_activations needs bf16, and this run is in fp32. Set train.precision=bf16.")
    lacks = f"needs compute capability 8.9, which the {card} lacks"
    if precision == "fp8" and capability < 89:
        raise UserError(f"the precision fp8 {lacks}. Set train.precision=bf16.")
    if config.memory.fp8_activations and capability < 89:
        raise UserError(f"memory.fp8_activations {lacks}. Use memory.recompute=selective in its place.")
