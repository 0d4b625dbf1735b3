"""Opens files of video and sound with FFmpeg, which is given their bytes and no way to reach anything else."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.container import Container, InputContainer
from av.stream import Stream

from megatron_ernie.media.file import MOST_FRAME_PIXELS, MediaFile

# None of these is a playlist, and with no protocol allowed, none can follow a reference either.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf,wav,w64,flac,mp3,aac,aiff,au,caf,amr"
_SEALED = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
_LARGEST_OGG_PAGE = 65_307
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


def is_mp4(container: Container) -> bool:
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


def check_index(file: MediaFile, stream: Stream) -> None:
    """An MP4's index may lie at its front, and then outlives the frames that it points to."""
    entries, container = stream.index_entries, stream.container
    assert isinstance(container, InputContainer)
    if is_mp4(container) and len(entries) and entries[-1].pos + entries[-1].size > (container.size or math.inf):
        raise file.damaged("it ends before its last frame")


def check_whole(file: MediaFile, seconds: float, expected: float, slack: float) -> None:
    if seconds < expected - slack:
        raise file.damaged(f"it ends after {seconds:.2f} of {expected:.2f} seconds")


def second_of(stream: Any, frame: Any) -> float | None:
    """When a frame begins, counted from the stream's beginning, if the file says so."""
    if stream.type == "video" and stream.container.format.name == "avi":
        # AVI has only the times of decoding, and a decoder that reorders frames gives them out late.
        delay = stream.codec_context.reorder_depth * frame_seconds(stream, None)
        return None if frame.dts is None else seconds_of(stream, frame.dts) - delay
    return None if frame.pts is None else seconds_of(stream, frame.pts) - first_second(stream)


def frame_seconds(stream: av.VideoStream, ticks: int | None) -> float:
    """The duration of a frame or packet that states `ticks`, or none."""
    return seconds_of(stream, ticks) or 1 / float(stream.guessed_rate or 25)


def frames_from(stream: Any, second: float) -> Iterator[Any]:
    """The decoded frames of a stream that has not been read yet, from one at or before `second` of it."""
    if second <= 0:
        yield from _decoded(stream)
        return
    # A container without an index may land late, or between key frames. The last try is from its beginning.
    for lead in (0, 2, 16, second + 1):
        try:
            stream.container.seek(int(max(0, first_second(stream) + second - lead) / stream.time_base), stream=stream)
        except av.error.PermissionError:  # FFmpeg's -1: its search fails at some places in a short FLAC file.
            if lead > second:
                raise
            continue
        frames = _decoded(stream)
        first = next(frames, None)
        begins = second_of(stream, first) if first else None
        if begins is not None and (begins <= second or lead > second):
            yield first
            yield from frames
            return


def _decoded(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Tags and padding lie between the frames of a bare stream. A frame begins with a byte of ones.
            if stream.container.format.name not in ("mp3", "aac") or bytes(packet).startswith(b"\xff"):
                raise


def _check_declared_size(file: MediaFile, source: BinaryIO) -> None:
    """FFmpeg reads the front half of a WAV, AVI, AIFF or Ogg as if it were all."""
    head, size, declared = source.read(8), source.seek(0, os.SEEK_END), 0
    if head[:4] in (b"RIFF", b"FORM"):
        declared = 8 + int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big")
        # Writers miscount by as much as a header.
        declared = declared if size + 64 < declared < _UNKNOWN_SIZE else 0
    elif head[:4] == b"OggS":
        source.seek(max(0, size - _LARGEST_OGG_PAGE))
        _, mark, rest = source.read().rpartition(b"OggS")
        page = (mark + rest).ljust(27, b"\0")
        # Byte 26 counts the segments, and their sizes follow it.
        declared = size - len(mark + rest) + 27 + page[26] + sum(page[27 : 27 + page[26]])
    if size < declared:
        raise file.damaged(f"it has {size:,} bytes, and needs {declared:,}")
    source.seek(0)
