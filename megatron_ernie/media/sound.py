"""Sound as fp32 samples from -1 to 1, in one channel at 16 kHz."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer

from megatron_ernie.errors import DamagedRecordError, UserError
from megatron_ernie.media.container import (
    check_index,
    check_whole,
    frames_from,
    is_mp4,
    opened,
    prepare,
    second_of,
    seconds_of,
)
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.variant import Variation, variation
from megatron_ernie.sequence.shapes import SAMPLE_RATE

CHUNK = 2**14
"""How many samples are handled at a time."""

_SLACK_SECONDS = 0.1
"""Headers may count a codec's padding, so a sound may fall this much short of its header."""
_LEAD_SECONDS = 0.3
"""A lossy decoder that starts in mid-stream takes a few frames to settle."""


def probe_sound(file: MediaFile, container: InputContainer) -> Header:
    stream = _sound_stream(file, container)
    check_index(file, stream)
    declared = seconds_of(stream, stream.duration) or (container.duration or 0) / av.time_base
    kind = container.format.name
    if stream.duration and (is_mp4(container) or kind == "flac" or _is_raw(stream)):
        seconds = declared
    else:
        # Other headers guess from the bit rate, or count the padding. An MP3 that states its delay states its length.
        is_stated = kind.startswith("matroska") or (kind == "mp3" and bool(stream.start_time))
        file.check_seconds(declared if is_stated else 0)
        seconds = 0.0
        for frame in frames_from(stream, 0):
            seconds += frame.samples / frame.sample_rate
            file.check_seconds(seconds)
        if is_stated and len(container.streams) - len(container.streams.video) == 1:
            check_whole(file, seconds, declared, _SLACK_SECONDS)
    file.check_seconds(seconds)
    if not seconds:
        raise DamagedRecordError(f"{file} is empty: it holds no sound. Replace or remove it.")
    return Header("audio", seconds=seconds)


def count_samples(header: Header, variant: int | None = None, most: int | None = None) -> int:
    """The length of what `read_sound` gives for the same arguments. It is at least 1."""
    varied = variation(variant)
    whole = varied.delay + _length(header, varied)
    return whole if most is None else min(whole, most)


def read_sound(file: MediaFile, header: Header, variant: int | None = None, most: int | None = None) -> np.ndarray:
    """fp32 [samples]. A variant has another speed and pitch, another gain, and a little silence before it.

    Of a sound with over `most` samples, only that many are decoded: the first, or for a variant, from anywhere.
    """
    varied, count = variation(variant), count_samples(header, variant, most)
    spare = varied.delay + _length(header, varied) - count
    first = int(varied.start * (spare + 1)) - varied.delay
    sound, done = np.zeros(count, np.float32), min(count, max(0, -first))
    for chunk in _chunks(file, header, varied.rate, max(0, first), count - done):
        sound[done : done + len(chunk)] = chunk
        done += len(chunk)
    if variant is not None:
        sound *= varied.gain
        sound /= max(1.0, sound.max(), -sound.min())
    return sound


def stream_sound(file: MediaFile, header: Header | None = None) -> Iterator[np.ndarray]:
    """What `read_sound` gives for the plain item, in chunks of about a second."""
    if header is None:
        with opened(file) as container:
            header = probe_sound(file, container)
    return _chunks(file, header, SAMPLE_RATE, 0, count_samples(header))


def _length(header: Header, varied: Variation) -> int:
    return max(1, round(header.seconds * varied.rate))


def _sound_stream(file: MediaFile, container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise file.damaged("it holds no sound")
    prepare(file, container.streams.audio[0])
    return container.streams.audio[0]


def _is_raw(stream: av.AudioStream) -> bool:
    return stream.codec_context.name.startswith("pcm")


def _chunks(file: MediaFile, header: Header, rate: int, first: int, count: int) -> Iterator[np.ndarray]:
    """Exactly `count` samples at `rate`, from number `first`."""
    if header.modality != "audio":
        raise UserError(f"{file} is not a sound file. Give one here, such as a .wav, .flac or .mp3.")
    with opened(file) as container:
        stream, start = _sound_stream(file, container), first / rate - _LEAD_SECONDS
        if container.format.name == "wav" and not _is_raw(stream):
            start = 0  # FFmpeg would seek by the header's bit rate, which is often wrong.
        frames = frames_from(stream, start)
        if (head := next(frames, None)) is None:
            raise file.damaged("its sound cannot be decoded")
        position, end = round((second_of(stream, head) or 0) * rate) if start > 0 else 0, first + count
        for chunk in _resampled(chain([head], frames), rate):
            wanted = chunk[max(0, first - position) : end - position]
            if not np.isfinite(wanted).all():
                raise file.damaged("some samples are not numbers")
            if len(wanted):
                yield wanted.clip(-1, 1)
            position += len(chunk)
            if position >= end:
                return
        check_whole(file, position / rate, end / rate, _SLACK_SECONDS)
        yield np.zeros(end - max(position, first), np.float32)


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    """The mean of the channels. FFmpeg's own mix is louder than that, and needs to know where each speaker stands."""
    # Files that were joined change their rate or channels on the way.
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=CHUNK)
        for frame in chain(alike, [None]):
            for block in resampler.resample(frame):
                channels = block.to_ndarray().reshape(block.samples, -1).T
                yield sum(channels[1:], channels[0]) / np.float32(len(channels))
