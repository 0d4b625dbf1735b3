"""Runs a function on real ranks, forked from a server that has already imported torch."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_ernie.parallel.world import World

ROOT = Path(__file__).resolve().parents[2]


def run_ranks(count, function, *args, timeout=120):
    """Each rank's result of the module-level `function(world, *args)`. A failure or a hang fails the test."""
    context = multiprocessing.get_context("forkserver")
    os.environ["PYTHONPATH"] = os.pathsep.join({str(ROOT): 0, **dict.fromkeys(_python_path())})
    context.set_forkserver_preload(["tests.support.preload"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((dict(os.environ), function, args)))
        ranks = [context.Process(target=_main, args=(rank, count, folder), daemon=True) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            _wait_for_all(ranks, folder, time.monotonic() + timeout)
        finally:
            for process in ranks:
                if process.pid:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(count)]


def _python_path():
    return filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def _wait_for_all(ranks, folder, deadline):
    running = {process.sentinel: process for process in ranks}
    while running:
        ended = wait(list(running), max(0, deadline - time.monotonic()))
        assert ended, f"{len(running)} of {len(ranks)} ranks hang"
        for process in map(running.pop, ended):
            process.join()
            if process.exitcode:
                errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
                raise AssertionError(errors[0].read_text() if errors else f"a rank exited with {process.exitcode}")


def _main(rank, count, folder):
    try:
        environment, function, args = pickle.loads((folder / "job").read_bytes())
        os.environ.update(environment)
        torch.set_num_threads(1)
        if hasattr(os, "SCHED_BATCH"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # Hundreds of ranks may share two cores.
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=count)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(World(rank, count), *args)))
        dist.barrier()
    except BaseException:
        (folder / f"error-{rank}").write_text(f"on rank {rank}:\n{traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
