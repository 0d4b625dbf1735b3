"""Media files with known content, written with Pillow, PyAV and `wave` directly and not with our own writers."""

import io
import tarfile
import wave
from fractions import Fraction

import av
import numpy as np

from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import read_pixels
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import read_sound

CORNERS = np.array([[[200, 30, 40], [30, 180, 60]], [[40, 60, 210], [230, 220, 50]]], np.uint8)


def quarters(height=32, width=48):
    """A picture that every turn and mirror changes."""
    return CORNERS.repeat(height // 2, 0).repeat(width // 2, 1)


def corners(picture):
    height, width, _ = picture.shape
    return picture[height // 4 :: height // 2, width // 4 :: width // 2].astype(int)


def tone(seconds, rate=16_000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def pixels(path, frames=1, fps=10, grid=None, **options):
    file = MediaFile(path)
    header = probe(file)
    return read_pixels(file, header, grid or (header.height, header.width), frames, fps, **options)


def sound(path, *arguments, **options):
    file = MediaFile(path)
    return read_sound(file, probe(file), *arguments, **options)


def write_video(path, frames, codec="libx264", fps=25, ticks=None, options=None, muxer=None, prepare=None):
    """`frames` are RGB arrays or PyAV's frames, and `ticks` their times in units of 1 / `fps`."""
    frames = [av.VideoFrame.from_ndarray(each, "rgb24") if isinstance(each, np.ndarray) else each for each in frames]
    with av.open(path, "w", container_options=muxer) as container:
        stream = container.add_stream(codec, fps, options)
        stream.width, stream.height, stream.thread_count = frames[0].width, frames[0].height, 1
        stream.pix_fmt = "yuv420p" if frames[0].format.name == "rgb24" else frames[0].format.name
        if prepare:
            prepare(stream)
        for tick, frame in zip(ticks or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = tick, Fraction(1, fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_wav(path, channels, rate=16_000):
    """`channels` is [samples] or [channels, samples]."""
    channels = np.atleast_2d(channels)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(channels.T * 32768).astype("<i2").tobytes())
    return path


def write_sound(path, samples, codec, rate, layout="stereo", muxer=None, options=None):
    planes = np.tile(samples.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(path, "w", container_options=muxer) as container:
        stream = container.add_stream(codec, rate, {"strict": "-2", "b": "128k", **(options or {})}, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def write_tar(path, members, mode="w"):
    """`members` maps names to bytes or text."""
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def cut(path, share=0.6):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * share)])
    return path
