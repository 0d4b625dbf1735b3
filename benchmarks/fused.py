"""The fused layers (forward and backward), casts and packing, in bf16, beside PyTorch, torch.compile and Liger."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import ernie_kernels
from benchmarks.measure import OURS, Options, Result, race
from ernie_kernels.fused import reference

EPS = 1e-5
MOST_SCORED = 16_384
"""Tokens at the head, whose logits the peers keep whole."""
RANKS = 8
Layer = Callable[..., Any]


class Size(NamedTuple):
    tokens: int
    hidden: int
    head_dim: int
    vocabulary: int


# The first of each is the headline. With fewer tokens, a GPU would finish sooner than the host can launch.
SIZES = {
    "cuda": [Size(65_536, 4096, 128, 103_424), Size(262_144, 1024, 128, 103_424)],
    "cpu": [Size(2048, 256, 64, 4096), Size(2048, 1024, 128, 16_384)],
}


class Case(NamedTuple):
    name: str
    inputs: Sequence[Tensor]
    ours: Layer
    eager: Layer
    work: float
    """In `unit` times seconds: the bytes that must move, or the arithmetic of a head that keeps its logits."""
    unit: str = "GB/s"
    liger: Layer | None = None
    to_compile: Layer | None = None
    """What suits torch.compile better than `eager`."""
    others: Mapping[str, Layer] = {}
    """Further contenders, by name."""


def run(options: Options) -> Iterator[Result]:
    device = options.device
    for size in SIZES[device.type][: 1 if options.quick else None]:
        yield (copy := _copy(size, device))
        for case in (make(size, device) for make in CASES):
            if options.wants(case.name):
                yield _measure(case, device, (copy.work or 0) / min(copy.seconds.values()))


def _copy(size: Size, device: torch.device) -> Result:
    source, target = _random(device, 2, size.tokens, size.hidden).detach()
    seconds = race({"Tensor.copy_": lambda: target.copy_(source)}, device)
    return Result(f"a copy of {size.tokens} x {size.hidden}, for reference", seconds, 2 * source.nbytes / 1e9, "GB/s")


def _measure(case: Case, device: torch.device, bandwidth: float) -> Result:
    compiled = torch.compile(case.to_compile or case.eager, dynamic=False, fullgraph=True)
    layers, notes = {OURS: case.ours, **case.others, "PyTorch": case.eager, "torch.compile": compiled}, {}
    if case.liger is None:
        notes["Liger"] = "has no such kernel"
    elif device.type != "cuda":
        notes["Liger"] = "needs a GPU"
    elif importlib.util.find_spec("liger_kernel") is None:
        notes["Liger"] = "liger-kernel is not installed"
    else:
        layers["Liger"] = case.liger
    steps = {name: as_step(layer, case.inputs) for name, layer in layers.items()}
    seconds = race(steps, device)
    if device.type == "cuda":
        notes |= {name: f"peak {_peak_bytes(step) / 2**20:,.0f} MiB" for name, step in steps.items()}
    if case.unit == "GB/s":
        notes[OURS] = f"{case.work / seconds[OURS] / bandwidth:.0%} of the copy's rate  {notes.get(OURS, '')}"
    return Result(case.name, seconds, case.work, case.unit, notes)


def as_step(layer: Layer, inputs: Sequence[Tensor]) -> Callable[[], object]:
    """Forward, and backward if any input has a gradient, on copies of the inputs, because Liger overwrites some."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad]
    if not leaves:
        return lambda: layer(*inputs)
    outputs = layer(*inputs)
    upstream = [torch.ones_like(output) for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    return lambda: torch.autograd.grad(layer(*inputs), leaves, upstream)


def _peak_bytes(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def _random(device: torch.device, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, device=device, dtype=torch.bfloat16) * scale).requires_grad_()


def _liger(module: str) -> Any:
    return importlib.import_module(f"liger_kernel.{module}")


def _norm(size: Size, device: torch.device) -> Case:
    x, weight = _random(device, size.tokens, size.hidden), _random(device, size.hidden)
    return Case(
        f"RMSNorm, {size.tokens} x {size.hidden}",
        (x, weight),
        ours=lambda x, weight: ernie_kernels.rms_norm(x, weight, EPS),
        eager=lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPS),
        liger=lambda x, weight: _liger("transformers.functional").liger_rms_norm(x, weight, EPS),
        work=5 * x.nbytes / 1e9,
    )


def _add_norm(size: Size, device: torch.device) -> Case:
    def eager(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, weight.shape, weight, EPS), total

    x, residual = (_random(device, size.tokens, size.hidden) for _ in range(2))
    return Case(
        f"residual + RMSNorm, {size.tokens} x {size.hidden}",
        (x, residual, _random(device, size.hidden)),
        ours=lambda x, residual, weight: ernie_kernels.add_rms_norm(x, residual, weight, EPS),
        eager=eager,
        liger=lambda *inputs: _liger("transformers.functional").liger_fused_add_rms_norm(*inputs, EPS),
        work=8 * x.nbytes / 1e9,
    )


def _rope(size: Size, device: torch.device) -> Case:
    def as_complex(x: Tensor, table: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(table)[:, None]).flatten(-2).to(x.dtype)

    def on_both(turn: Layer) -> Layer:
        return lambda q, k, table: (turn(q, table), turn(k, table))

    def liger(q: Tensor, k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        # Of Liger's rotations, Llama 4's is the one that turns adjacent pairs.
        return _liger("ops.llama4_rope").LigerLlama4RopeFunction.apply(q, k, torch.view_as_complex(table))

    heads = size.hidden // size.head_dim
    q, k = (_random(device, 1, size.tokens, count, size.head_dim) for count in (heads, heads // 2))
    positions = torch.arange(size.tokens, device=device)[:, None].expand(-1, 3)
    return Case(
        f"Uni-RoPE, {size.tokens} x ({heads} + {heads // 2}) x {size.head_dim}",
        (q, k, ernie_kernels.rotary_table(positions, size.head_dim, 1e6)),
        ours=on_both(ernie_kernels.uni_rope),
        eager=on_both(as_complex),
        to_compile=on_both(reference.uni_rope),
        liger=liger,
        work=4 * (q.nbytes + k.nbytes) / 1e9,
    )


def _swiglu(size: Size, device: torch.device) -> Case:
    def eager(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up

    gate_up = _random(device, size.tokens, 4 * size.hidden)
    return Case(
        f"SwiGLU, {size.tokens} x {2 * size.hidden}",
        (gate_up,),
        ours=ernie_kernels.swiglu,
        eager=eager,
        liger=lambda gate_up: _liger("ops.swiglu").LigerFusedGateUpSiLUMulFunction.apply(gate_up, False),
        work=4 * gate_up.nbytes / 1e9,
    )


def _loss(size: Size, device: torch.device) -> Case:
    def ours(*inputs: Tensor, keep_logits: bool = False) -> Tensor:
        return -ernie_kernels.linear_cross_entropy(*inputs, keep_logits=keep_logits).log_probs.mean()

    def liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        fused = _liger("transformers.functional").liger_fused_linear_cross_entropy
        return fused(hidden, weight, targets, accum_dtype=torch.float32)

    size = size._replace(tokens=min(size.tokens, MOST_SCORED))
    hidden = _random(device, size.tokens, size.hidden)
    weight = _random(device, size.vocabulary, size.hidden, scale=0.02)
    return Case(
        f"linear + cross-entropy, {size.tokens} x {size.hidden} x {size.vocabulary}",
        (hidden, weight, torch.randint(size.vocabulary, (size.tokens,), device=device)),
        ours=partial(ours, keep_logits=True),
        others={f"{OURS}, without keeping the logits": ours},
        eager=lambda hidden, weight, targets: functional.cross_entropy((hidden @ weight.T).float(), targets),
        liger=liger,
        work=6 * size.tokens * weight.numel() / 1e12,
        unit="TFLOP/s",
    )


def _cast(size: Size, device: torch.device) -> Case:
    def eager(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().unflatten(1, (-1, 128))
        scales = (blocks.abs().amax(2, keepdim=True) / 448).log2().ceil().clamp(min=-100).exp2()
        return (blocks / scales).to(torch.float8_e4m3fn).flatten(1), scales[..., 0]

    x = _random(device, size.tokens, size.hidden).detach()
    work = (3 + 4 / 128) * x.numel() / 1e9
    return Case(f"cast to FP8, {size.tokens} x {size.hidden}", (x,), ernie_kernels.quantize_rows, eager, work)


def _cast_back(size: Size, device: torch.device) -> Case:
    def eager(values: Tensor, scales: Tensor) -> Tensor:
        return (values.float().unflatten(1, (-1, 128)) * scales[..., None]).bfloat16().flatten(1)

    cast = _cast(size, device)
    ours = functools.partial(ernie_kernels.dequantize_rows, dtype=torch.bfloat16)
    return Case(f"cast from FP8, {size.tokens} x {size.hidden}", cast.ours(*cast.inputs), ours, eager, cast.work)


def _pack(size: Size, device: torch.device) -> Case:
    packing, sources = _destinations(size, device)
    x = _random(device, size.tokens, size.hidden).detach()
    return Case(
        f"packing for {RANKS} ranks, {size.tokens} x {size.hidden}",
        (x,),
        ours=lambda x: packing.pack(x, len(sources)),
        eager=lambda x: x[sources],
        work=(size.tokens + len(sources)) * x[0].nbytes / 1e9,
    )


def _sum_copies(size: Size, device: torch.device) -> Case:
    def eager(packed: Tensor) -> Tensor:
        sums = packed.new_zeros(size.tokens, size.hidden, dtype=torch.float32)
        return sums.index_add_(0, sources, packed.float()).bfloat16()

    packing, sources = _destinations(size, device)
    packed = _random(device, len(sources), size.hidden).detach()
    work = (size.tokens + len(sources)) * packed[0].nbytes / 1e9
    return Case(f"summing from {RANKS} ranks, {size.tokens} x {size.hidden}", (packed,), packing.sum, eager, work)


def _destinations(size: Size, device: torch.device) -> tuple[ernie_kernels.Packing, Tensor]:
    """Each token goes to half of the ranks. Returns that packing, and the token of each row in its buffer."""
    wanted = torch.rand(size.tokens, RANKS, device=device).argsort(1) < RANKS // 2
    return ernie_kernels.Packing(wanted), wanted.T.nonzero()[:, 1]


CASES = _norm, _add_norm, _rope, _swiglu, _loss, _cast, _cast_back, _pack, _sum_copies
