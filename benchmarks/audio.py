"""The codec's encoding and decoding, as multiples of real time. Their speed does not depend on the weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.measure import OURS, Options, Result, race
from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture

CODECS = {"default": AudioArchitecture(), "small": AudioArchitecture(codebook_size=128, width=192, layers=2)}
SOUNDS = {"a minute": (1, 60), "a second": (1, 1), "32 clips of a second": (32, 1)}
"""How many, and the seconds of each."""


def _decode(codec: AudioCodec, items: list[np.ndarray]) -> list[np.ndarray]:
    return [codec.decode(codes) for codes in items]


def run(options: Options) -> Iterator[Result]:
    random = np.random.default_rng(0)
    codecs = {f"{OURS}, {name} codec": AudioCodec(each).eval().to(options.device) for name, each in CODECS.items()}
    for case, (count, seconds) in list(SOUNDS.items())[: 1 if options.quick else None]:
        sounds = list(random.standard_normal((count, seconds * SAMPLE_RATE), np.float32) / 10)
        encoders = {name: partial(codec.encode, sounds) for name, codec in codecs.items()}
        decoders = {name: partial(_decode, codec, codec.encode(sounds)) for name, codec in codecs.items()}
        for action, contenders in {"encode": encoders, "decode": decoders}.items():
            yield Result(f"{action} {case}", race(contenders, options.device, rounds=3), count * seconds, "x real time")
