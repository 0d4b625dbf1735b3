"""Video, through FFmpeg."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from megatron_ernie.media import hdr
from megatron_ernie.media.container import (
    check_index,
    check_whole,
    first_second,
    frame_seconds,
    frames_from,
    is_mp4,
    opened,
    prepare,
    second_of,
    seconds_of,
)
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
    check_index(file, stream)
    file.check_seconds((container.duration or 0) / av.time_base)
    # Only a decoded frame tells the rotation.
    first = next(container.decode(stream), None)
    if first is None:
        raise file.damaged("it holds no frame")
    width, height = max(1, round(first.width * (stream.sample_aspect_ratio or 1))), first.height
    if _turn(first)[0] == 0:
        width, height = height, width
    if is_mp4(container) and stream.frames:
        frames = sum(not entry.is_discard for entry in stream.index_entries)
        # The header's duration is that of decoding, which is shorter where the rate varies.
        container.seek((stream.start_time or 0) + (stream.duration or 0), stream=stream)
        seconds = _measure(container.demux(stream), stream)[1] or frame_seconds(stream, stream.duration)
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
        render, shown, until = partial(_render, VideoReformatter(), view), None, 0.0
        for frame in frames_from(stream, start):
            if frame.is_corrupt:
                raise file.damaged(f"the frame at {until:.2f} s is broken")
            stated = None if shown and _is_steady(stream) else second_of(stream, frame)
            begins = until if stated is None else stated
            if shown:
                yield Shot(begins, partial(render, shown))
            shown, until = frame, begins + frame_seconds(stream, frame.duration)
        if shown is None:
            raise file.damaged("its frames cannot be decoded")
        check_whole(file, until, header.seconds, max(_SLACK_SECONDS, 2 * header.seconds / max(1, header.frames)))
        yield Shot(math.inf, partial(render, shown))


def _prepare(file: MediaFile, stream: av.VideoStream) -> None:
    prepare(file, stream)
    file.check_pixels(stream.width, stream.height, MOST_FRAME_PIXELS)
    stream.codec_context.options = {"max_pixels": str(MOST_FRAME_PIXELS)}  # A stream may grow on the way.


def _count_packets(file: MediaFile, index: int) -> tuple[int, float]:
    """Frames and seconds, for containers whose headers have neither or only a guess. Nothing is decoded."""
    with opened(file) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.VideoStream)
        frames, seconds, end = _measure(container.demux(), stream)
        if container.format.name.startswith(("matroska", "flv")):
            check_whole(file, end, (container.duration or 0) / av.time_base, _SLACK_SECONDS)
        return frames, seconds


def _measure(packets: Iterable[av.Packet], stream: av.VideoStream) -> tuple[int, float, float]:
    """The frames of `stream` among the packets, the second of it at which they end, and the time that any ends."""
    frames, latest, total, end = 0, (-math.inf, 0.0), 0.0, 0.0
    is_avi = stream.container.format.name == "avi"
    for packet in packets:
        ticks = packet.dts if is_avi else packet.pts
        end = max(end, seconds_of(packet.stream, (ticks or 0) + (packet.duration or 0)))
        if packet.size and packet.stream is stream and not packet.is_discard:
            duration = frame_seconds(stream, packet.duration)
            frames, total = frames + 1, total + duration
            if ticks is not None:
                latest = max(latest, (seconds_of(stream, ticks) - first_second(stream), duration))
    seconds = total if _is_steady(stream) else max(0, sum(latest))
    if is_mp4(stream.container) and stream.frames:
        # Where frames are reordered, the last has the duration of whichever is decoded in its place.
        seconds = min(seconds, max(seconds_of(stream, stream.duration), latest[0] + frame_seconds(stream, None)))
    return frames, seconds, max(end, seconds)


def _is_steady(stream: av.VideoStream) -> bool:
    """An MPEG program stream has one rate, and gives only some frames a time, which may be their neighbour's."""
    return stream.container.format.name == "mpeg"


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
    is_hdr = frame.color_trc in (hdr.PQ, hdr.HLG)
    rgb = reformatter.reformat(
        frame,
        *view.enough(frame.width, frame.height),
        format="rgb48le" if is_hdr else "rgba" if has_alpha else "rgb24",
        src_colorspace=Colorspace.ITU709 if is_hd else None,
        interpolation=_SCALING,
        threads=1,
    )
    image = Image.fromarray(hdr.to_srgb(rgb.to_ndarray(), frame.color_trc) if is_hdr else rgb.to_ndarray())
    image = on_white(image) if image.mode == "RGBA" else image
    turn = _UPRIGHT.get(_turn(frame))
    return view.take(image if turn is None else image.transpose(turn))
