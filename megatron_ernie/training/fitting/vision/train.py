"""Training the vision tokenizer: on images, and then, inflated, on clips and images."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.sequence.shapes import TIME_STRIDE, VisionShape
from megatron_ernie.tokenizers.vision.layers import inflation_taps
from megatron_ernie.tokenizers.vision.settings import VisionTokenizerSettings
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.fitting.job import Job, Step
from megatron_ernie.training.fitting.loop import fit
from megatron_ernie.training.fitting.pool import File, Files, Pool
from megatron_ernie.training.fitting.vision.losses import Objective, Terms
from megatron_ernie.training.fitting.vision.teacher import Dinov2

DISCRIMINATOR_RATE = 0.25
"""As a share of the tokenizer's."""
MOST_REPEATS = 16
CLIPS_OF_A_LONG_VIDEO = 256


def train_vision(settings: VisionTokenizerSettings, train: Files, valid: Files, job: Job) -> VisionTokenizer:
    """Frozen, on the job's device. Called again, it goes on from the checkpoints in the job's folder."""
    shape = settings.shape
    files = balance_sources(train, enough=(settings.steps + settings.video_steps) * settings.global_batch)
    has_clips = any(header.modality == "video" and shape.clip_frames(header.seconds) > 1 for _, header in files)
    video_steps = settings.video_steps if has_clips else 0
    with job.world.together():
        teacher = Dinov2(settings.teacher, settings.teacher_size, job) if settings.teacher else None
    with job.seeded("vision tokenizer"):
        objective = Objective(settings, teacher)
    pools = _pool(files, shape, job.seed, varied=True), _pool(valid, shape, job.seed, varied=False)
    calm_steps = round((1 - settings.gan_share) * (settings.steps + video_steps)) if settings.gan_weight else math.inf

    # The two phases share one schedule, so the rate decays only in the last.
    first = settings.model_copy(update={"decay_fraction": 0.0}) if video_steps else settings
    _run_phase(job, first, objective, pools, calm_steps, inflated=False)
    if video_steps:
        decay = min(1.0, settings.decay_fraction * (settings.steps + video_steps) / video_steps)
        second = settings.model_copy(update={"steps": video_steps, "decay_fraction": decay})
        _run_phase(job, second, objective, pools, calm_steps - settings.steps, inflated=True)
    return objective.tokenizer.requires_grad_(False)


def balance_sources(files: Files, enough: int) -> list[File]:
    """The files of small shards and folders are repeated, so that each counts by about the root of its size.

    Of very many files, an even sample of at least `enough` is taken.
    """
    sources = defaultdict(list)
    for index in range(0, len(files), max(1, len(files) // enough)):
        file, header = files[index]
        sources[file.path if file.member else file.path.parent, header.modality].append((file, header))
    largest = max(map(len, sources.values()), default=0)
    repeated = (source * min(MOST_REPEATS, round(math.sqrt(largest / len(source)))) for source in sources.values())
    return [entry for source in repeated for entry in source]


def _pool(files: Files, shape: VisionShape, seed: int, varied: bool) -> Pool[np.ndarray]:
    """Each step shifts and mirrors its pictures itself. So only long videos have variants, to reach all their parts."""

    def is_long(header: Header) -> bool:
        return header.modality == "video" and header.seconds * shape.fps >= 2 * shape.frames

    def decode(file: MediaFile, header: Header, variant: int | None) -> np.ndarray:
        return pixels_for(file, header, shape, variant if is_long(header) else None)

    has_variants = varied and any(is_long(header) for _, header in files)
    return Pool(files, decode, seed, CLIPS_OF_A_LONG_VIDEO if has_variants else 0)


def _run_phase(
    job: Job,
    settings: VisionTokenizerSettings,
    objective: Objective,
    pools: tuple[Pool[np.ndarray], Pool[np.ndarray]],
    calm_steps: float,
    inflated: bool,
) -> None:
    """The discriminator joins after `calm_steps`."""

    def losses(step: Step[np.ndarray]) -> Iterator[Terms]:
        return objective.losses(step if inflated else _as_images(step), adversarial=step.number > calm_steps)

    def measure(step: Step[np.ndarray]) -> Iterator[Terms]:
        return objective.psnr(step if inflated else _as_images(step))

    for taps in (*inflation_taps(objective.student), *inflation_taps(objective.discriminator)):
        taps.requires_grad_(inflated)
    teacher = objective.teacher
    fit(
        job,
        "video" if inflated else "images",
        settings,
        objective.student,
        pools[0],
        losses,
        validation=(pools[1], measure),
        discriminator=objective.discriminator,
        discriminator_lr=DISCRIMINATOR_RATE * settings.lr,
        facts={"teacher weights": teacher.fingerprint} if teacher else {},
        prepare=lambda _: teacher.load() if teacher else None,
    )


def _as_images(step: Step[np.ndarray]) -> Step[np.ndarray]:
    """Cuts each clip of `step` down to one frame, of those that the teacher also sees of whole clips."""
    for number, item in enumerate(step.items):
        if len(item.data) > 1:
            frames = item.data[::TIME_STRIDE]
            step.items[number] = replace(item, data=frames[item.random.integers(len(frames)), None])
    return step
