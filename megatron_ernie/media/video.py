"""Video, through FFmpeg."""

import math
from collections.abc import Iterator
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from megatron_ernie.media.container import check_index, first_second, frames_from, is_mp4, opened, prepare, seconds_of
from megatron_ernie.media.file import MOST_FRAME_PIXELS, Header, MediaFile
from megatron_ernie.media.view import Shot, View, on_white

_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
_UNSPECIFIED = 2
_SLACK_SECONDS = 0.5
# By the signs of the display matrix's a, b, c and d.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


def video_stream(container: InputContainer) -> av.VideoStream | None:
    """The first that is not a cover picture."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def probe_video(file: MediaFile, container: InputContainer, stream: av.VideoStream) -> Header:
    _prepare(file, stream)
    check_index(file, container, stream)
    file.check_seconds((container.duration or 0) / av.time_base)
    # Only a decoded frame tells the rotation.
    first = next(container.decode(stream), None)
    if first is None:
        raise file.damaged("it holds no frame")
    width, height = max(1, round(first.width * (stream.sample_aspect_ratio or 1))), first.height
    if _turn(first)[0] == 0:
        width, height = height, width
    if is_mp4(container) and stream.frames and stream.duration:
        frames, seconds = (
            sum(not entry.is_discard for entry in stream.index_entries),
            seconds_of(stream, stream.duration),
        )
    else:
        frames, seconds = _count_packets(file, stream.index)
    file.check_seconds(seconds)
    return Header("video", width, height, frames, seconds)


def video_shots(file: MediaFile, header: Header, view: View, start: float) -> Iterator[Shot]:
    """The frames from the one that shows at the second `start`, or from a little earlier."""
    with opened(file) as container:
        if (stream := video_stream(container)) is None:
            raise file.damaged("it holds no video")
        _prepare(file, stream)
        render, origin = partial(_render, VideoReformatter(), view), first_second(stream)
        shown, until = None, 0.0
        for frame in frames_from(container, stream, start):
            if frame.is_corrupt:
                raise file.damaged(f"the frame at {until:.2f} s is broken")
            # AVI has no times of presentation, and FFmpeg's guesses are out of order where frames are.
            ticks = frame.dts if container.format.name == "avi" else frame.pts
            begins = until if ticks is None else seconds_of(stream, ticks) - origin
            if shown:
                yield Shot(begins, partial(render, shown))
            shown, until = frame, begins + _duration(stream, frame.duration)
        if shown is None or until < header.seconds - max(_SLACK_SECONDS, header.seconds / header.frames * 2):
            raise file.damaged(f"it ends after {until:.2f} of {header.seconds:.2f} seconds")
        yield Shot(math.inf, partial(render, shown))


def _prepare(file: MediaFile, stream: av.VideoStream) -> None:
    prepare(file, stream)
    file.check_pixels(stream.width, stream.height, MOST_FRAME_PIXELS)


def _duration(stream: av.VideoStream, ticks: int | None) -> float:
    return seconds_of(stream, ticks) or 1 / float(stream.guessed_rate or 25)


def _count_packets(file: MediaFile, index: int) -> tuple[int, float]:
    """Frames and seconds, for containers whose headers have neither or only a guess. Nothing is decoded."""
    with opened(file) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.VideoStream)
        frames, end, last = 0, 0.0, 0.0
        for packet in container.demux():
            ticks = packet.dts if packet.pts is None or container.format.name == "avi" else packet.pts
            if packet.size and packet.stream is stream:
                frames += 1
                end = max(
                    end, (end if ticks is None else seconds_of(stream, ticks)) + _duration(stream, packet.duration)
                )
            last = max(last, end, seconds_of(packet.stream, (ticks or 0) + (packet.duration or 0)))
        declared = (container.duration or 0) / av.time_base
        if container.format.name.startswith("matroska") and last < declared - _SLACK_SECONDS:
            raise file.damaged(f"it ends after {last:.2f} of {declared:.2f} seconds")
        return frames, end - first_second(stream)


def _turn(frame: av.VideoFrame) -> tuple[int, ...]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1, 0, 0, 1
    corner = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(float)
    return tuple(np.rint(corner / max(1, np.abs(corner).max())).astype(int).tolist())


def _render(reformatter: VideoReformatter, view: View, frame: av.VideoFrame) -> Image.Image:
    # As players do: a file that names no matrix has that of HD television if it is of that size.
    is_hd = frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    rgb = reformatter.reformat(
        frame,
        *view.enough(frame.width, frame.height),
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=Colorspace.ITU709 if is_hd else None,
        interpolation=_SCALING,
        threads=1,
    )
    image = Image.fromarray(rgb.to_ndarray())
    image = on_white(image) if has_alpha else image
    turn = _UPRIGHT.get(_turn(frame))
    return view.take(image if turn is None else image.transpose(turn))
