"""FlashMask attention, forward + backward, beside FlexAttention, cuDNN, flash-attn and PyTorch's fused attention."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import masks
from benchmarks.measure import OURS, Options, Result, race
from ernie_kernels import ColumnMask, backend, flashmask_attention

FLOPS_PER_PAIR = 14
"""For each visible pair, head and dimension: two products forward and five backward."""
ERNIE_LENGTHS = 8192, 32_768, 131_072

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Contender:
    attend: Attention
    heads_first: bool = False
    """Whether it takes [batch, heads, length, dim]. Each gets tensors that are contiguous in its own layout."""
    build_mask: Callable[[], object] | None = None


class Case:
    """One mask at one size, with its inputs."""

    def __init__(self, name: str, length: int, dim: int, heads: int, device: torch.device) -> None:
        tokens, kv_heads = 65_536 if device.type == "cuda" else 4096, 4
        batch = max(1, tokens // length)
        # Without AVX-512's bf16 products, PyTorch's bf16 is too slow to be a fair peer.
        dtype = torch.bfloat16 if device.type == "cuda" or backend.instruction_set() == "avx512" else torch.float32
        self.title = f"{name}: {batch} x {length:,}, {heads}/{kv_heads} heads of {dim}, {str(dtype).split('.')[1]}"
        self.patterns = masks.generate(name, length, batch)
        self.mask = ColumnMask(torch.stack([pattern.intervals for pattern in self.patterns]).to(device))
        self.documents = [size for pattern in self.patterns for size in pattern.documents]
        self.causal, self.window = self.patterns[0].causal, self.patterns[0].window
        self.is_plain = self.documents == [length] * batch and self.window is None
        self.teraflops = FLOPS_PER_PAIR * heads * dim * int(self.mask.visible_pairs().sum()) / 1e12
        generator = torch.Generator(device).manual_seed(0)
        self.tensors = [
            torch.randn(batch, length, count, dim, dtype=dtype, device=device, generator=generator)
            for count in (heads, kv_heads, kv_heads, heads)
        ]

    def step(self, contender: Contender) -> Callable[[], list[Tensor]]:
        """Runs forward and backward, and returns the output and gradients in our layout."""
        order = (0, 2, 1, 3) if contender.heads_first else (0, 1, 2, 3)
        *qkv, grad_out = (x.permute(order).contiguous() for x in self.tensors)
        qkv = [x.requires_grad_() for x in qkv]

        def call() -> list[Tensor]:
            out = contender.attend(*qkv)
            return [x.permute(order) for x in (out.detach(), *torch.autograd.grad(out, qkv, grad_out))]

        return call


def ours(case: Case) -> Contender:
    attend = functools.partial(flashmask_attention, mask=case.mask)
    return Contender(attend, build_mask=lambda: ColumnMask(case.mask.intervals))


def read_intervals(intervals: Tensor) -> Callable[..., Tensor]:
    """FlexAttention's mask function for `intervals`, each of whose edges it gets as a contiguous tensor."""
    edges = [(start.clone(), end.clone()) for start, end in intervals.permute(2, 3, 0, 1).contiguous()]

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = [(start[batch, key] <= query) & (query < end[batch, key]) for start, end in edges]
        return functools.reduce(torch.logical_or, inside)

    return sees


@functools.cache
def _compile_flex() -> tuple[Any, Any]:
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True, mode="max-autotune-no-cudagraphs")
    return torch.compile(create_block_mask, dynamic=False), attend


def flex(intervals: Tensor, block_size: int) -> Contender:
    (batch, length, _, _), sees, (create, attend) = intervals.shape, read_intervals(intervals), _compile_flex()

    def build_mask() -> BlockMask:
        return create(sees, batch, None, length, length, intervals.device, block_size)

    return Contender(functools.partial(attend, block_mask=build_mask(), enable_gqa=True), True, build_mask)


def fused(case: Case, kernel: SDPBackend) -> Contender:
    """One of PyTorch's fused kernels on a full or causal mask."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=True)

    return Contender(attend, heads_first=True)


def fused_with_dense_mask(mask: ColumnMask, dtype: torch.dtype) -> Contender:
    def build_mask() -> Tensor:
        return torch.where(mask.to_dense()[:, None], 0, -torch.inf).to(dtype)

    attend = functools.partial(scaled_dot_product_attention, attn_mask=build_mask(), enable_gqa=True)
    return Contender(attend, True, build_mask)


def fused_by_document(case: Case) -> Contender:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        documents = [x.flatten(0, 1)[None].transpose(1, 2).split(case.documents, 2) for x in (q, k, v)]
        outs = map(functools.partial(scaled_dot_product_attention, is_causal=case.causal, enable_gqa=True), *documents)
        return torch.cat([out.transpose(1, 2) for out in outs], dim=1).view(q.shape)

    return Contender(attend)


def flash(case: Case, module_name: str) -> Contender:
    """FlashAttention 2 or 3, whose functions take the same arguments."""
    module = importlib.import_module(module_name)
    settings = {"causal": case.causal, "window_size": (case.window - 1, 0) if case.window else (-1, -1)}
    if len(case.documents) == case.mask.batch:
        return Contender(functools.partial(module.flash_attn_func, **settings))
    offsets = case.mask.intervals.new_tensor([0, *itertools.accumulate(case.documents)])
    lengths = offsets, offsets, max(case.documents), max(case.documents)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return module.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *lengths, **settings).view(q.shape)

    return Contender(attend)


def choose_peers(case: Case, options: Options) -> dict[str, Callable[[], Contender] | str]:
    """For each peer, how to set it up, or why it does not run."""
    peers: dict[str, Callable[[], Contender] | str] = {}
    if case.is_plain:
        peers["SDPA"] = functools.partial(fused, case, SDPBackend.FLASH_ATTENTION)
    elif case.documents and case.window is None:
        peers["SDPA by document"] = functools.partial(fused_by_document, case)
    if options.device.type == "cpu":
        if not case.is_plain:
            peers["SDPA with a dense mask"] = functools.partial(fused_with_dense_mask, case.mask, case.tensors[0].dtype)
        return peers | {"FlexAttention": "has no backward on a CPU"}

    if case.is_plain:
        peers["cuDNN"] = functools.partial(fused, case, SDPBackend.CUDNN_ATTENTION)
    for name, module in (("FlashAttention-2", "flash_attn"), ("FlashAttention-3", "flash_attn_interface")):
        if case.documents:
            peers[name] = (
                functools.partial(flash, case, module) if importlib.util.find_spec(module) else "not installed"
            )
    for size in (128, 64):
        # Each new block size or count of intervals costs FlexAttention a search of about half a minute.
        skipped = options.quick and (size != 128 or case.is_plain)
        peers[f"FlexAttention, blocks of {size}"] = (
            "left out by --quick" if skipped else functools.partial(flex, case.mask.intervals, size)
        )
    return peers


def check_agreement(peer: str, actual: list[Tensor], expected: list[Tensor]) -> None:
    for name, theirs, our in zip(("output", "grad_q", "grad_k", "grad_v"), actual, expected, strict=True):
        error = torch.dist(theirs.float(), our.float()) / our.float().norm()
        if not error < 0.02:
            raise ArithmeticError(f"the {name} of {peer} differs from ours by {error:.1%}")


def fastest_flex(seconds: dict[str, float]) -> float | None:
    return min((time for name, time in seconds.items() if name.startswith("FlexAttention")), default=None)


def compare(case: Case, options: Options) -> Iterator[Result]:
    contenders, notes = {OURS: ours(case)}, {}
    steps = {OURS: case.step(contenders[OURS])}
    expected = steps[OURS]()
    for name, set_up in choose_peers(case, options).items():
        if isinstance(set_up, str):
            notes[name] = set_up
            continue
        try:
            contender = set_up()
            actual = (step := case.step(contender))()
        except (RuntimeError, ImportError) as error:
            notes[name] = f"failed: {type(error).__name__}: {str(error).strip().splitlines()[0]}"
            continue
        check_agreement(name, actual, expected)
        contenders[name], steps[name] = contender, step
    seconds = race(steps, options.device)
    if best := fastest_flex(seconds):
        notes[OURS] = f"{best / seconds[OURS]:.2f}x FlexAttention"
    yield Result(case.title, seconds, case.teraflops, "TFLOP/s", notes)
    builders = {name: contender.build_mask for name, contender in contenders.items() if contender.build_mask}
    yield Result(f"{case.title}: building the mask", race(builders, options.device, rounds=3))


def choose_cases(options: Options) -> list[tuple[str, int, int, int]]:
    """Each case's mask, length, head size and heads."""
    if options.device.type == "cpu":
        if options.quick:
            return [(name, 2048, 64, 4) for name in ("packed text", "mixed", "causal")]
        cases = [(name, length, 64, 4) for length in (2048, 8192) for name in masks.ERNIE]
        cases += [(name, 2048, 64, 4) for name in masks.FLASHMASK]
        return cases + [(name, 2048, 128, 4) for name in ("mixed", "causal")]
    long_causal = "causal", 32_768, 128, 16
    if options.quick:
        # The first two share one compilation of FlexAttention.
        return [("mixed", 8192, 128, 16), ("windowed video", 8192, 128, 16), long_causal]
    cases = [(name, length, 128, 16) for length in ERNIE_LENGTHS for name in masks.ERNIE]
    cases += [(name, 8192, dim, 16) for dim in (128, 64) for name in masks.FLASHMASK]
    # Nothing is tuned for the last two: lengths off every tile, with ERNIE 4.5's heads.
    return [*cases, long_causal, ("mixed", 3000, 128, 20), ("mixed", 50_000, 128, 20)]


def run(options: Options) -> Iterator[Result]:
    on_ernie_masks = []
    # Past the limit, `torch.compile` would stop compiling the peers.
    with torch._dynamo.config.patch(recompile_limit=64):
        for name, length, dim, heads in choose_cases(options):
            case = Case(name, length, dim, heads, options.device)
            if not options.wants(case.title):
                continue
            attending, building = compare(case, options)
            yield from (attending, building)
            if name in masks.ERNIE and length in ERNIE_LENGTHS and (best := fastest_flex(attending.seconds)):
                on_ernie_masks.append((attending.seconds[OURS], best))
    if on_ernie_masks:
        means = map(geometric_mean, zip(*on_ernie_masks, strict=True))
        title = f"the geometric mean of {len(on_ernie_masks)} cases of ERNIE's masks"
        yield Result(title, dict(zip((OURS, "FlexAttention"), means, strict=True)))
