"""One layer of routed experts, forward and backward, beside `grouped_mm`, transformers, Liger and SonicMoE.

Every contender gets the same bf16 tensors and uneven routing, and returns ordinary gradients.
"""

import functools
import importlib
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import OURS, Options, Result, race
from ernie_kernels import backend, count_experts, moe_experts, quantize_experts

Layer = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes the first five arguments of `moe_experts`."""


class Shape(NamedTuple):
    name: str
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int


# The first of each is the headline.
SHAPES = {
    "cuda": [
        Shape("A", 16_384, 1024, 1024, 64, 8),
        Shape("B", 16_384, 2048, 768, 128, 8),
        Shape("C, one rank's share", 65_536, 7168, 2048, 6, 1),
        Shape("ERNIE-4.5-21B-A3B", 16_384, 2560, 1536, 64, 6),
    ],
    "cpu": [Shape("small", 2048, 256, 128, 64, 4), Shape("wide", 2048, 1024, 512, 16, 4)],
}


def run(options: Options) -> Iterator[Result]:
    for shape in SHAPES[options.device.type][: 1 if options.quick else None]:
        if options.wants(f"{shape.name}:"):
            yield _measure(shape, options.device)


def _measure(shape: Shape, device: torch.device) -> Result:
    inputs, upstream = _draw(shape, device)
    layers, notes = _ours(inputs), {}
    expected = layers[f"{OURS}, bf16"](*inputs).detach().float()
    for name, build in PEERS.items():
        try:
            layers[name] = build(inputs)
            _step(layers[name], inputs, upstream)
        except Exception as error:  # Peers fail in their own ways on a device or a size, and the report says how.
            layers.pop(name, None)
            notes[name] = "did not run: " + textwrap.shorten(f"{type(error).__name__}: {error}", 160)
    for name, layer in layers.items():
        output, saved = _saved_bytes(layer, inputs)
        difference = (output.float() - expected).norm() / expected.norm()
        notes[name] = f"saves {saved / 2**20:,.1f} MiB; {difference:.1%} from our bf16"

    seconds = race({name: functools.partial(_step, layer, inputs, upstream) for name, layer in layers.items()}, device)
    counts = count_experts(inputs[1], shape.experts).float()
    case = (
        f"{shape.name}: {shape.tokens} tokens, d {shape.hidden}, n {shape.width}, "
        f"top-{shape.top_k} of {shape.experts}, busiest expert {counts.max() / counts.mean():.1f}x the mean"
    )
    return Result(case, seconds, 18 * shape.tokens * shape.top_k * shape.hidden * shape.width / 1e12, "TFLOP/s", notes)


def _draw(shape: Shape, device: torch.device) -> tuple[list[Tensor], Tensor]:
    _, tokens, hidden, width, experts, top_k = shape
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    logits, ids = (normal(tokens, experts) + 0.25 * normal(experts)).topk(top_k)
    x, gate_up, down = (
        (normal(*size) * deviation).bfloat16().requires_grad_()
        for size, deviation in [
            ((tokens, hidden), 1),
            ((experts, 2 * width, hidden), 0.02),
            ((experts, hidden, width), 0.02),
        ]
    )
    return [x, ids.int(), logits.softmax(1).requires_grad_(), gate_up, down], normal(tokens, hidden).bfloat16()


def _step(layer: Layer, inputs: Sequence[Tensor], upstream: Tensor) -> None:
    torch.autograd.grad(layer(*inputs), [tensor for tensor in inputs if tensor.requires_grad], upstream)


def _saved_bytes(layer: Layer, inputs: Sequence[Tensor]) -> tuple[Tensor, int]:
    """The output, and the size of what is kept for backward, leaving out weights in any type."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        output = layer(*inputs).detach()
    activations = (tensor.untyped_storage() for tensor in saved if tensor.ndim != 3 or len(tensor) != len(inputs[3]))
    return output, sum({storage.data_ptr(): storage.nbytes() for storage in activations}.values())


def _ours(inputs: Sequence[Tensor]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {f"{OURS}, bf16": moe_experts}
    if backend.capability(inputs[0].device) >= 89:
        # In training, one cast of the weights serves all the micro-batches of a step.
        layers[f"{OURS}, FP8"] = functools.partial(moe_experts, fp8=True, quantized=quantize_experts(*inputs[3:]))
        layers[f"{OURS}, FP8 with the weights' cast"] = functools.partial(moe_experts, fp8=True)
    return layers


class _Permute(torch.autograd.Function):
    """Takes `source` rows and sums each run of them. Its gradient does the same, where autograd's would scatter."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _Permute.take(source, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Permute.take(grad, *ctx.saved_tensors), None, None

    @staticmethod
    def take(source: Tensor, rows: Tensor) -> Tensor:
        taken = source.index_select(0, rows.flatten())
        return taken if rows.ndim == 1 else taken.unflatten(0, rows.shape).sum(1)


def _grouped_mm(x: Tensor, ids: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    sorted_ids, slots = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), dtype=ids.dtype, device=x.device), right=True).int()
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=x.device)).view_as(ids)
    tokens = slots // ids.shape[1]
    gate, up = functional.grouped_mm(_Permute.apply(x, tokens, rows), gate_up.mT, offs=ends).chunk(2, dim=1)
    activations = functional.silu(gate) * up * routing.flatten().gather(0, slots).to(x.dtype)[:, None]
    return _Permute.apply(functional.grouped_mm(activations, down.mT, offs=ends), rows, tokens)


def _transformers(inputs: Sequence[Tensor]) -> Layer:
    ernie = importlib.import_module("transformers.models.ernie4_5_moe.modeling_ernie4_5_moe")
    experts, hidden, width = inputs[4].shape
    config = ernie.Ernie4_5_MoeConfig(
        hidden_size=hidden, moe_intermediate_size=width, moe_num_experts=experts, experts_implementation="grouped_mm"
    )
    with torch.device("meta"):
        module = ernie.Ernie4_5_MoeExperts(config)
    del module.gate_up_proj, module.down_proj
    module.gate_up_proj, module.down_proj = inputs[3:]
    return lambda x, ids, routing, *_: module(x, ids.long(), routing.to(x.dtype))


def _liger(inputs: Sequence[Tensor]) -> Layer:
    _require_gpu(inputs)
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return lambda x, ids, routing, gate_up, down: function.apply(x, gate_up, down, ids, routing.to(x.dtype))


def _sonic(inputs: Sequence[Tensor]) -> Layer:
    _require_gpu(inputs)
    function = importlib.import_module("sonicmoe").moe_general_routing_inputs
    swiglu = importlib.import_module("sonicmoe.enums").ActivationType.SWIGLU
    tokens = torch.arange(inputs[1].numel(), dtype=torch.int32, device="cuda") // inputs[1].shape[1]
    stream = torch.cuda.current_stream().cuda_stream

    def layer(x: Tensor, ids: Tensor, routing: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        weights = gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None
        choices = routing.flatten(), tokens, ids.flatten()
        return function(x, *choices, *weights, len(down), stream, swiglu, concat_layout=True)[0]

    return layer


def _require_gpu(inputs: Sequence[Tensor]) -> None:
    if not inputs[0].is_cuda:
        raise RuntimeError("needs a GPU")


PEERS: dict[str, Callable[[Sequence[Tensor]], Layer]] = {
    "grouped_mm": lambda _: _grouped_mm,
    "grouped_mm, compiled": lambda _: torch.compile(_grouped_mm, dynamic=False, fullgraph=True),
    "transformers": _transformers,
    "Liger": _liger,
    "SonicMoE": _sonic,
}
