"""Generating images, clips and speech, from the prompt to pixels or samples, on random weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.generate import shape_for, untrained
from benchmarks.measure import OURS, Options, Result, race
from benchmarks.train import HEADLINE
from megatron_ernie.inference.model import Model
from megatron_ernie.inference.request import Generation, Request
from megatron_ernie.sequence.shapes import SAMPLE_RATE
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer

SMALL_VISION = VisionArchitecture(
    stride=4, scales=(1, 2, 4, 6, 8), bits=(16,), frames=9, widths=(64,), vit_width=64, vit_layers=2
)
SMALL_AUDIO = AudioArchitecture(width=192, layers=2)
CASES = (
    (Request("a red shoe", to="image"), 16),
    (Request("a red shoe", to="video"), 4),
    (Request("a red shoe", to="audio", max_tokens=25), 16),
)
"""Each runs alone, and then so many at once."""


def run(options: Options) -> Iterator[Result]:
    model = four_modalities(options.device)
    for request, many in CASES:
        for count in (1, many * (4 if options.device.type == "cuda" else 1)):
            call = partial(model.generate_all, [replace(request, seed=seed) for seed in range(count)])
            case, work, unit = _describe(call())
            seconds = race({OURS: call}, options.device, rounds=3)
            yield Result(f"{case}, {count} at once", seconds, work, unit)


def four_modalities(device: torch.device) -> Model:
    """On a GPU, the paper's small model and tokenizers of the default sizes."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        vision = VisionTokenizer(VisionArchitecture() if on_gpu else SMALL_VISION)
        audio = AudioCodec(AudioArchitecture() if on_gpu else SMALL_AUDIO)
    media = {"vision": vision.eval().to(device), "audio": audio.eval().to(device)}
    return untrained(shape_for(device, HEADLINE), "bf16" if on_gpu else "fp32", device, 4096, **media)


def _describe(results: list[Generation]) -> tuple[str, float, str]:
    if (pixels := results[0].pixels) is None:
        seconds = sum(len(each.sound) for each in results if each.sound is not None) / SAMPLE_RATE
        return f"speech of {seconds / len(results):.1f} seconds", seconds, "x real time"
    frames, height, width, _ = pixels.shape
    if frames == 1:
        return f"guided images of {width}x{height}", len(results), "images/s"
    return f"guided clips of {frames} frames of {width}x{height}", len(results), "clips/s"
