"""Spreading tasks over the ranks of a job, and over each rank's processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from megatron_ernie.errors import UserError

State = TypeVar("State")

_state: Any = None


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def run_tasks(work: Callable[[State, int], None], state: State, tasks: Sequence[int], workers: int) -> Iterator[int]:
    """Call `work(state, task)` for each task, and yield those that end. Each process is sent `state` once."""
    if min(workers, len(tasks)) <= 1:
        for task in tasks:
            work(state, task)
            yield task
        return
    # A fork would not survive the threads of gloo, torch or a progress bar.
    context = multiprocessing.get_context("spawn")
    os.environ["OMP_NUM_THREADS"] = "1"  # For the workers. This process has its threads already.
    lifeline, held = context.Pipe(duplex=False)
    with ProcessPoolExecutor(min(workers, len(tasks)), context, _start, (state, lifeline)) as pool:
        try:
            futures = {pool.submit(_work, work, task): task for task in tasks}
            for future in as_completed(futures):
                future.result()
                yield futures[future]
        except BrokenProcessPool as error:
            raise UserError(
                "a worker was killed, perhaps for want of memory. Run the same command again to go on, with fewer "
                "prepare.workers if it happens again."
            ) from error
        except BaseException:
            held.close()
            raise


def _start(state: object, lifeline: Connection) -> None:
    global _state
    _state = state
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()


def _end_with(lifeline: Connection) -> None:
    """A worker whose parent has failed or was killed must not write beside the job that resumes."""
    wait([lifeline])
    os._exit(1)


def _work(work: Callable[[Any, int], None], task: int) -> None:
    work(_state, task)
