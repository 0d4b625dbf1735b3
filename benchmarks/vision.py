"""Encoding and decoding images and clips with the vision tokenizer, at a small size and at the default one."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.measure import OURS, Options, Result, race
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer

SMALL = VisionArchitecture(
    stride=4, scales=(1, 2, 4, 6, 8), bits=(8, 16, 32), frames=9, widths=(64,), blocks=2, vit_width=64, vit_layers=1
)


def run(options: Options) -> Iterator[Result]:
    large_count = 64 if options.device.type == "cuda" else 2
    for settings, count in [(VisionArchitecture(), large_count), (SMALL, 64)][: 1 if options.quick else 2]:
        tokenizer = VisionTokenizer(settings).requires_grad_(False).to(options.device)
        for frames in (1, settings.frames):
            yield from _time(tokenizer, count, frames)


def _time(tokenizer: VisionTokenizer, count: int, frames: int) -> Iterator[Result]:
    shape, level = tokenizer.shape, len(tokenizer.shape.bits) - 1
    side = shape.stride * shape.scales[-1]
    items = list(np.random.default_rng(0).integers(0, 256, (count, frames, side, side, 3), np.uint8))
    latent = torch.from_numpy(np.stack(tokenizer.encode(items))[..., shape.latent_channels(level)]).float()
    totals = tokenizer.scales(latent)[-1].total.to(tokenizer.device)
    what, unit = ("images", "images/s") if frames == 1 else (f"clips of {frames} frames", "clips/s")
    for verb, call in (
        ("encode", lambda: tokenizer.encode(items)),
        ("decode", lambda: tokenizer.decode(totals, level)),
    ):
        seconds = race({OURS: call}, tokenizer.device, rounds=3)
        yield Result(f"{verb} {count} {what}, {side} x {side}", seconds, count, unit)
