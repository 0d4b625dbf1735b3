"""Synthetic pictures, clips and words with captions, simple enough for a tiny model to learn in minutes."""

import io
import json
import tarfile
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from megatron_ernie.media.write import image_bytes, sound_bytes, video_bytes
from megatron_ernie.sequence.shapes import HOP, SAMPLE_RATE

VERSION = 2
"""Names the shards in the cache, so it changes whenever what is made here does."""

SIDE, FRAMES, FPS = 32, 9, 12
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 220), "yellow": (240, 200, 30)}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}

# The first three formants of a vowel, in hertz. A word glides through its vowels.
_AH, _EE, _OO = (750, 1150, 2500), (280, 2250, 3000), (310, 750, 2300)
WORDS = {"ah": [_AH], "ee": [_EE], "oo": [_OO], "eye": [_AH, _EE], "you": [_EE, _OO], "wow": [_OO, _AH, _OO]}
VOICES = {"bass": (95, 0.94), "tenor": (135, 1.0), "alto": (190, 1.06), "soprano": (265, 1.12)}
"""The pitch in hertz, and the factor by which a shorter throat raises the formants."""

_OVERSAMPLING = 4
_FORMANT_WIDTH = 110

Sample = tuple[str, bytes, dict[str, str]]
"""A suffix, a file's content, and its caption's fields."""


def write_shard(path: Path, samples: Iterator[Sample]) -> None:
    with tarfile.open(path, "w") as tar:
        for number, (suffix, content, fields) in enumerate(samples):
            for ending, data in (suffix, content), (".json", json.dumps(fields).encode()):
                member = tarfile.TarInfo(f"{number:05}{ending}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def images(count: int = 720) -> Iterator[Sample]:
    random = Random(0)
    for colour, shape in islice(cycle(product(COLOURS, SHAPES)), count):
        centre = np.array([random.uniform(0.42, 0.58), random.uniform(0.42, 0.58)])
        picture = _draw(colour, shape, centre, random.uniform(0.28, 0.38))
        yield ".png", image_bytes(picture), {"text": f"a {colour} {shape}"}


def clips(count: int = 240) -> Iterator[Sample]:
    random = Random(1)
    for colour, shape, direction in islice(cycle(product(COLOURS, SHAPES, DIRECTIONS)), count):
        middle = np.array([random.uniform(0.46, 0.54), random.uniform(0.46, 0.54)])
        radius, reach = random.uniform(0.21, 0.26), random.uniform(0.16, 0.2)
        path = middle + np.outer(np.linspace(-reach, reach, FRAMES), DIRECTIONS[direction])
        clip = np.stack([_draw(colour, shape, centre, radius) for centre in path])
        yield ".mp4", video_bytes(clip, FPS), {"text": f"a {colour} {shape} moving {direction}"}


def sounds(count: int = 240) -> Iterator[Sample]:
    random = Random(2)
    for word, voice in islice(cycle(product(WORDS, VOICES)), count):
        yield ".wav", sound_bytes(_say(word, voice, random)), {"text": word, "speaker": voice}


def _draw(colour: str, shape: str, centre: np.ndarray, radius: float) -> np.ndarray:
    """uint8 [SIDE, SIDE, 3]. The centre's x and y and the radius are shares of the side."""
    side = SIDE * _OVERSAMPLING
    image = Image.new("RGB", (side, side), "white")
    pen, fill = ImageDraw.Draw(image), COLOURS[colour]
    (left, top), (right, bottom) = (centre - radius) * side, (centre + radius) * side
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), fill)
    return np.asarray(image.reduce(_OVERSAMPLING))


def _say(word: str, voice: str, random: Random) -> np.ndarray:
    """The harmonics of a slightly falling pitch, each as loud as the formants around it make it."""
    pitch, throat = (value * random.uniform(0.97, 1.03) for value in VOICES[voice])
    length = HOP * random.choice((5, 6, 7))
    moments = np.linspace(0, 1, length // 32)
    pitches = pitch * (1 + random.uniform(0.02, 0.1) * (0.5 - moments))
    turns = np.linspace(0.15, 0.85, len(WORDS[word]))
    formants = throat * np.array([np.interp(moments, turns, track) for track in zip(*WORDS[word], strict=True)])
    harmonics = np.arange(1, 3600 // pitch + 1, dtype=np.float32)[:, None]
    nearness = 1 / (1 + ((harmonics * pitches - formants[:, None]) / _FORMANT_WIDTH) ** 2)
    loudness = (np.tensordot([1, 0.6, 0.2], nearness, 1) + 0.15 / harmonics).astype(np.float32)
    phase = (np.cumsum(pitches.repeat(32)) / SAMPLE_RATE % 1 * 2 * np.pi).astype(np.float32)
    sound = (loudness.repeat(32, axis=1) * np.sin(harmonics * phase)).sum(0)
    sound *= np.interp(np.linspace(0, 1, length), [0, 0.1, 0.8, 1], [0, 1, 1, 0])
    return sound * random.uniform(0.4, 0.7) / np.abs(sound).max()
