"""Whether an array is one that a tokenizer takes."""

import numpy as np

from megatron_ernie.sequence.shapes import TIME_STRIDE, AudioShape, VisionShape
from megatron_ernie.tokenizers.service.wire import BadMessage


def check_items(items: list[np.ndarray], shape: VisionShape | AudioShape) -> None:
    for index, item in enumerate(items):
        if fault := _pixels_fault(item, shape) if isinstance(shape, VisionShape) else _sound_fault(item):
            raise BadMessage(f"item {index} is {item.dtype} {list(item.shape)}, but {fault}")


def _pixels_fault(item: np.ndarray, shape: VisionShape) -> str | None:
    if item.dtype != np.uint8 or item.ndim != 4 or item.shape[3] != 3 or not item.size:
        return "pixels are uint8 [frames, height, width, 3]"
    frames, height, width, _ = item.shape
    if frames % TIME_STRIDE != 1 or frames > shape.frames:
        return f"a clip has 1 + {TIME_STRIDE}n frames, and at most {shape.frames}"
    if height % shape.stride or width % shape.stride:
        return f"the height and the width are multiples of {shape.stride}"
    # Attention's cost grows with the square of the area. Rounding keeps every `latent_grid` under twice a square's.
    most = 2 * (shape.scales[-1] * shape.stride) ** 2
    return f"a frame has at most {most} pixels" if height * width > most else None


def _sound_fault(item: np.ndarray) -> str | None:
    if item.dtype != np.float32 or item.ndim != 1:
        return "sound is float32 [samples]"
    return None if np.isfinite(item).all() else "samples must be finite"
