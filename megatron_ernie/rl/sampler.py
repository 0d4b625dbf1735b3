"""A sampler replica, which is the generation engine with weights that change, and a pool of them on this machine."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_ernie.checkpoint.manifest import newest_checkpoint
from megatron_ernie.checkpoint.stored import StoredModel, open_model
from megatron_ernie.errors import UserError
from megatron_ernie.inference.engine import Engine
from megatron_ernie.inference.prompt import Prompt, Reader
from megatron_ernie.inference.request import Generation, Limits, Request
from megatron_ernie.model.backbone import Backbone
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.sharding import Placement
from megatron_ernie.parallel.world import World
from megatron_ernie.rl.pools import Sample, Turn
from megatron_ernie.rl.settings import RLConfig, RLSettings
from megatron_ernie.sequence.document import Heard, Piece, Seen
from megatron_ernie.training.folder import RunFolder

T = TypeVar("T")


class Blueprint(NamedTuple):
    """All that it takes to make a replica, on any machine that sees the run folder."""

    config: RLConfig
    source: Path
    """The model that the launch began with."""
    precision: str

    def open(self) -> StoredModel:
        """The run's architecture and tokenizers. Its newest checkpoint has them too, and may outlive `source`."""
        stored = open_model(newest_checkpoint(RunFolder(self.config.run.dir).checkpoints) or self.source)
        settings = self.config.model.model_copy(update={"mtp_depth": 0})
        return replace(stored, settings=settings, max_length=self.config.train.seq_len)


class Sampler:
    """The whole model on one device, in the trainer's precision. It has no weights before the first `load`."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.settings, self.device, stored = blueprint.config.rl, device, blueprint.open()
        mesh = Mesh(ParallelSettings(), World(), device, stored.settings.kv_heads)
        dtype = torch.float32 if blueprint.precision == "fp32" else torch.bfloat16
        place = Placement(mesh, dtype, fp8=blueprint.precision == "fp8")
        backbone = Backbone(stored.settings, stored.vocab_size, place).requires_grad_(False).eval()
        limits = Limits(self.settings.max_batch, cache_tokens=self.settings.cache_tokens)
        self.engine, self.reader = Engine(backbone, stored, mesh, limits, graphs=True), _Encoded(stored)
        self.replays = self.settings.replay and bool(backbone.routers())
        self.keys: dict[int, int] = {}
        """The turns under way, by their number in the engine."""

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Turns under way keep the keys and values that older weights gave them."""
        for name, tensor in self.engine.backbone.state_dict().items():
            tensor.copy_(weights[name])
        self.engine.weights_changed()

    def add(self, key: int, turn: Turn) -> None:
        settings, self.reader.media = self.settings, turn.media
        request = Request(
            turn.ids,
            max_tokens=turn.max_tokens,
            temperature=settings.temperature,
            seed=turn.seed,
            stop=settings.turn_end if settings.environment else (),
            experts=self.replays,
        )
        self.keys[self.engine.add(request, self.reader)] = key

    def step(self) -> dict[int, Sample]:
        """Run the model once. Returns the turns that ended."""
        return {self.keys.pop(number): self._sample(result) for number, result in self.engine.step().items()}

    def _sample(self, result: Generation) -> Sample:
        calls, experts = result.finish_reason == "stop", None if result.experts is None else result.experts.numpy()
        return Sample(result.token_ids, result.log_probs, experts, result.text + self.settings.turn_end * calls, calls)


class _Encoded(Reader):
    """Puts media that are encoded already before a request's ids."""

    media: list[Seen | Heard | Piece]

    def prompt(self, request: Request) -> Prompt:
        return Prompt(self.media, list(map(int, request.prompt)))


def check_devices(settings: RLSettings) -> None:
    """Refuse a sampler's absent device before anything is trained."""
    for device in map(torch.device, settings.samplers):
        if device.type == "cuda" and device.index >= torch.cuda.device_count():
            raise UserError(f"rl.samplers names {device}, which this machine does not have. Remove it.")


class LocalSamplers:
    """Replicas in this process. They step together and only when polled, so no result depends on timing."""

    def __init__(self, blueprint: Blueprint, device: torch.device, resources: ExitStack) -> None:
        devices = [torch.device(name) for name in blueprint.config.rl.samplers] or [device]
        self.replicas = [Sampler(blueprint, each) for each in devices]
        self.map = resources.enter_context(ThreadPoolExecutor(len(devices))).map if devices[1:] else map

    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._on_each(lambda replica: replica.load(weights))

    def submit(self, turns: Mapping[int, Turn]) -> None:
        for key, turn in turns.items():
            min(self.replicas, key=lambda replica: len(replica.keys)).add(key, turn)

    def poll(self) -> dict[int, Sample]:
        ended = self._on_each(lambda replica: replica.step() if replica.keys else {})
        return {key: sample for part in ended for key, sample in part.items()}

    def _on_each(self, work: Callable[[Sampler], T]) -> list[T]:
        def run(replica: Sampler) -> T:
            with torch.cuda.device(replica.device) if replica.device.type == "cuda" else nullcontext():
                return work(replica)

        return list(self.map(run, self.replicas))
