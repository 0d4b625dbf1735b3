"""Writes images, video and sound, to files or to bytes. The name's suffix chooses the format."""

import io
import os
import threading
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from megatron_ernie.errors import UserError
from megatron_ernie.files import sync
from megatron_ernie.sequence.shapes import SAMPLE_RATE, Modality

WRITTEN: dict[Modality, tuple[str, ...]] = {
    "image": (".png", ".jpg", ".jpeg", ".webp"),
    "video": (".mp4", ".gif"),
    "audio": (".wav", ".flac", ".mp3"),
}
_SOUND_CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame"}
_BT601 = 6
# With its macroblock tree, x264 gave other bytes each time on a processor with AVX-512.
_X264 = {"crf": "14", "x264-params": "mbtree=0:cpu-independent=1"}
_EXACT = {"fflags": "+bitexact"}


def save_image(path: Path | str, pixels: np.ndarray) -> None:
    """`pixels` is uint8 [height, width, 3], or a clip of one frame."""
    _save(Path(path), image_bytes(pixels, check_suffix(path, "image")))


def save_video(path: Path | str, pixels: np.ndarray, fps: float) -> None:
    """`pixels` is uint8 [frames, height, width, 3]."""
    _save(Path(path), video_bytes(pixels, fps, check_suffix(path, "video")))


def save_sound(path: Path | str, sound: np.ndarray) -> None:
    """`sound` is [samples] at 16 kHz. What lies outside -1 to 1 is clipped."""
    _save(Path(path), sound_bytes(sound, check_suffix(path, "audio")))


def check_suffix(path: Path | str, modality: Modality) -> str:
    """The suffix of a name that `modality` can be saved under. Call it before the work of making what is saved."""
    suffix = "." + Path(path).name.rpartition(".")[2].lower()
    if suffix not in WRITTEN[modality] or "." not in Path(path).name:
        *others, last = WRITTEN[modality]
        raise UserError(f"Cannot save {modality} as {path}. Give a name that ends in {', '.join(others)} or {last}.")
    return suffix


def image_bytes(pixels: np.ndarray, suffix: str = ".png") -> bytes:
    suffix, output = check_suffix(suffix, "image"), io.BytesIO()
    (picture,) = _clip(pixels)
    Image.fromarray(picture).save(output, Image.registered_extensions()[suffix], quality=95, subsampling=0)
    return output.getvalue()


def video_bytes(pixels: np.ndarray, fps: float, suffix: str = ".mp4") -> bytes:
    return (_gif if check_suffix(suffix, "video") == ".gif" else _mp4)(_clip(pixels), fps)


def sound_bytes(sound: np.ndarray, suffix: str = ".wav") -> bytes:
    suffix, output = check_suffix(suffix, "audio"), io.BytesIO()
    if sound.ndim != 1 or not len(sound) or not np.isfinite(sound).all():
        raise ValueError(f"A sound is at least one finite sample in one dimension; this has shape {sound.shape}.")
    samples = np.rint(sound.astype(np.float32) * 32768).clip(-32768, 32767).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    with av.open(output, "w", suffix[1:], container_options=_EXACT) as container:
        stream = container.add_stream(_SOUND_CODECS[suffix], SAMPLE_RATE, layout="mono", bit_rate=64_000)
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return output.getvalue()


def _clip(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4) or pixels.shape[-1] != 3 or not pixels.size:
        raise ValueError(f"Pixels are uint8 [frames, height, width, 3], not {pixels.dtype} {list(pixels.shape)}.")
    return np.ascontiguousarray(pixels.reshape(-1, *pixels.shape[-3:]))


def _gif(clip: np.ndarray, fps: float) -> bytes:
    # A GIF counts hundredths. Rounding the moments, not the delays, keeps the error from adding up.
    delays = np.diff(np.rint(np.arange(len(clip) + 1) * 100 / fps)).clip(min=2) * 10
    first, *rest = map(Image.fromarray, clip)
    output = io.BytesIO()
    first.save(output, "GIF", save_all=True, append_images=rest, duration=delays.astype(int).tolist(), loop=0)
    return output.getvalue()


def _mp4(clip: np.ndarray, fps: float) -> bytes:
    (_, height, width, _), output = clip.shape, io.BytesIO()
    with av.open(output, "w", "mp4", container_options=_EXACT) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), _X264)
        # Every player takes 4:2:0, but it has no odd sizes.
        layout = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream.width, stream.height, stream.pix_fmt = width, height, layout
        codec = stream.codec_context
        codec.colorspace, codec.color_range, codec.thread_count = _BT601, ColorRange.MPEG, 1
        for number, picture in enumerate(clip):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(
                format=layout, dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG, threads=1
            )
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return output.getvalue()


def _save(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{os.getpid()}-{threading.get_ident()}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
