"""The pipeline executor beside `torch.distributed.pipelining`, on the same stack of plain MLP layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.ranks import on_all_devices
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.pipeline import Pipeline
from megatron_ernie.parallel.schedule import build_schedule
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World

LAYERS_PER_RANK = 4


def run(options: Options) -> Iterator[Result]:
    yield from on_all_devices(_time_schedules, options)


@dataclass
class _Stack:
    """This rank's stages of the layers, and one step's input."""

    stages: dict[int, nn.Module]
    last: int
    inputs: Tensor
    """[micro-batches, rows, width]."""

    def buffer(self, micro_batch: int) -> Tensor:
        return torch.empty_like(self.inputs[0])

    def forward(self, stage: int, micro_batch: int, hidden: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        output = self.stages[stage](self.inputs[micro_batch] if hidden is None else hidden)
        return (
            (None, nn.functional.mse_loss(output, self.inputs[micro_batch])) if stage == self.last else (output, None)
        )

    def after_backward(self, stage: int, micro_batch: int) -> None:
        """Nothing waits for these gradients."""


def _time_schedules(world: World, device: torch.device) -> list[Result]:
    mesh, results = Mesh(ParallelSettings(pp=world.size), world, device, kv_heads=1), []
    rows, width, dtype = (4096, 4096, torch.bfloat16) if device.type == "cuda" else (512, 256, torch.float32)
    inputs = torch.randn(2 * world.size, rows, width, device=device, dtype=dtype)
    for virtual in (1, 2):
        numbers = range(world.rank, world.size * virtual, world.size)
        stages = {number: _layers(LAYERS_PER_RANK // virtual, width).to(device, dtype) for number in numbers}
        stack = _Stack(stages, world.size * virtual - 1, inputs)
        steps = {OURS: _ours(stack, mesh), "torch.distributed.pipelining": _torch(stack, mesh)}
        ideal = (world.size - 1) / (virtual * len(inputs))
        case = (
            f"PP{world.size}, VP{virtual} on {device.type}: {len(inputs)} micro-batches, ideal idle / busy {ideal:.3f}"
        )
        results.append(Result(case, race(steps, device, repeats=2)))
    return results


def _layers(count: int, width: int) -> nn.Module:
    layers = ((nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)) for _ in range(count))
    return nn.Sequential(*(module for layer in layers for module in layer))


def _ours(stack: _Stack, mesh: Mesh) -> Callable[[], None]:
    actions = build_schedule(mesh.pp.size, len(stack.stages), len(stack.inputs))[mesh.pp.index]
    return lambda: Pipeline(mesh.pp, stack).run(actions)


def _torch(stack: _Stack, mesh: Mesh) -> Callable[[], object]:
    stages = [
        PipelineStage(module, number, stack.last + 1, mesh.device, group=mesh.pp.handle)
        for number, module in stack.stages.items()
    ]
    count, loss, batch = len(stack.inputs), nn.functional.mse_loss, stack.inputs.flatten(0, 1)
    schedule = (
        Schedule1F1B(stages[0], count, loss, scale_grads=False)
        if len(stages) == 1
        else ScheduleInterleaved1F1B([*stages], count, loss, scale_grads=False)
    )
    return lambda: schedule.step(*[batch][: mesh.pp.index == 0], target=batch, return_outputs=False)
