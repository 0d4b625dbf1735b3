"""A whole training step, optimizer included, beside transformers on the same model and the same synthetic tokens."""

import gc
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.peer_model import build_peer
from megatron_ernie.config import read_config
from megatron_ernie.parallel.device import choose_precision, peak_flops
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.world import World
from megatron_ernie.sequence.layout import batch_from_tokens
from megatron_ernie.training.settings import Config
from megatron_ernie.training.step.trainer import Trainer

ABLATION = Path(__file__).parents[1] / "examples" / "ablation-3b.yaml"
HEADLINE = "layers=4 hidden=256 heads=4 kv_heads=4 experts=64 experts_per_token=4 expert_width=128 shared_experts=1"
ANOTHER = "layers=6 hidden=384 heads=6 kv_heads=2 experts=24 experts_per_token=3 expert_width=192 dense_layers=1"

Step = Callable[[], object]


def run(options: Options) -> Iterator[Result]:
    if options.device.type == "cuda":
        yield _compare("ablation-3b", "", 32_768, 4 if options.quick else 32, 8192, options)
        return
    models = [("hidden 256, top-4 of 64", HEADLINE, 4096), ("hidden 384, top-3 of 24", ANOTHER, 10_000)]
    cases = list(itertools.product(models, [(1, 2048), (4, 512)]))
    for model, batch in cases[:1] if options.quick else cases:
        yield _compare(*model, *batch, options)


def shaped_config(shape: str, *overrides: str) -> Config:
    return read_config(Config, ABLATION, [*(f"model.{setting}" for setting in shape.split()), *overrides])


def random_tokens(vocab_size: int, sequences: int, length: int) -> Tensor:
    return torch.randint(vocab_size, (sequences, length + 1), generator=torch.Generator().manual_seed(0))


def _compare(name: str, shape: str, vocab_size: int, sequences: int, length: int, options: Options) -> Result:
    """Each sequence is one document, so both sides compute full causal attention."""
    device, on_gpu = options.device, options.device.type == "cuda"
    config = shaped_config(shape, f"train.micro_batch={1 if on_gpu else sequences}")
    tokens, precision = random_tokens(vocab_size, sequences, length).to(device), choose_precision("auto", device)
    torch.compiler.reset()  # Or the peer would be compiled for any shape, and not for this one.

    makers: dict[str, Callable[..., Step]] = {}
    makers |= {f"{OURS} {precision}": partial(_our_step, config, vocab_size, tokens, precision)}
    if on_gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        makers[f"{OURS} fp8"] = partial(_our_step, config, vocab_size, tokens, "fp8")
    notes = {}
    if importlib.util.find_spec("transformers") is None:
        notes["transformers"] = "not installed"
    else:
        peers = {"transformers": partial(_peer_step, config, vocab_size, tokens, precision)}
        if precision == "bf16":
            # Autocast does not reach `grouped_mm`. Without master weights the peer does less than we do, but faster.
            peers["transformers, all bf16"] = partial(peers["transformers"], weights_type=torch.bfloat16)
        makers |= peers
        if not options.quick:
            # On a CPU, compiling takes far longer than the race, so only the faster form gets it.
            forms = list(peers) if on_gpu else list(peers)[-1:]
            makers |= {f"{form}, compiled": partial(peers[form], compiled=True) for form in forms}

    if on_gpu:
        seconds = _one_at_a_time(makers, device, notes)
    else:
        seconds = race({key: make() for key, make in makers.items()}, device, rounds=5)
    if peak := peak_flops(device):
        flops = config.model.training_flops(vocab_size, sequences * length, sequences * length * (length + 1) / 2)
        notes |= {key: f"MFU {flops / time / peak:.1%}" for key, time in seconds.items()}
    return Result(f"{name}, {sequences} x {length} tokens", seconds, sequences * length, "tokens/s", notes)


def _one_at_a_time(
    makers: dict[str, Callable[[], Step]], device: torch.device, notes: dict[str, str]
) -> dict[str, float]:
    """Each contender fills most of the card."""
    seconds: dict[str, float] = {}
    for name, make in makers.items():
        try:
            seconds |= race({name: make()}, device, rounds=3)
        except torch.OutOfMemoryError:
            notes[name] = "out of memory"
        gc.collect()
        torch.cuda.empty_cache()
    return seconds


def build_trainer(
    config: Config, vocab_size: int, device: torch.device, precision: str, world: World | None = None
) -> Trainer:
    mesh = Mesh(config.parallel, world or World(), device, config.model.kv_heads)
    trainer = Trainer(config, vocab_size, mesh, precision)
    trainer.initialize()
    return trainer


def peer_with_optimizer(
    config: Config, vocab_size: int, device: torch.device, weights_type: torch.dtype
) -> tuple[Any, torch.optim.AdamW]:
    """With our initial weights, `grouped_mm`, SDPA and fused AdamW."""
    weights = build_trainer(config, vocab_size, device, "fp32").model.state_dict()
    options = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    model = build_peer(config.model, vocab_size, weights, **options).to(device, weights_type)
    lr = config.optimizer.lr / config.schedule.warmup_steps
    return model, torch.optim.AdamW(model.parameters(), lr, config.optimizer.betas, weight_decay=0.1, fused=True)


def peer_loss(model: Any, tokens: Tensor) -> Tensor:
    inputs, targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    return model(inputs, labels=inputs, shift_labels=targets).loss


def _our_step(config: Config, vocab_size: int, tokens: Tensor, precision: str) -> Step:
    return partial(build_trainer(config, vocab_size, tokens.device, precision).step, batch_from_tokens(tokens), 1)


def _peer_step(
    config: Config,
    vocab_size: int,
    tokens: Tensor,
    precision: str,
    weights_type: torch.dtype = torch.float32,
    compiled: bool = False,
) -> Step:
    """Autocast and clipping are as transformers' own trainer has them."""
    model, optimizer = peer_with_optimizer(config, vocab_size, tokens.device, weights_type)
    forward = torch.compile(model) if compiled else model
    micro_batches = tokens.split(config.train.micro_batch)

    def step() -> float:
        for rows in micro_batches:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=precision == "bf16"):
                loss = peer_loss(forward, rows)
            (loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
