"""A file of media, on its own or inside a tar: how it is opened, how large it may be, and what its header says."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.sequence.shapes import Modality

SUFFIXES: dict[Modality, str] = {
    "image": "png jpg jpeg jfif webp gif bmp tif tiff avif jp2 ppm pgm pbm",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg mts m2ts ogv flv wmv 3gp",
    "audio": "wav flac mp3 ogg oga opus m4a m4b aac aif aiff au caf wma amr mka",
}
_MODALITIES = {suffix: modality for modality, suffixes in SUFFIXES.items() for suffix in suffixes.split()}

LARGEST_IMAGE_FILE = 2**31
LARGEST_RECORDING_FILE = 2**38
MOST_IMAGE_PIXELS = 2**28
MOST_FRAME_PIXELS = 2**26
MOST_SECONDS = 24 * 3600

_READ_WHOLE = 2**18


def modality_of(name: str | Path) -> Modality | None:
    """What a file of this name holds. Only `probe` can tell that a GIF is a video, or that an MP4 is only sound."""
    _, dot, suffix = str(name).rpartition(".")
    return _MODALITIES.get(suffix.lower()) if dot else None


class Header(NamedTuple):
    """What a file holds. Sizes are upright, in square pixels. An image lasts 0 seconds; sound has only `seconds`."""

    modality: Modality
    width: int = 0
    height: int = 0
    frames: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class MediaFile:
    """A whole file, or the `size` bytes at `offset` of a tar that are its `member`."""

    path: Path
    offset: int = 0
    size: int | None = None
    member: str = ""

    def __str__(self) -> str:
        return f"{self.member} in {self.path}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return self.member or os.fspath(self.path)

    def read(self) -> bytes:
        with self.open() as source:
            return source.read()

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The content as a file of its own, which has no name that a decoder could find its neighbours by."""
        try:
            with open(self.path, "rb", buffering=0) as raw:  # noqa: PTH123 (a str will do for the path)
                size = self._checked_size(os.fstat(raw.fileno()).st_size)
                if size <= _READ_WHOLE:
                    yield io.BytesIO(os.pread(raw.fileno(), size, self.offset))
                else:
                    yield io.BufferedReader(_Window(raw.fileno(), self.offset, size))
        except OSError as error:
            raise UserError(f"Cannot read {self}: {error.strerror or error}.") from error

    def damaged(self, cause: object) -> DamagedRecordError:
        flaw = f"is damaged, cut short or not what its name says ({cause})"
        return DamagedRecordError(f"{self} {flaw}. Replace or remove it.")

    def too_large(self, size: str, limit: int, remedy: str = "Shrink or remove it") -> DamagedRecordError:
        return DamagedRecordError(f"{self} {size}, and the limit is {limit:,}. {remedy}.")

    def check_pixels(self, width: int, height: int, most: int) -> None:
        if width * height > most:
            raise self.too_large(f"has {width} x {height} pixels", most)

    def check_seconds(self, seconds: float) -> None:
        if seconds > MOST_SECONDS:
            raise self.too_large(f"lasts {seconds / 3600:.1f} hours", MOST_SECONDS // 3600, "Cut it into parts")

    def _checked_size(self, whole: int) -> int:
        size = whole - self.offset if self.size is None else self.size
        most = LARGEST_IMAGE_FILE if modality_of(self.name) == "image" else LARGEST_RECORDING_FILE
        if size == 0:
            raise DamagedRecordError(f"{self} is empty. Replace or remove it.")
        if size > most:
            raise self.too_large(f"takes {size / 2**30:.1f} GiB", most >> 30)
        if self.offset + size > whole:
            raise self.damaged("the tar ends before it does")
        return size


class _Window(io.RawIOBase):
    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._descriptor, self._offset, self._size, self._position = descriptor, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = os.pread(self._descriptor, min(len(buffer), self._size - self._position), self._offset + self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
