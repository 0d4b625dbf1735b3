import json

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.ranks import run_ranks
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import read_pixels
from megatron_ernie.media.probe import probe
from megatron_ernie.media.write import save_image, save_video
from megatron_ernie.model.refiner_settings import RefinerSettings
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.refiner import degrade, train_refiner

TINY = RefinerSettings(
    steps=3, global_batch=3, lr=1e-2, warmup_steps=1, widths=(8, 8), blocks=1, crop=6, crop_frames=3, variants=2
)


def checks(seed, frames=1, height=16, width=16):
    """Black and white squares of four pixels."""
    squares = np.random.default_rng(seed).integers(0, 2, (frames, height // 4, width // 4, 1), np.uint8) * 255
    return squares.repeat(4, 1).repeat(4, 2).repeat(3, 3)


def listed(*paths):
    return [(MediaFile(path), probe(MediaFile(path))) for path in paths]


@pytest.fixture
def files(tmp_path):
    save_image(tmp_path / "square.png", checks(0))
    save_image(tmp_path / "wide.png", checks(1, width=48))
    save_video(tmp_path / "clip.gif", checks(2, frames=5), fps=8)
    return listed(*(tmp_path / name for name in ("square.png", "wide.png", "clip.gif")))


def tokenizer(seed=0):
    torch.manual_seed(seed)
    sizes = VisionArchitecture(stride=2, scales=(1, 4), bits=(4, 8), widths=(8,), blocks=1, vit_width=32, vit_layers=1)
    return VisionTokenizer(sizes).requires_grad_(False).eval()


def train(world, folder, files, settings=TINY, seed=0):
    return train_refiner(settings, tokenizer(seed), files, files, Job(folder, world)).state_dict()


def last_metrics(folder):
    return json.loads((folder / "training/metrics.jsonl").read_text().splitlines()[-1])


def shrunk(frames):
    sides = frames.shape[2] // 2, frames.shape[1] // 2
    return np.stack([Image.fromarray(frame).resize(sides, Image.Resampling.BICUBIC) for frame in frames])


def test_input_is_the_last_tokenizers_reconstruction_of_the_shrunk_picture():
    true = checks(0, frames=5, width=24) // 255 * 128 + 64  # Pillow rounds between its passes; here it need not.
    expected = tokenizer().reconstruct(shrunk(true))[-1].astype(int)
    assert np.median(np.abs(degrade(true, 2, tokenizer()) - expected)) == 0
    assert np.median(np.abs(tokenizer().reconstruct(shrunk(true), level=0)[-1] - expected)) > 0


def test_two_ranks_train_one_ranks_refiner_on_images_and_clips(tmp_path, files):
    ranks = run_ranks(2, train, tmp_path / "two", files)
    torch.testing.assert_close(ranks[1], train(World(), tmp_path / "one", files), rtol=0, atol=1e-4)
    one, two = (last_metrics(tmp_path / name) | {"items_per_s": 0} for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)


def test_sampling_may_change_after_training_but_not_the_tokenizer(tmp_path, files):
    first = train(World(), tmp_path, files)
    again = train(World(), tmp_path, files, TINY.model_copy(update={"temperature": 1.0}))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    with pytest.raises(UserError, match="other tokenizer weights"):
        train(World(), tmp_path, files, seed=1)


def test_files_that_are_smaller_than_the_output_are_not_learned_from(tmp_path, files):
    save_image(tmp_path / "small.png", checks(0, height=8, width=8))
    small = listed(tmp_path / "small.png")
    torch.testing.assert_close(train(World(), tmp_path / "a", small + files), train(World(), tmp_path / "b", files))
    with pytest.raises(UserError, match="no image or clip of 12x12 or more"):
        train(World(), tmp_path / "c", small)


def test_a_run_resumes_with_another_refiner_section(job):
    job.train("train.steps=2", "train.stop_at=1")
    assert len((job.train("train.steps=2", "refiner.factor=4") / "metrics.jsonl").read_text().splitlines()) == 2


@pytest.fixture
def blurring(monkeypatch):
    """Makes a stand-in for a trained tokenizer of that side, which blurs and adds noise."""

    def reconstruct(small, _):
        random, sides = np.random.default_rng(int(small.sum())), small.shape[3:1:-1]
        fewer = np.ceil(np.divide(sides, random.uniform(1, 2))).astype(int).tolist()
        blurred = np.stack([Image.fromarray(frame).resize(fewer).resize(sides) for frame in small[0].numpy()])
        noisy = random.normal(blurred, random.uniform(0, 8))
        return torch.from_numpy(noisy.round().clip(0, 255).astype(np.uint8))[None]

    monkeypatch.setattr("megatron_ernie.training.fitting.refiner._reconstruct", reconstruct)
    sizes = {"stride": 1, "frames": 9, "widths": (8,), "vit_width": 32, "vit_layers": 1}
    return lambda side: VisionTokenizer(VisionArchitecture(scales=(side,), **sizes))


def assert_beats_bicubic(refiner, coarse, truths):
    """Measured apart from the code that validates, against Pillow."""
    errors, energies = [], []
    for true in truths:
        small = degrade(true, 2, coarse)
        bicubic = [Image.fromarray(frame).resize(true.shape[2:0:-1], Image.Resampling.BICUBIC) for frame in small]
        both = np.array([refiner.refine(small), bicubic], float)
        errors.append(10 * np.log10(np.square(both - true).mean((1, 2, 3, 4))))
        energies.append(sum(np.square(np.diff(both, axis=axis)).mean((1, 2, 3, 4)) for axis in (2, 3)))
    (error, bicubic_error), (energy, bicubic_energy) = np.mean(errors, 0), np.mean(energies, 0)
    assert error < bicubic_error - 0.3
    assert energy > 1.2 * bicubic_energy


def test_training_on_crops_learns_to_beat_bicubic(tmp_path, blurring):
    for number in range(16):
        save_image(tmp_path / f"{number}.png", checks(number))
    files = listed(*sorted(tmp_path.glob("*.png")))
    settings = TINY.model_copy(update={"steps": 100, "global_batch": 8, "widths": (16,)})
    refiner = train_refiner(settings, blurring(8), files[2:], files[:2], Job(tmp_path))
    assert_beats_bicubic(refiner, blurring(8), [checks(seed) for seed in range(100, 108)])
    metrics = last_metrics(tmp_path)
    assert metrics["valid/psnr/refined"] > metrics["valid/psnr/bicubic"]
    assert metrics["valid/sharpness/true"] > metrics["valid/sharpness/refined"] > metrics["valid/sharpness/bicubic"]


@pytest.mark.large
def test_real_pictures_come_closer_and_sharper_than_bicubic(tmp_path, sample_data, blurring):
    def read(split, name):
        files = (record.parts[0] for record in read_records(sample_data / split / f"{name}.tar"))
        return [(file, probe(file)) for file in files]

    settings = RefinerSettings(
        steps=600, global_batch=8, lr=3e-3, widths=(32,), blocks=3, crop=24, crop_frames=3, variants=4
    )
    refiner = train_refiner(
        settings, blurring(32), read("train", "grocery") + read("train", "clips"), [], Job(tmp_path)
    )
    for name in ("grocery", "clips"):
        assert_beats_bicubic(
            refiner, blurring(32), [read_pixels(*each, (64, 64), each[1].frames, 12) for each in read("valid", name)]
        )
