"""Opens files of video and sound with FFmpeg, which is given their bytes and no way to reach anything else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Stream

from megatron_ernie.media.file import MOST_FRAME_PIXELS, MediaFile

# None of these is a playlist, and with no protocol allowed, none can follow a reference either.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,wav,w64,flac,mp3,aac,aiff,au,caf,amr"
_SEALED = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_UNKNOWN_SIZE = 0x7F00_0000
"""A program that writes to a pipe cannot go back to fill in the size, and leaves about 2 or 4 GiB there."""


@contextmanager
def opened(file: MediaFile) -> Iterator[InputContainer]:
    """Whatever FFmpeg cannot read inside this context is reported as a flaw of the file."""
    with file.open() as source:
        _check_declared_size(file, source)
        try:
            # Opening may decode a frame, so the limit must hold before we can see the size.
            limits = {"max_pixels": str(MOST_FRAME_PIXELS), "threads": "1"}
            with av.open(source, "r", options=limits, container_options=_SEALED, metadata_errors="ignore") as container:
                yield container
        except av.FFmpegError as error:
            raise file.damaged(error.strerror) from error


def is_mp4(container: InputContainer) -> bool:
    return container.format.name.startswith("mov")


def first_second(stream: Stream) -> float:
    return seconds_of(stream, stream.start_time)


def seconds_of(stream: Stream, ticks: int | None) -> float:
    return float(ticks * stream.time_base) if ticks and stream.time_base else 0.0


def prepare(file: MediaFile, stream: Stream) -> None:
    """Makes `stream` the only one that is read, on one thread: callers decode many files side by side."""
    if stream.codec_context is None:
        raise file.damaged(f"FFmpeg has no decoder for its {stream.type}")
    stream.codec_context.thread_count = 1
    for other in stream.container.streams:
        if other is not stream:
            other.discard = av.stream.Discard.all


def check_index(file: MediaFile, container: InputContainer, stream: Stream) -> None:
    """An MP4's index may lie at its front, and then outlives the frames that it points to."""
    entries = stream.index_entries
    if is_mp4(container) and len(entries) and entries[-1].pos + entries[-1].size > container.size:
        raise file.damaged("it ends before its last frame")


def frames_from(container: InputContainer, stream: Any, second: float) -> Iterator[Any]:
    """The decoded frames of a stream that has not been read yet, from one at or before `second` of it."""
    if second <= 0:
        yield from container.decode(stream)
        return
    # A container without an index may land late, or between key frames.
    for lead in (0, 2, 16, second + 1):
        target = first_second(stream) + second - lead
        container.seek(int(target / stream.time_base), stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first and first.time is not None and (lead > second or first.time <= first_second(stream) + second):
            yield first
            yield from frames
            return


def _check_declared_size(file: MediaFile, source: BinaryIO) -> None:
    """FFmpeg reads the front half of a WAV, AVI or AIFF as if it were all."""
    head, size = source.read(8), source.seek(0, os.SEEK_END)
    source.seek(0)
    if head[:4] in (b"RIFF", b"FORM"):
        declared = int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big")
        # The declared size should leave out these 8 bytes, but writers miscount by as much as a header.
        if size + 64 < declared < _UNKNOWN_SIZE:
            raise file.damaged(f"it has {size:,} of {declared + 8:,} bytes")
