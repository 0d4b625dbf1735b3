"""What the compiler makes of each Triton kernel for Hopper. It needs no GPU, and says nothing of speed."""

import importlib.metadata
from collections.abc import Callable, Iterator

import torch

from benchmarks import experts, fused
from benchmarks.compiler import Compiled, compile_launches
from benchmarks.measure import Options, Result
from ernie_kernels import ColumnMask, flashmask_attention, moe_experts, route

HOPPER = 90
COLUMNS = "warps", "regs", "spills", "KiB", "per SM", "stages", "load", "store", "wgmma", "waits", "TMA", "async", "LDG"


def run(options: Options) -> Iterator[Result]:
    cases: dict[str, tuple[Callable[..., None], tuple[object, ...]]] = {}
    for dim, ranges in (128, 1), (128, 2), (64, 1):
        cases[f"attention, dim {dim}, R = {ranges}"] = launch_attention, (dim, ranges)
    for shape in experts.SHAPES["cuda"][: 1 if options.quick else None]:
        cases[f"experts {shape.name}, bf16"] = launch_experts, (shape, False)
        cases[f"experts {shape.name}, FP8"] = launch_experts, (shape, True)
    for size in fused.SIZES["cuda"][: 1 if options.quick else None]:
        cases[f"fused layers and dispatch, hidden {size.hidden}"] = launch_fused, (size,)
    yield Result(f"sm_{HOPPER}, Triton {importlib.metadata.version('triton')}", {}, notes={"": _cells(*COLUMNS)})
    for case, (launch, arguments) in cases.items():
        if options.wants(case):
            yield Result(case, {}, notes=_rows(compile_launches(launch, HOPPER, *arguments)))


def _rows(kernels: list[Compiled]) -> dict[str, str]:
    """By name. A kernel that is compiled again for other operands is numbered, unless its row would be the same."""
    rows: dict[str, str] = {}
    for kernel in kernels:
        name = kernel.name.lstrip("_")
        earlier = [row for other, row in rows.items() if other.split()[0] == name]
        if (row := _row(kernel)) not in earlier:
            rows[f"{name} {len(earlier) + 1}" if earlier else name] = row
    return rows


def _row(kernel: Compiled) -> str:
    size = kernel.warps, kernel.registers, kernel.spills, -(-kernel.shared // 1024), kernel.programs_per_core(HOPPER)
    loop = [(each.wgmma, each.waits, each.tma, each.async_copies, each.blocking_loads) for each in kernel.loops[:1]]
    return _cells(*size, kernel.stages, kernel.widest("LDG"), kernel.widest("STG"), *(loop[0] if loop else ()))


def _cells(*values: object) -> str:
    return " ".join(f"{value:>{len(column)}}" for value, column in zip(values, COLUMNS, strict=False))


def launch_attention(dim: int, ranges: int) -> None:
    q, k, v = (torch.empty(1, 256, heads, dim, dtype=torch.bfloat16, requires_grad=True) for heads in (16, 4, 4))
    flashmask_attention(q, k, v, ColumnMask(torch.zeros(1, 256, ranges, 2, dtype=torch.int32))).sum().backward()


def launch_experts(shape: experts.Shape, fp8: bool) -> None:
    """As in training. The weights are never written, so they take no memory."""
    sizes = (shape.experts, 2 * shape.width, shape.hidden), (shape.experts, shape.hidden, shape.width)
    x, gate_up, down = (
        torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in [(64, shape.hidden), *sizes]
    )
    ids, routing = route(torch.empty(64, shape.experts, requires_grad=True), torch.empty(shape.experts), shape.top_k)
    totals = torch.empty(sizes[0]), torch.empty(sizes[1])
    moe_experts(x, ids, routing, gate_up, down, fp8, accumulate_into=totals).sum().backward()


def launch_fused(size: fused.Size) -> None:
    for make in fused.CASES:
        case = make(size._replace(tokens=16, vocabulary=8192), torch.device("cpu"))
        fused.as_step(case.ours, case.inputs)()
