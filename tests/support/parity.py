"""The check that a layout gives one rank's results."""

from dataclasses import replace

import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World
from tests.support.training import assemble, random_batch, relative_error, train_briefly

FP32_BOUND = 1e-5


def on_one_rank(config, **train):
    """The same job on one rank, in one micro-batch."""
    train = config.train.model_copy(update={"micro_batch": config.train.global_batch, **train})
    return config.model_copy(update={"parallel": ParallelSettings(), "train": train})


def with_routing(batches, routing):
    """The batches, made to replay what one rank chose: near-ties may otherwise flip with the order of a sum."""
    if not routing:
        return batches
    by_step = zip(*routing.values(), strict=True)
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


def assert_matches_one_rank(config, ranks, batches=None, timeout=120, device="cpu"):
    """Loss, gradient norm, each gradient and each final weight, by relative L2 distance from one rank in fp32.

    The bound is 1e-5 in fp32, and twice one rank's own distance in bf16 and FP8.
    """
    batches = batches or [random_batch(config, step) for step in range(config.train.steps)]
    exact = train_briefly(World(), on_one_rank(config, precision="fp32"), batches, device)
    batches, expected = with_routing(batches, exact.routing), results([exact])
    bounds = dict.fromkeys(expected, FP32_BOUND)
    if config.train.precision != "fp32":
        alone = results([train_briefly(World(), on_one_rank(config), batches, device)])
        bounds = {name: max(FP32_BOUND, 2 * relative_error(alone[name], value)) for name, value in expected.items()}

    outcomes = run_ranks(ranks, train_briefly, config, batches, device, timeout=timeout)
    actual = results(outcomes)
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], value) for name, value in expected.items()}
    beyond = {name: (error, bounds[name]) for name, error in errors.items() if not error <= bounds[name]}
    assert not beyond, f"errors beyond their bounds: {beyond}"
    assert_copies_are_identical(outcomes)
    return errors
