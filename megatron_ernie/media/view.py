"""The part of a picture that is wanted, and the size that it is wanted at."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image

from megatron_ernie.media.file import Header
from megatron_ernie.media.variant import Variation
from megatron_ernie.sequence.shapes import Grid

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""

_HEADROOM = 2
"""A decoder's own quick shrinking stops at this many times the wanted size, and a good filter does the rest."""


class View(NamedTuple):
    box: Box
    """In shares of the upright picture's sides."""
    size: tuple[int, int]
    """Width and height."""
    detail: float
    """The share of the picture's resolution that is worth decoding."""

    @classmethod
    def of(cls, header: Header, grid: Grid, varied: Variation) -> "View":
        """The largest part with the grid's aspect ratio, so that nothing is stretched, less the variant's crop."""
        height, width = grid
        scale = max(width / header.width, height / header.height) / varied.crop
        wide, high = min(1, width / scale / header.width), min(1, height / scale / header.height)
        left, top = (1 - wide) * varied.across, (1 - high) * varied.down
        return cls((left, top, min(1, left + wide), min(1, top + high)), (width, height), min(1, _HEADROOM * scale))

    def enough(self, width: int, height: int) -> tuple[int, int]:
        """The size that a decoder may shrink a whole picture to."""
        return max(1, round(width * self.detail)), max(1, round(height * self.detail))

    def take(self, image: Image.Image) -> Image.Image:
        left, top, right, bottom = self.box
        box = left * image.width, top * image.height, right * image.width, bottom * image.height
        return image.resize(self.size, Image.Resampling.BICUBIC, box, reducing_gap=3)


class Shot(NamedTuple):
    """One frame of a file. Most are skipped, so it becomes pixels only on demand, before the next is asked for."""

    until: float
    """The second at which it gives way to the next."""
    render: Callable[[], Image.Image]
    """Its view, in sRGB."""


def on_white(image: Image.Image) -> Image.Image:
    """An LA or RGBA image without its alpha."""
    canvas = Image.new(image.mode[:-1], image.size, "white")
    canvas.paste(image.convert(canvas.mode), mask=image.getchannel("A"))
    return canvas
