"""Training the refiner on pairs of a true picture and what the backbone could have made of it."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ernie.errors import UserError
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.model.refiner import Refiner
from megatron_ernie.model.refiner_settings import SAMPLING, RefinerSettings
from megatron_ernie.tokenizers.vision.alone import as_if_alone
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer, from_bytes
from megatron_ernie.training.fitting.job import Item, Job, Step
from megatron_ernie.training.fitting.loop import fit
from megatron_ernie.training.fitting.pool import Files, Pool
from megatron_ernie.training.fitting.vision.losses import psnr

Pair = tuple[np.ndarray, np.ndarray]
"""The true picture and the degraded small one, each uint8 [frames, height, width, 3]."""

LEAST_SIDE = 0.75
"""Of the output's. A smaller file would have to be enlarged itself, and would teach blur."""


def train_refiner(
    settings: RefinerSettings, tokenizer: VisionTokenizer, train: Files, valid: Files, job: Job
) -> Refiner:
    """Train on images and clips, or go on from the checkpoint in the job's folder. The caller saves the result."""
    shape = tokenizer.shape.model_copy(update={"stride": tokenizer.shape.stride * settings.factor})
    train, valid = _large_enough(train, valid, shape.stride * shape.scales[-1], job)
    with job.seeded("refiner"):
        refiner = Refiner(settings)

    def decode(file: MediaFile, header: Header, variant: int | None) -> Pair:
        true = pixels_for(file, header, shape, variant, flip=True)
        return true, degrade(true, settings.factor, tokenizer)

    fit(
        job,
        "training",
        RefinerSettings(**settings.model_dump(exclude=set(SAMPLING))),
        refiner,
        Pool(train, decode, job.seed, settings.variants),
        partial(_losses, refiner),
        (Pool(valid, decode, job.seed), partial(_compare, refiner)),
        facts={"tokenizer weights": tokenizer.fingerprint()},
    )
    return refiner.requires_grad_(False)


def degrade(true: np.ndarray, factor: int, tokenizer: VisionTokenizer) -> np.ndarray:
    """Shrink by `factor` and pass through the series' last tokenizer."""

    def spoil(pictures: Tensor) -> Tensor:
        planes, size = pictures[0].float().movedim(-1, 1), (true.shape[1] // factor, true.shape[2] // factor)
        small = F.interpolate(planes, size, mode="bicubic", antialias=True).movedim(1, -1)[None]
        return _reconstruct(small.round().clamp(0, 255).to(tokenizer.device, torch.uint8), tokenizer).cpu()

    # On one thread, so that a resumed training gets the same pixels whichever loading thread makes them.
    return as_if_alone(spoil, [true], torch.device("cpu"))[0].numpy()


def _reconstruct(small: Tensor, tokenizer: VisionTokenizer) -> Tensor:
    level = len(tokenizer.shape.bits) - 1
    latent = tokenizer.latent(tokenizer.features(from_bytes(small)), level)
    return tokenizer.decode(tokenizer.scales(latent)[-1].total, level)


def _large_enough(train: Files, valid: Files, side: int, job: Job) -> tuple[Files, Files]:
    least = math.ceil(LEAST_SIDE * side)
    kept, kept_valid = (
        [each for each in files if each[1].width * each[1].height >= least**2] for files in (train, valid)
    )
    if not kept:
        raise UserError(
            f"the refiner learns to make {side}x{side} pixels, and data.train has no image or clip of {least}x{least} "
            "or more. Add larger ones, or lower refiner.factor."
        )
    if small := len(train) - len(kept):
        job.display.say(f"{small:,} of {len(train):,} images and clips are left out: they are under {least}x{least}.")
    return kept, kept_valid


def _losses(refiner: Refiner, step: Step[Pair]) -> Iterator[dict[str, Tensor]]:
    for item in step.items:
        item.data = _crop(refiner, item)
    for items in step.by_shape():
        # Squared, because what the first steps of sampling decide matters most, and is hardest.
        time = step.stack(item.random.random((), np.float32) ** 2 for item in items)
        yield {"loss": refiner.loss(*_pictures(refiner, step, items), time)}


def _crop(refiner: Refiner, item: Item[Pair]) -> Pair:
    """On the U-Net's own grid, so that it can learn where the tokenizer's patches meet."""
    settings, (true, small) = refiner.settings, item.data
    limits, grid = (settings.crop_frames, settings.crop, settings.crop), (1, refiner.multiple, refiner.multiple)
    room = np.maximum(np.subtract(small.shape[:3], limits), 0)
    starts = item.random.integers(room // grid + 1) * grid
    factors = np.array([1, settings.factor, settings.factor])
    return true[*map(slice, starts * factors, (starts + limits) * factors)], small[*map(slice, starts, starts + limits)]


def _pictures(refiner: Refiner, step: Step[Pair], items: list[Item[Pair]]) -> tuple[Tensor, Tensor, Tensor]:
    """The true ones, the enlarged ones, and noise."""
    true, small = (step.stack(item.data[part] for item in items) for part in (0, 1))
    noise = step.stack(item.random.standard_normal(item.data[0].shape, np.float32) for item in items)
    return true.float(), refiner.enlarge(small), noise


def _compare(refiner: Refiner, step: Step[Pair]) -> Iterator[dict[str, Tensor]]:
    for item in step.items:  # One by one, since whole clips are far larger than the crops of training.
        true, enlarged, noise = _pictures(refiner, step, [item])
        for name, picture in (("refined", refiner.sample(enlarged, noise).float()), ("bicubic", enlarged.round())):
            yield {f"psnr/{name}": psnr(picture, true), f"sharpness/{name}": sharpness(picture)}
        yield {"sharpness/true": sharpness(true)}


def sharpness(picture: Tensor) -> Tensor:
    """The root mean square of the gradient, in levels a pixel."""
    return (picture.diff(dim=-3).square().mean() + picture.diff(dim=-2).square().mean()).sqrt()
