"""One step, with its gradients and its memory."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache

import torch

from megatron_ernie.memory.meter import Meter
from megatron_ernie.memory.settings import MemorySettings
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.training.step.trainer import Trainer
from tests.support.training import CPU, VOCABULARY, relative_error, share_of

WHOLE_BATCHES = 10**9
"""As `memory.expert_rows`, it turns sub-batching off."""

_mesh = cache(Mesh)
"""Each gloo group has a thread that keeps waking, so a layout's groups are made once."""


@dataclass
class Taken:
    """What one rank saw of a step."""

    metrics: dict
    offloaded_gib: float
    grads: dict
    biases: list
    sent: dict
    peak: int | None
    moved: int
    fetched_ahead: int
    caught: bool


def with_memory(config, budget=None, **settings):
    """`budget` is in bytes."""
    return config.model_copy(update={"memory": MemorySettings(**settings, budget_gib=budget and budget / 2**30)})


def take_step(world, config, batch, step=1, measure=False, device=CPU):
    """With `measure`, the peak of the trainer's tensors and of all that the step allocates."""
    mesh, meter = _mesh(config.parallel, world or World(), device, config.model.kv_heads), Meter()
    trainer = Trainer(config, VOCABULARY, mesh, config.train.precision)
    trainer.initialize()
    batch = share_of(batch, trainer.mesh)
    for group in trainer.mesh.groups:
        group.bytes_sent = 0
    meter.count([*trainer.optimizer.tensors(), *batch.tensors().values()])
    trainer.optimizer.update = _keeping_grads(trainer.optimizer, grads := {})
    with meter if measure else nullcontext():
        metrics = trainer.step(batch, step)
    offload = trainer.keeper.offload
    offloaded_gib = metrics.pop("offloaded_gib")
    return Taken(
        metrics,
        offloaded_gib,
        {key: torch.from_numpy(values) for key, values in grads.items()},
        [router.bias.tolist() for router in trainer.model.routers().values()],
        {group.name: group.bytes_sent for group in trainer.mesh.groups if group.bytes_sent},
        meter.peak if measure else None,
        *((offload.moved, offload.fetched_ahead, offload.catching) if offload else (0, 0, False)),
    )


def _keeping_grads(optimizer, grads):
    update = optimizer.update

    def keep_and_update(*args, **settings):
        # In NumPy, where no meter counts them.
        grads.update({(box.name, box.offsets): box.values.cpu().numpy().copy() for box in optimizer.boxes("grad")})
        update(*args, **settings)

    return keep_and_update


def assert_same_step(actual, expected, bound=0.0):
    assert actual.grads.keys() == expected.grads.keys()
    errors = {key: relative_error(grad, expected.grads[key]) for key, grad in actual.grads.items()}
    assert not {key: error for key, error in errors.items() if not error <= bound}
    assert actual.biases == expected.biases
    torch.testing.assert_close(actual.metrics, expected.metrics, rtol=bound, atol=0)


def full_batch(config, choices=None):
    """Each sequence is one document. The rows take the expert ids in `choices` in turn, in all layers."""
    size, length, model = config.train.global_batch, config.train.seq_len, config.model
    tokens = torch.randint(VOCABULARY, (size, length + 1), generator=torch.Generator().manual_seed(0))
    batch = batch_from_tokens(tokens, model.mtp_depth)
    if choices is None:
        return batch
    ids = torch.tensor(choices, dtype=torch.int32)[torch.arange(length) % len(choices)]
    return replace(batch, experts=ids[None, :, None].repeat(size, 1, model.layers - model.dense_layers, 1))
