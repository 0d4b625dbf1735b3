"""Spreading tasks over a rank's processes, which end with it however it ends."""

import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import TypeVar, cast

from megatron_ernie.errors import UserError
from megatron_ernie.stopping import SIGNALS

Result = TypeVar("Result")


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def run_tasks(task: Callable[[int], Result], numbers: Sequence[int], workers: int) -> Generator[Result, None, None]:
    """What `task` returns for each number, as they end. Each process is sent `task` once."""
    if (workers := min(workers, len(numbers))) <= 1:
        yield from map(task, numbers)
        return
    with ExitStack() as resources:
        with _surviving():
            busy = [resources.enter_context(_worker()) for _ in range(workers)]
            for connection, number in zip(busy, numbers, strict=False):
                connection.send(task)
                connection.send(number)
        for following in [*numbers[workers:], *[None] * workers]:
            connection = cast(Connection, wait(busy)[0])
            with _surviving():
                if isinstance(result := connection.recv(), Exception):
                    raise result
                if following is None:
                    busy.remove(connection)
                else:
                    connection.send(following)
            yield result


@contextmanager
def _surviving() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise UserError(
            "a worker was killed, perhaps for want of memory. Run the same command again to go on, with fewer "
            "prepare.workers if it happens again."
        ) from error


@contextmanager
def _worker() -> Iterator[Connection]:
    # A fork of this process would not survive its threads. The server imports torch once for all workers and phases.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.run"])
    os.environ["OMP_NUM_THREADS"] = "1"  # For the server. This process has its threads already.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    # Ctrl-C and Slurm signal every process. The server and its workers inherit the mask, and leave those to this one.
    multiprocessing.resource_tracker.ensure_running()  # Or starting it would lift the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    with ours, theirs:
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _serve(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, OSError):  # The parent is gone.
        task = connection.recv()
        while True:
            number = connection.recv()
            try:
                result = task(number)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            connection.send(result)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
