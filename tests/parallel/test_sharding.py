import itertools
import math

import pytest
import torch

from megatron_ernie.parallel.sharding import boxes_of_range


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 4), (1, 4, 1)])
def test_any_flat_range_is_a_few_boxes(shape):
    numbers = torch.arange(math.prod(shape)).view(shape)
    for start, stop in itertools.combinations(range(numbers.numel() + 1), 2):
        boxes = list(boxes_of_range(shape, start, stop))
        parts = [numbers[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in boxes]
        assert torch.cat([part.flatten() for part in parts]).tolist() == list(range(start, stop))
        assert len(boxes) <= 2 * len(shape) - 1
