"""Memory for kept logits on a CPU. Mapping it afresh each time can take longer than the product that keeping saves."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

LEAST_FLOATS = 1 << 23
"""malloc recycles smaller blocks by itself."""
_LINE = 16
"""Floats in a cache line."""
_spare = deque[np.ndarray](maxlen=1)


def recycled_floats(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty` in fp32. The large block that was freed last is not given back, but serves the next call."""
    count = math.prod(shape)
    # A mode may be counting memory, and would not see NumPy's.
    if not like.is_cpu or count < LEAST_FLOATS or _get_current_dispatch_mode():
        return like.new_empty(shape, dtype=torch.float32)
    block = _spare.pop() if _spare else None
    if block is None or len(block) < count + _LINE:
        block = np.empty(count + _LINE, np.float32)
    first = -block.ctypes.data // block.itemsize % _LINE
    view = block[first : first + count].reshape(shape)
    weakref.finalize(view, _spare.append, block)  # The tensor's storage holds the view.
    return torch.from_numpy(view)
