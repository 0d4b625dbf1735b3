"""Documents of every kind, made of random numbers in place of encoded media."""

import numpy as np

from megatron_ernie.data.streaming import compose
from megatron_ernie.sequence.document import Heard, Spoken
from megatron_ernie.sequence.layout import lay_out
from megatron_ernie.sequence.shapes import AudioShape, VisionShape
from tests.support.training import VOCABULARY, tiny_config

VISION = VisionShape(stride=4, scales=(1, 2, 3), bits=(4, 6), cnn_width=5, vit_width=8, frames=13, fps=12)
AUDIO = AudioShape(levels=2, codebook_size=7)
SHAPES = {"vision": VISION, "audio": AUDIO, "frame_window": 1}


def media_config(model=None, train=None, **sections):
    return tiny_config(model=SHAPES | (model or {}), train={"seq_len": 160} | (train or {}), **sections)


def text(random, trained=True, length=None):
    return compose.text(random.integers(2, VOCABULARY, length or random.integers(1, 6)), 0, 1, trained)


def encoded(random, frames=1, grid=(3, 3)):
    return random.standard_normal((frames, *grid, VISION.features + sum(VISION.bits))).astype(np.float16)


def seen(random, frames=1, grid=(3, 3)):
    return compose.seen(encoded(random, frames, grid), VISION, video=frames > 1)


def drawn(random, frames=1, grid=(3, 3), level=0, closed=False, window=1):
    noise = compose.Noise(int(random.integers(2**32)), bit_flips=0.3, hidden_frames=0.3)
    drawing = compose.Drawing(encoded(random, frames, grid), frames > 1, level, closed, noise)
    return compose.drawn([drawing], VISION, window)[0]


def codes(random, frames=4, shape=AUDIO):
    return random.integers(shape.codebook_size, size=(frames, shape.levels))


def documents(random, audio=AUDIO):
    """One of each kind."""
    return {
        "text": [text(random, length=15)],
        "caption": [seen(random, grid=(2, 5)), text(random)],
        "clip caption": [seen(random, frames=5), text(random)],
        "image": [text(random, False), drawn(random, level=1)],
        "video": [text(random, False), drawn(random, frames=3, grid=(2, 3))],
        "transcript": [Heard(codes(random, 5, audio)), text(random)],
        "speech": [text(random, False), Spoken(codes(random, 6, audio), codes(random, 3, audio))],
        "interleaved": [
            *(text(random), drawn(random, frames=3, grid=(2, 2), closed=True), text(random)),
            *(Spoken(codes(random, 2, audio)), seen(random), text(random)),
        ],
    }


def media_batch(config, seed):
    """Six sequences. The second and the last sequence have only text, the third nothing, the fourth no sound."""
    random = np.random.default_rng(seed)
    plans = [
        ["speech", "video", "caption", "text", "image"],
        ["text", "text"],
        [],
        ["image", "clip caption", "image"],
        ["interleaved", "transcript", "speech", "caption"],
        ["text"],
    ]
    sequences = [[documents(random, config.model.audio)[name] for name in plan] for plan in plans]
    return lay_out(sequences, config.train.seq_len, config.model.mtp_depth)
