"""Initial weights that depend on the seed, the weight's name and an element's place in it, and on no layout."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from megatron_ernie.parallel.sharding import Box

BLOCK = 1 << 18
"""Elements with one generator. A rank draws only the blocks that its boxes span."""


def initialize(boxes: Iterable[Box], seed: int, std: float) -> None:
    """Fill vectors with ones, and matrices from a normal distribution."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for box in boxes:
            if len(box.shape) == 1:
                box.values.fill_(1)
            else:
                box.values.copy_(_draw(box, seed, pool) * std)


def _draw(box: Box, seed: int, pool: ThreadPoolExecutor) -> torch.Tensor:
    strides = [math.prod(box.shape[dim + 1 :]) for dim in range(len(box.shape))]
    first = int(np.dot(box.offsets, strides))
    end = first + int(np.dot(np.subtract(box.values.shape, 1), strides)) + 1
    base = first - first % BLOCK
    drawn = np.empty(end - base, dtype=np.float32)

    def fill(start: int) -> None:
        generator = np.random.default_rng([seed, start // BLOCK, *box.name.encode()])
        generator.standard_normal(dtype=np.float32, out=drawn[start - base : start - base + BLOCK])

    list(pool.map(fill, range(base, end, BLOCK)))
    return torch.from_numpy(drawn).as_strided(box.values.shape, strides, first - base)
