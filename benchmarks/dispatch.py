"""Expert-parallel dispatch and combine, forward and backward, beside a plain all-to-all of one copy for each choice."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.measure import OURS, Options, Result, race
from benchmarks.ranks import on_all_devices, run_ranks
from ernie_kernels import backend
from megatron_ernie.parallel.collectives import start_transfer
from megatron_ernie.parallel.expert import Dispatch
from megatron_ernie.parallel.group import Group
from megatron_ernie.parallel.mesh import Mesh
from megatron_ernie.parallel.settings import ParallelSettings
from megatron_ernie.parallel.world import World

HIDDEN, EXPERTS, TOP_K = 7168, 384, 8


def run(options: Options) -> Iterator[Result]:
    yield on_all_devices(_time_round_trips, options)
    if not options.quick and not dist.is_initialized():
        counted = cross_node_bytes()
        notes = {
            name: f"{size / 2**20:,.1f} MiB, {size / counted['plain']:.3f} of plain" for name, size in counted.items()
        }
        yield Result("bytes between nodes in a forward pass, counted on 64 CPU ranks as 8 nodes", {}, notes=notes)


def cross_node_bytes() -> dict[str, int]:
    """Of dispatch plus combine at EP64, over all ranks."""
    by_rank = run_ranks(64, _count_bytes, timeout=900)
    return {name: sum(counted[name] for counted in by_rank) for name in by_rank[0]}


def _count_bytes(world: World) -> dict[str, int]:
    mesh = Mesh(ParallelSettings(ep=64, ranks_per_node=8), world, torch.device("cpu"), kv_heads=1)
    x, ids, weights = _draw(128, world, mesh.device)
    leaving = int((ids // (EXPERTS // 8) != world.rank // 8).sum())
    counted = {"plain": 2 * leaving * x[0].nbytes}
    for name, fp8 in ((f"{OURS}, bf16", False), (f"{OURS}, FP8", True)):
        mesh.ep_across.bytes_sent = 0
        with torch.no_grad():
            _ours(mesh, fp8, x, ids, weights)
        counted[name] = mesh.ep_across.bytes_sent
    return counted


def _time_round_trips(world: World, device: torch.device) -> Result:
    mesh = Mesh(ParallelSettings(ep=world.size), world, device, kv_heads=1)
    tokens = 4096 if device.type == "cuda" else 256
    x, ids, weights = _draw(tokens, world, device)

    def step(round_trip: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        torch.autograd.grad(round_trip(x, ids, weights), x, x.detach())

    trips = {f"{OURS}, bf16": functools.partial(_ours, mesh, False), "plain": functools.partial(_plain, mesh.stage)}
    if backend.capability(device) >= 89:
        trips[f"{OURS}, FP8"] = functools.partial(_ours, mesh, True)
    seconds = race({name: functools.partial(step, trip) for name, trip in trips.items()}, device, repeats=2)
    case = (
        f"EP{world.size} on {device.type}: {tokens} tokens a rank, d {HIDDEN}, top-{TOP_K} of {EXPERTS}, no expert work"
    )
    return Result(case, seconds, tokens * world.size, "tokens/s")


def _draw(tokens: int, world: World, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Uniform routing."""
    generator = torch.Generator().manual_seed(world.rank)
    weights, ids = torch.rand(tokens, EXPERTS, generator=generator).to(device).topk(TOP_K)
    x = torch.randn(tokens, HIDDEN, generator=generator).to(device, torch.bfloat16)
    return x.requires_grad_(), ids.int(), weights


def _ours(mesh: Mesh, fp8: bool, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    dispatch = Dispatch(mesh, EXPERTS, fp8)
    return dispatch.combine(dispatch.send(x, ids, weights)()[0])


def _plain(group: Group, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sort the choices by expert, exchange them, and put them back, as Megatron's all-to-all dispatcher does."""
    tokens = ids.flatten().argsort() // TOP_K
    to_ranks = torch.bincount(ids.flatten() // (EXPERTS // group.size), minlength=group.size)
    sent, received = torch.stack([to_ranks, group.all_to_all(to_ranks)()]).tolist()
    there = functools.partial(group.all_to_all, send_counts=sent, receive_counts=received)
    back = functools.partial(group.all_to_all, send_counts=received, receive_counts=sent)
    arrived = start_transfer(there, back, x.index_select(0, tokens))()
    return torch.zeros_like(x).index_add_(0, tokens, start_transfer(back, there, arrived)())
