"""What the memory settings cost a training step when there is room to spare."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.train import ABLATION, HEADLINE, build_trainer
from megatron_ernie.config import read_config
from megatron_ernie.memory.keeper import Keeper
from megatron_ernie.memory.offload import Offload
from megatron_ernie.memory.room import Room
from megatron_ernie.memory.settings import MemorySettings
from megatron_ernie.parallel.device import choose_precision
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.training.settings import Config

SETTINGS: dict[str, dict[str, Any]] = {
    "nothing": {"offload": False},
    "offload ready": {},
    "FP8 storage": {"fp8_activations": True},
    "selective": {"recompute": "selective"},
    "full": {"recompute": "full"},
}


def run(options: Options) -> Iterator[Result]:
    device, on_gpu = options.device, options.device.type == "cuda"
    shape, vocab_size, length = ("layers=4", 32_768, 8192) if on_gpu else (HEADLINE, 4096, 2048)
    config = read_config(Config, ABLATION, [f"model.{setting}" for setting in shape.split()])
    precision = choose_precision("auto", device)
    trainer = build_trainer(config, vocab_size, device, precision)
    tokens = torch.randint(vocab_size, (1, length + 1), generator=torch.Generator().manual_seed(0))
    batch = batch_from_tokens(tokens.to(device))

    def stepper(settings: MemorySettings) -> Callable[[], object]:
        keeper = Keeper(settings, device, reserve=trainer.keeper.reserve)
        if settings.offload and not on_gpu:
            # The work that the host does beside a card with room, without the meter that simulates one.
            keeper.offload = Offload(Room(device, 2**50))

        def step() -> object:
            trainer.keeper = keeper
            return trainer.step(batch, 1)

        return step

    has_fp8 = precision != "fp32" and (not on_gpu or torch.cuda.get_device_capability(device) >= (8, 9))
    chosen = {name: each for name, each in SETTINGS.items() if has_fp8 or "fp8_activations" not in each}
    seconds = race(
        {f"{OURS}, {name}": stepper(MemorySettings(**each)) for name, each in chosen.items()}, device, rounds=30
    )
    notes = {name: f"{time / seconds[f'{OURS}, nothing'] - 1:+.1%}" for name, time in seconds.items()}
    yield Result(f"hidden {config.model.hidden}, {length} tokens", seconds, length, "tokens/s", notes)
