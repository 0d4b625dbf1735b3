"""Running a function on real ranks of this machine."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.context import ForkServerContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from benchmarks.measure import Options
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.parallel.world import World

T = TypeVar("T")

PRELOAD = ["benchmarks.preload"]


def on_all_devices(function: Callable[[World, torch.device], T], options: Options) -> T:
    """This rank's result under torchrun. Otherwise the first of one rank a GPU or, short of two GPUs, two CPU ranks."""
    if dist.is_initialized():
        return _on_device(World(dist.get_rank(), dist.get_world_size()), function, options.device.type)
    if options.device.type == "cuda" and torch.cuda.device_count() > 1:
        return run_ranks(torch.cuda.device_count(), _on_device, function, "cuda", timeout=600)[0]
    return run_ranks(2, _on_device, function, "cpu", timeout=600)[0]


def _on_device(world: World, function: Callable[[World, torch.device], T], kind: str) -> T:
    return function(world, choose_device(kind))


def run_ranks(count: int, function: Callable[..., T], *args: Any, timeout: float = 120) -> list[T]:
    """Each rank's result of the module-level `function(world, *args)`. Raises if a rank fails or hangs."""
    context = fork_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((dict(os.environ), function, args)))
        ranks = [context.Process(target=_main, args=(rank, count, folder), daemon=True) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            _wait_for_all(ranks, folder, time.monotonic() + timeout)
        finally:
            for process in filter(BaseProcess.is_alive, ranks):
                process.kill()
                process.join()
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(count)]


def fork_server() -> ForkServerContext:
    """Its processes have imported `PRELOAD` already."""
    # The fork server looks for its preloads on PYTHONPATH, not on this process's path.
    root, paths = str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH", "")
    if root not in paths.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [paths, root]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    return context


def _wait_for_all(ranks: Sequence[BaseProcess], folder: Path, deadline: float) -> None:
    running: dict[Any, BaseProcess] = {process.sentinel: process for process in ranks}
    while running:
        if not (ended := wait(list(running), max(0, deadline - time.monotonic()))):
            raise TimeoutError(f"{len(running)} of {len(ranks)} ranks hang")
        for process in map(running.pop, ended):
            process.join()
            if process.exitcode:
                errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
                raise RuntimeError(errors[0].read_text() if errors else f"a rank exited with {process.exitcode}")


def _main(rank: int, count: int, folder: Path) -> None:
    try:
        environment, function, args = pickle.loads((folder / "job").read_bytes())
        os.environ.update(environment, LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo0")
        torch.set_num_threads(1)
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Hundreds of ranks may share two cores.
            # Each gloo group has a thread that wakes every 10 ms, and thousands of them would leave no time for work.
            Path("/proc/self/timerslack_ns").write_text(str(500_000 * count if count > 32 else 0))
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=count)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(World(rank, count), *args)))
        dist.barrier()
    except BaseException:
        (folder / f"error-{rank}").write_text(f"on rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
