"""python -m benchmarks.quality.vision MODEL_OR_TOKENIZER --train SET... --valid SET... [--out DIR]

Measures a vision tokenizer, or a model and its tokenizer, on labelled sets of images or clips. Captions are the labels.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import megatron_ernie
from benchmarks.quality.classifier import Classifier, squared_distances
from benchmarks.quality.pictures import Judge, Pictures, read_pictures, save_sheet
from megatron_ernie.errors import UserError
from megatron_ernie.inference.request import Request
from megatron_ernie.parallel.device import choose_device
from megatron_ernie.sequence.shapes import Modality
from megatron_ernie.tokenizers.scales import add_scale, resize
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.fitting.vision.losses import psnr

WRONG_BITS = 0.1
SHOWN = 12
PROBED_GRID = 4, 4

Figures = Iterator[tuple[str, Any]]


def measure_tokenizer(tokenizer: VisionTokenizer, train: Pictures, valid: Pictures, sheet: Path | None) -> Figures:
    shape, truth = tokenizer.shape, torch.from_numpy(valid.pixels)
    encoded = torch.from_numpy(np.stack(tokenizer.encode(list(valid.pixels))))
    for level, bits in enumerate(shape.bits):
        latent = encoded[..., shape.latent_channels(level)].float()
        scales = tokenizer.scales(latent)
        decoded = [tokenizer.decode(scale.total, level).cpu() for scale in scales]
        yield f"PSNR at {bits} bits, by number of scales", [psnr(each, truth).mean().item() for each in decoded]
        total, generator = torch.zeros_like(latent), torch.Generator().manual_seed(0)
        for number, scale in enumerate(scales):
            rate = WRONG_BITS if number >= len(scales) - 2 else 0
            total = add_scale(total, scale.bits ^ (torch.rand(scale.bits.shape, generator=generator) < rate))
        damaged = psnr(tokenizer.decode(total, level).cpu(), truth).mean().item()
        yield f"PSNR at {bits} bits, with {WRONG_BITS:.0%} of the last two scales' bits wrong", damaged
    probe = Classifier(_pooled_features(tokenizer, train), train.labels)
    yield "accuracy of a kernel probe on the features", probe.accuracy(_pooled_features(tokenizer, valid), valid.labels)
    if valid.modality == "video":
        yield "frame-to-frame change, reconstructed over real", _change(decoded[-1].numpy()) / _change(valid.pixels)
    if sheet:
        save_sheet(sheet, torch.stack([*decoded, truth])[:, :SHOWN, -1].numpy())


def _pooled_features(tokenizer: VisionTokenizer, pictures: Pictures) -> np.ndarray:
    """[items, width]: normalised means over the frames and over blocks of positions."""
    encoded = (tokenizer.encode([item])[0][..., : tokenizer.shape.features] for item in pictures.pixels)
    pooled = torch.stack([resize(torch.from_numpy(each).float().mean(0), PROBED_GRID) for each in encoded])
    return F.normalize(pooled.flatten(1)).numpy()


def measure_model(
    model: Any, train: Pictures, valid: Pictures, seeds: int, guidance: float, sheet: Path | None
) -> Figures:
    longest = max(len(label.encode("utf-16-be")) for label in train.labels) + 1
    named = model.generate_all([Request("", inputs=[file], temperature=0, max_tokens=longest) for file in valid.files])
    right = [each.text.strip() == label for each, label in zip(named, valid.labels, strict=True)]
    yield "named correctly", float(np.mean(right))

    labels, judge = sorted(set(train.labels)), Judge(train)
    drawn = _generate(model, labels, train.modality, seeds, guidance)[:, :, : train.pixels.shape[1]]
    flat = drawn.reshape(-1, *drawn.shape[2:])
    yield "classifier on real validation items", judge.accuracy(valid.pixels, valid.labels)
    yield "classifier on generated items", judge.accuracy(flat, [label for label in labels for _ in range(seeds)])

    # A copy of a training item would have passed through the tokenizer, so the same is done to what it is held against.
    known, unseen = (_reconstruct(model.tokenizers.vision, each.pixels) for each in (train, valid))
    of_one_label = (known[np.array(train.labels) == label] for label in labels)
    yield "distance between seeds", float(np.mean([_spread(each) for each in drawn]))
    yield "distance between reconstructed training items of a label", float(np.mean([*map(_spread, of_one_label)]))
    for name, pixels in (("generated", flat), ("validation", unseen)):
        nearest = _distances(pixels, known).min(1)
        yield f"distance to the nearest training item, least and median: {name}", [nearest.min(), np.median(nearest)]
    if train.modality == "video":
        yield "frame-to-frame change, generated over reconstructed", _change(flat) / _change(unseen)
    if sheet:
        save_sheet(sheet, drawn[:, 0] if train.modality == "video" else drawn[:, :SHOWN, 0])
        twins = known[_distances(drawn[:, 0], known).argmin(1)]
        save_sheet(sheet.with_stem(f"{sheet.stem}-and-nearest"), np.stack([drawn[:, 0, -1], twins[:, -1]]))


def _generate(model: Any, labels: list[str], to: Modality, seeds: int, guidance: float) -> np.ndarray:
    """uint8 [labels, seeds, frames, height, width, 3]. No two items share a seed."""
    prompts = (label for label in labels for _ in range(seeds))
    results = model.generate_all([Request(each, to=to, seed=n, guidance=guidance) for n, each in enumerate(prompts)])
    return np.stack(np.split(np.stack([result.pixels for result in results]), len(labels)))


def _reconstruct(tokenizer: VisionTokenizer, pixels: np.ndarray) -> np.ndarray:
    return np.stack([tokenizer.reconstruct(item)[-1] for item in pixels])


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Root mean square differences, in steps of a byte."""
    return np.sqrt(squared_distances(first, second) / first[0].size)


def _spread(pixels: np.ndarray) -> float:
    """The mean distance between two different items."""
    return float(_distances(pixels, pixels).sum() / max(1, len(pixels) * (len(pixels) - 1)))


def _change(clips: np.ndarray) -> float:
    return float(np.abs(np.diff(clips.astype(np.int16), axis=1)).mean())


def report(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Prints each figure when it is known, and returns all by set."""
    model: Any = None if VisionTokenizer.is_in(options.source) else megatron_ernie.load(options.source)
    tokenizer = model.tokenizers.vision if model else VisionTokenizer.load(options.source, choose_device("auto"))
    if tokenizer is None:
        raise UserError(f"{options.source} was not trained on images or video. Name a model that was.")
    results: dict[str, dict[str, Any]] = {}
    for patterns in zip(options.train, options.valid, strict=True):
        sets = [read_pictures(*each, tokenizer.shape) for each in zip(patterns, ("--train", "--valid"), strict=True)]
        name = Path(patterns[1]).stem
        name += f"-{len(results) + 1}" * (name in results)
        sheets = [options.out and options.out / f"{name}-{kind}.png" for kind in ("scales", "generated")]
        print(f"{name}: {len(sets[0].files):,} training and {len(sets[1].files):,} validation items")
        parts = [measure_tokenizer(tokenizer, sets[0], sets[1], sheets[0])]
        if model:
            parts.append(measure_model(model, sets[0], sets[1], options.seeds, options.guidance, sheets[1]))
        for figure, value in (each for part in parts for each in part):
            results.setdefault(name, {})[figure] = value
            print(f"  {figure:<72}", *(f"{number:6.2f}" for number in np.ravel(value)), flush=True)
    if options.out:
        (options.out / "vision.json").write_text(json.dumps(results, indent=2))
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality.vision", description=__doc__.split("\n\n")[1])
    parser.add_argument("source", type=Path, metavar="MODEL_OR_TOKENIZER")
    parser.add_argument("--train", nargs="+", required=True, metavar="SET", help="shards or folders")
    parser.add_argument("--valid", nargs="+", required=True, metavar="SET", help="one for each training set")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for contact sheets, and the figures as JSON")
    parser.add_argument("--seeds", type=int, default=10, help="items to generate for each label (default: 10)")
    parser.add_argument("--guidance", type=float, default=3.0, help="default: 3")
    options = parser.parse_args(arguments)
    if len(options.train) != len(options.valid) or options.seeds < 2:
        parser.error("give one validation set for each training set, and at least 2 seeds")
    try:
        report(options)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
