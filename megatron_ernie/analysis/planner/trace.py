"""Checking the arithmetic: one rank takes the trainer's real step, with fake tensors and the fake process group.

Weights and activations have shapes but no values. The batch is real, since the layout of CP follows from its mask.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Teaches fake tensors the collectives.
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from ernie_kernels import backend
from megatron_ernie.memory.meter import Meter, OpMode
from megatron_ernie.model import moe
from megatron_ernie.parallel.expert import Dispatch
from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.training.footprint.parts import chance_of_any
from megatron_ernie.training.footprint.step import Step
from megatron_ernie.training.recipe import Recipe, Stage
from megatron_ernie.training.settings import Config, ElasticSettings
from megatron_ernie.training.step.trainer import Trainer

FACTORIES = torch.ops.aten.empty.memory_format, torch.ops.aten.zeros.default, torch.ops.aten.full.default
LAYER_PASSES = 8
"""About as many passes through a layer are traced, which takes a second or two."""


class Check(NamedTuple):
    """Bytes, by the trace and by the arithmetic, of one rank in a short step on text."""

    rank: int
    micro_batches: int
    traced_peak: int
    estimated_peak: float
    traced_sent: int
    estimated_sent: float


def check(config: Config, stage: Stage, step: Step, index: int, most_passes: int = LAYER_PASSES) -> Check:
    """Trace the first rank of pipeline rank `index`, in a step like `step` but of few micro-batches."""
    contents, (_, parts), setup = step.contents(index), step.parts[0], step.setup
    count = max(1, min(step.micro_batches, most_passes // max(1, contents.dense + contents.sparse)))
    sizes = {
        "seq_len": stage.seq_len,
        "micro_batch": parts.sequences,
        "global_batch": count * parts.sequences * step.dp,
    }
    short = config.model_copy(
        update={
            "train": config.train.model_copy(update=sizes | {"steps": 1, "tokens": None, "ramp": None}),
            "parallel": setup.layout.model_copy(update={"ranks_per_node": setup.ep_grid[1]}),
            "memory": setup.memory.model_copy(update={"budget_gib": None}),
            "elastic": ElasticSettings(),
            "stages": (),
        }
    )
    rank = index * step.ranks // setup.layout.pp
    peak, sent = trace_step(short, setup.vocab_size, World(rank, step.ranks), count * parts.sequences)
    expected = Step(replace(setup, on_gpu=False, shares={}), Recipe(short).stages[0], step.ranks, step.states)
    return Check(rank, count, peak, sum(expected.held(index)), sent, sum(expected.sent(index).values()))


def trace_step(config: Config, vocab_size: int, world: World, sequences: int) -> tuple[int, int]:
    """The peak bytes of one rank, and the bytes that it sends."""
    fakes, meter = FakeTensorMode(allow_non_fake_inputs=True), Meter()
    batch = batch_from_tokens(torch.zeros(sequences, config.train.seq_len + 1).long(), config.model.mtp_depth)
    with _fake_mesh(config, world) as mesh, ExitStack() as stack:
        # An op's Python part allocates its outputs and its workspace. Its kernels only fill them.
        stack.enter_context(mock.patch.object(backend, "kernels_for", lambda *_: _NoKernels()))
        stack.enter_context(mock.patch.object(moe, "Dispatch", _EvenDispatch))
        stack.enter_context(_WithoutValues(fakes))
        with fakes:
            trainer = Trainer(config, vocab_size, mesh, config.train.precision)
        for group in mesh.groups:
            group.bytes_sent = 0
        meter.count([*trainer.optimizer.tensors(), *batch.tensors().values()])
        with meter:
            trainer.step(batch, 1)
    return meter.peak, sum(group.bytes_sent for group in mesh.groups)


@contextmanager
def _fake_mesh(config: Config, world: World) -> Iterator[Mesh]:
    """Only this rank's own groups are made: all those of ten thousand ranks would take many seconds."""
    mesh = Mesh(config.parallel, world, torch.device("meta"), config.model.kv_heads)
    mesh.device = torch.device("cpu")
    dist.init_process_group("fake", store=FakeStore(), rank=world.rank, world_size=world.size)
    try:
        for group in mesh.groups:
            group.handle = dist.new_group(list(group.ranks))
        yield mesh
    finally:
        dist.destroy_process_group()


class _WithoutValues(OpMode):
    """New floating-point tensors are fake, and whatever the host reads from a fake tensor is 1."""

    def __init__(self, fakes: FakeTensorMode) -> None:
        super().__init__()
        self.fakes = fakes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1
        if func in FACTORIES and (kwargs.get("dtype") or torch.float32).is_floating_point:
            with self.fakes:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


class _EvenDispatch(Dispatch):
    """Each rank sends and gets as many tokens as uniformly random routing would give it on average."""

    def _count(self, expert_ids: Tensor) -> dict[Group, tuple[list[int], list[int]]]:
        super()._count(expert_ids)
        (rows, top_k), across, within = expert_ids.shape, self.mesh.ep_across, self.mesh.ep_within
        on_node = self.experts_per_rank * within.size
        to_node, to_rank = (
            chance_of_any(some, on_node * across.size, top_k) for some in (on_node, self.experts_per_rank)
        )
        counts = {across: round(rows * to_node), within: round(across.size * rows * to_rank)}
        self.choices = rows * top_k
        return {group: ([count] * group.size, [count] * group.size) for group, count in counts.items()}

    def choices_in(self, parts: Sequence[Tensor]) -> Sequence[int | None]:
        return [None if self.choices is None else -(-self.choices // len(parts))] * len(parts)
