"""Training the audio codec."""

from functools import partial

from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.sequence.shapes import HOP
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioCodecSettings
from megatron_ernie.training.fitting.audio.crops import ByLength, Crop, count_crops, read_crop
from megatron_ernie.training.fitting.audio.discriminator import Discriminators
from megatron_ernie.training.fitting.audio.losses import CodecTraining, Distillation, Validation
from megatron_ernie.training.fitting.audio.teacher import Whisper
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.loop import fit
from megatron_ernie.training.fitting.pool import Files, Pool

CACHE_BYTES = 2**30
TEACHER_EXAMPLES = 128
"""How many crops give the teacher's mean."""


def train_audio(settings: AudioCodecSettings, train: Files, valid: Files, job: Job) -> AudioCodec:
    """Called again with the same `job.folder`, this goes on from the last checkpoint."""
    with job.world.together(), job.seeded("codec"):
        codec = AudioCodec(settings)
        discriminators = Discriminators(settings.width // 2, settings.layers) if settings.gan_weight else None
        teacher = Whisper(settings.teacher, settings.crop_frames, job) if settings.teacher else None
        distillation = Distillation(teacher, settings.code_width) if teacher else None
    training = CodecTraining(settings, codec, distillation)
    pool, held_out = _training_pool(settings, train, teacher, job.seed), _validation_pool(valid, settings.crop_frames)

    def prepare(saved_steps: int) -> None:
        if teacher:
            teacher.load()
        if distillation and not saved_steps:
            samples = range(min(TEACHER_EXAMPLES, len(pool) * settings.variants))
            distillation.calibrate([pool[sample] for sample in samples])

    fit(
        job,
        "codec",
        settings,
        training,
        pool,
        partial(training.losses, discriminators=discriminators),
        validation=(held_out, Validation(codec, min(len(held_out), settings.valid_items))),
        discriminator=discriminators,
        facts={"teacher weights": teacher.fingerprint} if teacher else {},
        prepare=prepare,
    )
    return codec.requires_grad_(False)


def _training_pool(settings: AudioCodecSettings, recordings: Files, teacher: Whisper | None, seed: int) -> Pool[Crop]:
    frames = settings.crop_frames
    files = ByLength(recordings, frames)
    # The teacher costs more than the codec. Where all crops fit in the cache it hears each once, and otherwise batches.
    all_fit = teacher and len(files) * settings.variants * frames * (4 * HOP + 4 + 2 * teacher.width) <= CACHE_BYTES

    def read(file: MediaFile, header: Header, variant: int | None) -> Crop:
        crop = read_crop(file, header, variant, frames)
        return crop._replace(heard=teacher.hear([crop.sound])[0].cpu().numpy()) if teacher and all_fit else crop

    return Pool(files, read, seed, settings.variants, CACHE_BYTES)


def _validation_pool(recordings: Files, frames: int) -> Pool[Crop]:
    def read(file: MediaFile, header: Header, variant: int | None) -> Crop:
        # Only a variant reaches beyond the beginning of a long recording.
        return read_crop(file, header, variant if count_crops(header, frames) > 1 else None, frames)

    return Pool(ByLength(recordings, frames), read, variants=1)
