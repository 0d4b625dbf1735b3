"""Running a network on many items, so that each gets the result that it would get alone, bit for bit.

The size of a batch chooses the kernels, and the number of threads how a sum is divided. Both change the last bits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

GPU_GROUP = 8

Batched = Callable[[Tensor], Tensor]
"""From [n, ...] to [n, ...], without mixing items."""


@torch.no_grad()
def as_if_alone(function: Batched, items: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """A CPU gives each item one thread of its own. A GPU takes items of one shape in groups of one size."""
    if device.type != "cpu":
        return in_padded_groups(function, items, device)
    alone = torch.no_grad()(lambda item: function(torch.from_numpy(item.copy())[None])[0])
    if (threads := torch.get_num_threads()) == 1:
        return [alone(item) for item in items]
    try:
        with ThreadPoolExecutor(threads, initializer=_keep_to_one_thread) as pool:
            return list(pool.map(alone, items))
    finally:
        torch.set_num_threads(threads)  # The number that was set last is also that of threads that start later.


def in_padded_groups(function: Batched, items: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    by_shape = defaultdict(list)
    for number, item in enumerate(items):
        by_shape[item.shape].append(number)
    results: dict[int, Tensor] = {}
    for numbers in by_shape.values():
        for start in range(0, len(numbers), GPU_GROUP):
            group = numbers[start : start + GPU_GROUP]
            padded = np.stack([items[number] for number in np.resize(group, GPU_GROUP)])
            results.update(zip(group, function(torch.from_numpy(padded).to(device)), strict=False))
    return [results[number] for number in range(len(items))]


def _keep_to_one_thread() -> None:
    torch.get_num_threads()  # A thread's first use of torch sets its number, which must not come after ours.
    torch.set_num_threads(1)
