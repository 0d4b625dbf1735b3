"""The check that a layout gives one rank's results."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from benchmarks.ranks import run_ranks
from megatron_ernie.memory.settings import MemorySettings
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World
from tests.support.training import assemble, random_batch, relative_error, train_briefly

FP32_BOUND = 1e-5
LOW_PRECISION_SEEDS = 5


def on_one_rank(config, **train):
    """The same job on one rank, in one micro-batch, and with all its activations in place."""
    train = config.train.model_copy(update={"micro_batch": config.train.global_batch, **train})
    memory = MemorySettings(fp8_activations=config.memory.fp8_activations and train.precision != "fp32")
    return config.model_copy(update={"parallel": ParallelSettings(), "train": train, "memory": memory})


def with_routing(batches, routing):
    """The batches, made to replay what one rank chose: near-ties may otherwise flip with the order of a sum."""
    if not routing:
        return batches
    top_k = max(ids.shape[1] for passes in routing.values() for ids in passes)
    by_step = zip(*([F.pad(ids, (0, top_k - ids.shape[1])) for ids in each] for each in routing.values()), strict=True)
    return [
        replace(batch, experts=torch.stack(layers, dim=1).unflatten(0, batch.tokens.shape))
        for batch, layers in zip(batches, by_step, strict=True)
    ]


def results(outcomes):
    """Everything that must match, by name."""
    grads = assemble(box for outcome in outcomes for box in outcome.grads)
    state = assemble(box for outcome in outcomes for box in outcome.state)
    curves = {key: torch.tensor([step[key] for step in outcomes[0].metrics]) for key in ("loss", "grad_norm")}
    weights = {name: value for name, value in state.items() if name.startswith("model.")}
    return {f"gradient of {name}": grad for name, grad in grads.items()} | weights | curves


def assert_copies_are_identical(outcomes):
    first = {}
    for name, offsets, values in (copy for outcome in outcomes for copy in outcome.copies):
        assert torch.equal(first.setdefault((name, offsets), values), values), f"copies of {name} drifted apart"
    assert all(outcome.metrics == outcomes[0].metrics for outcome in outcomes)


def train_each(world, jobs, device):
    return [train_briefly(world, config, batches, device) for config, batches in jobs]


def distances(runs, references):
    """By name, the relative L2 distance of several runs' results, taken together, from their references'."""
    assert all(run.keys() == reference.keys() for run, reference in zip(runs, references, strict=True))
    return {
        name: relative_error(*(torch.stack([each[name] for each in side]) for side in (runs, references)))
        for name in references[0]
    }


def assert_matches_one_rank(config, ranks, batches=None, timeout=600, device="cpu"):
    """Loss, gradient norm, each gradient and each final weight, by relative L2 distance from one rank in fp32.

    The bound is 1e-5 in fp32, and twice one rank's own distance in bf16 and FP8. There both distances are taken over
    several seeds, because that of a single run's gradient norm varies threefold from seed to seed.
    """
    jobs, expected, is_fp32 = [], [], config.train.precision == "fp32"
    for seed in range(1, 2 if is_fp32 else 1 + LOW_PRECISION_SEEDS):
        seeded = config.model_copy(update={"run": config.run.model_copy(update={"seed": seed})})
        data = batches or [random_batch(config, 100 * (seed - 1) + step) for step in range(config.train.steps)]
        exact = train_briefly(World(), on_one_rank(seeded, precision="fp32"), data, device)
        jobs.append((seeded, with_routing(data, exact.routing)))
        expected.append(results([exact]))
    bounds = dict.fromkeys(expected[0], FP32_BOUND)
    if not is_fp32:
        alone = train_each(World(), [(on_one_rank(seeded), data) for seeded, data in jobs], device)
        own = distances([results([outcome]) for outcome in alone], expected)
        bounds = {name: max(FP32_BOUND, 2 * distance) for name, distance in own.items()}

    by_seed = list(zip(*run_ranks(ranks, train_each, jobs, device, timeout=timeout), strict=True))
    errors = distances([results(outcomes) for outcomes in by_seed], expected)
    beyond = {name: (error, bounds[name]) for name, error in errors.items() if not error <= bounds[name]}
    assert not beyond, f"errors beyond their bounds: {beyond}"
    for outcomes in by_seed:
        assert_copies_are_identical(outcomes)
    print(f"the error nearest its bound is {max(errors[name] / bounds[name] for name in errors):.2f} of it")
    return errors
