import tracemalloc

import torch

from megatron_ernie.model.initialize import initialize
from megatron_ernie.parallel.sharding import Box


def test_one_expert_is_drawn_without_drawing_the_others():
    box = Box("experts", (4096, 1024, 1024), (4000, 0, 0), torch.zeros(1, 1024, 1024))
    tracemalloc.start()
    initialize([box], seed=0, std=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert box.values.nbytes <= peak < 2 * box.values.nbytes
    assert abs(box.values.std() - 1) < 0.01
