"""Images and video as arrays: upright, in sRGB, at the size and frame rate that are asked for."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from megatron_ernie.errors import UserError
from megatron_ernie.media.file import Header, MediaFile, modality_of
from megatron_ernie.media.image import image_shots
from megatron_ernie.media.variant import variation
from megatron_ernie.media.video import video_shots
from megatron_ernie.media.view import Shot, View
from megatron_ernie.sequence.shapes import Grid, VisionShape

_ROUNDING_SECONDS = 0.007
"""Files round their times, a GIF to hundredths. A frame that is due this soon counts as showing."""


def pixels_for(
    file: MediaFile, header: Header, shape: VisionShape, variant: int | None = None, flip: bool = False
) -> np.ndarray:
    """uint8 [frames, height, width, 3], as a tokenizer of that shape takes the file."""
    _check_visible(file, header)
    rows, columns = shape.latent_grid(header.height, header.width)
    grid = rows * shape.stride, columns * shape.stride
    return read_pixels(file, header, grid, shape.clip_frames(header.seconds), shape.fps, variant, flip)


def read_pixels(
    file: MediaFile, header: Header, grid: Grid, frames: int, fps: float, variant: int | None = None, flip: bool = False
) -> np.ndarray:
    """uint8 [frames, *grid, 3]: what a player shows every 1 / `fps` seconds. Past the end, that is the last frame.

    The picture is cropped to the grid's aspect ratio. The plain item is its centre, from the beginning. A variant is
    a slightly smaller crop, from any moment that leaves enough. With `flip`, half of all variants are also mirrored:
    ask for that wherever no caption can speak of left, right or writing.
    """
    _check_visible(file, header)
    varied = variation(variant)
    start = varied.start * max(0.0, header.seconds - frames / fps)
    times = start + np.arange(frames) / fps + min(_ROUNDING_SECONDS, 0.25 / fps)
    pixels, done = np.empty((frames, *grid, 3), np.uint8), 0
    with closing(read_shots(file, header, View.of(header, grid, varied), start)) as shots:
        for shot in shots:
            due = frames if shot.until >= header.seconds else int(times.searchsorted(shot.until))
            if due > done:
                picture = np.asarray(shot.render())
                pixels[done:due], done = picture[:, ::-1] if flip and varied.mirrored else picture, due
            if done == frames:
                return pixels
    raise file.damaged("it has fewer frames than it had")


def read_shots(file: MediaFile, header: Header, view: View, start: float = 0.0) -> Generator[Shot, None, None]:
    """Every frame that the file holds, from no later than the second `start`."""
    if modality_of(file.name) == "image":
        yield from image_shots(file, view)
    else:
        yield from video_shots(file, header, view, start)


def _check_visible(file: MediaFile, header: Header) -> None:
    if header.modality == "audio":
        raise UserError(f"{file} holds only sound. Give an image or a video here.")
