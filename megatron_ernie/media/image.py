"""Images and animations, through Pillow."""

import io
import logging
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageSequence

from megatron_ernie.media.file import MOST_FRAME_PIXELS, MOST_IMAGE_PIXELS, Header, MediaFile
from megatron_ernie.media.view import Box, Shot, View, on_white

log = logging.getLogger(__name__)

MOST_ANIMATION_PIXELS = 2**32

# Pillow goes by content, and some of its other formats start programs: EPS runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# The further pictures of a TIFF or of a phone's JPEG are pages, previews and depth maps.
_ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")
_FLAWS = (
    *(OSError, SyntaxError, ValueError, EOFError, IndexError, TypeError, RuntimeError, OverflowError, struct.error),
    AssertionError,  # Pillow's answer to a GIF without a palette.
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PROFILE_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}

# Pillow's own limit is below the 200 megapixels of some phones.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_IMAGE_PIXELS)


def probe_image(file: MediaFile) -> Header:
    with _opened(file) as image:
        width, height = image.size[::-1] if _orientation(image) >= 5 else image.size
        if not _is_animated(image):
            return Header("image", width, height, 1)
        ends = list(_frame_ends(file, image))
        file.check_seconds(ends[-1])
        return Header("video", width, height, len(ends), ends[-1])


def image_shots(file: MediaFile, view: View) -> Iterator[Shot]:
    with _opened(file) as image:
        _, box = image.draft(None, view.enough(*image.size)) or (None, None)
        render = partial(_render, file, image, box, _orientation(image), view)
        for until in _frame_ends(file, image) if _is_animated(image) else [0.0]:
            yield Shot(until, render)


@contextmanager
def _opened(file: MediaFile) -> Iterator[Image.Image]:
    with file.open() as source, _decoding(file):
        image = Image.open(source, formats=_FORMATS)
        file.check_pixels(*image.size, MOST_IMAGE_PIXELS)
        yield image


@contextmanager
def _decoding(file: MediaFile) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise file.too_large("has too many pixels", MOST_IMAGE_PIXELS) from error
    except Image.UnidentifiedImageError as error:
        raise file.damaged("it does not begin as an image in a known format") from error
    except _FLAWS as error:
        if getattr(error, "errno", None):
            raise  # The system failed, and the file may be fine.
        raise file.damaged(error) from error


def _is_animated(image: Image.Image) -> bool:
    return image.format in _ANIMATED and getattr(image, "is_animated", False)


def _frame_ends(file: MediaFile, image: Image.Image) -> Iterator[float]:
    """Steps through an animation, and gives the second at which each frame ends."""
    milliseconds, frames = 0.0, getattr(image, "n_frames", 1)
    for frame in ImageSequence.Iterator(image):
        width, height = frame.size  # A GIF may grow on the way.
        file.check_pixels(width, height, MOST_FRAME_PIXELS)
        if frames * width * height > MOST_ANIMATION_PIXELS:
            size = f"has {frames} frames of {width} x {height} pixels"
            raise file.too_large(size, MOST_ANIMATION_PIXELS, "Save it as an MP4")
        if frame.tell() == 0 and frame.info.get("default_image"):
            continue  # What a PNG shows where animations are not played.
        frame.load()
        delay = frame.info.get("duration", 0)
        milliseconds += delay if delay > 10 else 100  # As browsers play it, which is what its maker saw.
        yield milliseconds / 1000


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied. Pillow turns a TIFF by itself."""
    if image.format == "TIFF" or not (image.format == "AVIF" or "exif" in image.info):
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _UPRIGHT else 1


def _render(file: MediaFile, image: Image.Image, box: Box | None, orientation: int, view: View) -> Image.Image:
    """`box` is what the picture fills of a JPEG that was decoded small, whose sides were rounded up."""
    with _decoding(file):
        profile = image.info.get("icc_profile")
        image = _opaque(image if box is None else image.resize(image.size, Image.Resampling.BICUBIC, box))
        image = view.take(image.transpose(_UPRIGHT[orientation]) if orientation > 1 else image)
        # Editors leave the RGB profile on a picture that they made grey, and it then says nothing.
        fits = profile and profile[16:20] == _PROFILE_SPACES[image.mode]
        transform = _to_srgb(profile, image.mode) if fits else None
        return transform.apply(image) if transform else image.convert("RGB")


def _opaque(image: Image.Image) -> Image.Image:
    """The image in 8-bit L, RGB or CMYK."""
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        values = np.where(values == image.info.get("transparency", np.nan), white, np.nan_to_num(values))
        return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        return on_white(image.convert("LA" if grey else "RGBA"))
    return image if image.mode in _PROFILE_SPACES else image.convert("L" if grey else "RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError as error:
        log.warning("Images with a damaged colour profile (%s) are read as sRGB, as viewers show them.", error)
        return None
