"""Whether an array is one that a tokenizer takes."""

import numpy as np

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from megatron_ernie.tokenizers.encoder import check_pixels


def check_items(items: list[np.ndarray], shape: VisionShape | AudioShape) -> None:
    for index, item in enumerate(items):
        if fault := _pixels_fault(item, shape) if isinstance(shape, VisionShape) else _sound_fault(item):
            raise UserError(f"item {index} is {item.dtype} {list(item.shape)}, but {fault}")


def _pixels_fault(item: np.ndarray, shape: VisionShape) -> str | None:
    check_pixels(item, shape.stride)
    frames, height, width, _ = item.shape
    if frames > shape.frames:
        return f"a clip has at most {shape.frames} frames"
    # Attention's cost grows with the square of the area. Rounding keeps every `latent_grid` under twice a square's.
    most = 2 * (shape.scales[-1] * shape.stride) ** 2
    return f"a frame has at most {most} pixels" if height * width > most else None


def _sound_fault(item: np.ndarray) -> str | None:
    if item.dtype != np.float32 or item.ndim != 1:
        return "sound is float32 [samples]"
    return None if np.isfinite(item).all() else "samples must be finite"
