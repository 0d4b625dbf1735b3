"""Using many CPU threads without letting their number change a result."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def map_on_single_threads(function: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
    """`function` of each task, on as many threads as torch has here, but with every task on one of them.

    How torch divides one operation among threads decides the order of its sums, and so their last bits.
    """
    if (threads := torch.get_num_threads()) == 1:
        return [function(task) for task in tasks]
    try:
        with ThreadPoolExecutor(threads, initializer=_keep_to_one_thread) as pool:
            return list(pool.map(function, tasks))
    finally:
        torch.set_num_threads(threads)  # The number that was set last is also that of threads that start later.


def _keep_to_one_thread() -> None:
    torch.get_num_threads()  # A thread's first use of torch sets its number, which must not come after ours.
    torch.set_num_threads(1)
