"""A training step on two CPU ranks of one thread: each of our layouts, beside transformers under DeepSpeed's ZeRO-1."""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.ranks import run_ranks
from benchmarks.train import HEADLINE, Step, build_trainer, peer_loss, peer_with_optimizer, random_tokens, shaped_config
from megatron_ernie.parallel.device import choose_precision
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens

CPU = torch.device("cpu")
VOCABULARY, SEQUENCES, LENGTH = 4096, 8, 512
LAYOUTS = {
    "DP2": ["train.micro_batch=4"],
    "TP2": ["train.micro_batch=8", "parallel.tp=2"],
    "PP2": ["train.micro_batch=2", "parallel.pp=2"],
    "CP2": ["train.micro_batch=8", "parallel.cp=2"],
    "EP2": ["train.micro_batch=4", "parallel.ep=2"],
}


def run(options: Options) -> Iterator[Result]:
    yield run_ranks(2, _compare, options.quick, timeout=1800)[0]


def _compare(world: World, quick: bool) -> Result:
    tokens, precision = random_tokens(VOCABULARY, SEQUENCES, LENGTH), choose_precision("auto", CPU)
    steps = {f"{OURS} {name}": _our_step(world, tokens, precision, layout) for name, layout in LAYOUTS.items()}
    own, engines, notes = tokens[world.rank :: world.size], {}, {}
    if not all(map(importlib.util.find_spec, ("transformers", "deepspeed"))):
        notes["transformers with DeepSpeed"] = "not installed"
    else:
        engines["transformers, ZeRO-1"] = _engine(world, precision, compiled=False)
        if not quick:
            engines["transformers, ZeRO-1, compiled"] = _engine(world, precision, compiled=True)
    steps |= {name: partial(_peer_step, engine, own) for name, engine in engines.items()}
    seconds = race(steps, CPU, rounds=5, repeats=1)
    notes |= {name: _check_learning(engine, own, world) for name, engine in engines.items()}
    case = f"hidden 256, top-4 of 64, {SEQUENCES} x {LENGTH} tokens in {precision} on two CPU ranks"
    return Result(case, seconds, SEQUENCES * LENGTH, "tokens/s", notes)


def _our_step(world: World, tokens: Tensor, precision: str, layout: list[str]) -> Step:
    trainer = build_trainer(shaped_config(HEADLINE, *layout), VOCABULARY, CPU, precision, world)
    return partial(trainer.step, batch_from_tokens(tokens[trainer.mesh.dp.index :: trainer.mesh.dp.size]), 1)


def start_deepspeed(world: World, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **settings: Any) -> Any:
    """Its engine over gloo, which clips the gradient's norm at 1."""
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), DS_ACCELERATOR="cpu")
    import deepspeed

    settings |= {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
    # It would compile its shared-memory all-reduce here, and uses that only for inference.
    with mock.patch.object(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def _engine(world: World, precision: str, compiled: bool) -> Any:
    """With all its state in bf16, where we keep gradients, master weights and moments in fp32."""
    is_low = precision == "bf16"
    weights_type = torch.bfloat16 if is_low else torch.float32
    model, optimizer = peer_with_optimizer(shaped_config(HEADLINE), VOCABULARY, CPU, weights_type)
    if compiled:
        model.compile()
    bf16 = dict.fromkeys(("enabled", "bf16_master_weights_and_grads", "bf16_optimizer_states"), is_low)
    zero = {"stage": 1, "reduce_scatter": False, "reduce_bucket_size": 4_000_000}
    return start_deepspeed(world, model, optimizer, bf16=bf16, zero_optimization=zero)


def _peer_step(engine: Any, tokens: Tensor) -> float:
    engine.backward(loss := peer_loss(engine, tokens))
    engine.step()
    return loss.item()


def _check_learning(engine: Any, tokens: Tensor, world: World) -> str:
    """The race runs at the warm-up's first rate, so that the routing stays as it is. This takes a real step."""
    for group in engine.optimizer.param_groups:
        group["lr"] = 1e-3
    before, after = _peer_step(engine, tokens), _peer_step(engine, tokens)
    sums = world.gather([weight.double().sum().item() for weight in engine.parameters()])
    if not after < before - 0.05 or any(each != sums[0] for each in sums):
        raise RuntimeError(f"DeepSpeed's ranks do not train one model: the loss went from {before} to {after}")
    return f"a step at 1e-3 takes its loss from {before:.2f} to {after:.2f}"
