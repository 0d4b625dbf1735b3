import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.quality import vision
from benchmarks.quality.classifier import Classifier
from benchmarks.quality.pictures import read_pictures
from megatron_ernie.data.reading import synthetic
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer


@pytest.fixture
def tokenizer():
    torch.manual_seed(0)
    sizes = {"stride": 4, "scales": (1, 4), "bits": (8,), "frames": 5, "widths": (8,), "vit_width": 32, "vit_layers": 1}
    return VisionTokenizer(VisionArchitecture(**sizes))


def test_the_classifier_learns_what_no_line_separates():
    points = np.random.default_rng(0).normal(size=(400, 2))
    labels = ["same" if x * y > 0 else "other" for x, y in points]
    assert Classifier(points[:200], labels[:200]).accuracy(points[200:], labels[200:]) > 0.9


def test_a_tokenizer_gets_figures_and_a_sheet(tmp_path, tokenizer):
    tokenizer.save(tmp_path / "tokenizer")
    synthetic.write_shard(shard := tmp_path / "clips.tar", synthetic.clips(4))
    vision.main([str(tmp_path / "tokenizer"), "--train", str(shard), "--valid", str(shard), "--out", str(tmp_path)])
    clips = read_pictures(str(shard), "--train", tokenizer.shape).pixels
    errors = np.array([np.square(tokenizer.reconstruct(clip)[-1] - clip.astype(float)).mean() for clip in clips])
    reported = json.loads((tmp_path / "vision.json").read_text())["clips"]["PSNR at 8 bits, by number of scales"]
    assert reported[-1] == pytest.approx(np.mean(10 * np.log10(255**2 / errors)), abs=0.01)
    assert (tmp_path / "clips-scales.png").is_file()


def test_a_model_that_repeats_its_training_images_is_found_out(tmp_path, tokenizer, monkeypatch):
    samples = list(synthetic.images(48))
    for name, part in (("train", samples[:36]), ("valid", samples[36:])):
        synthetic.write_shard(tmp_path / f"{name}.tar", iter(part))
    train, valid = (read_pictures(str(tmp_path / f"{name}.tar"), name, tokenizer.shape) for name in ("train", "valid"))
    monkeypatch.setattr(tokenizer, "reconstruct", lambda pixels: pixels[None])

    def answer(request):
        copy = train.pixels[train.labels.index(request.prompt)] if request.prompt else None
        return SimpleNamespace(text="a red circle", pixels=copy)

    model = SimpleNamespace(
        tokenizers=SimpleNamespace(vision=tokenizer), generate_all=lambda many: [*map(answer, many)]
    )
    figures = dict(vision.measure_model(model, train, valid, seeds=2, guidance=3.0, sheet=tmp_path / "sheet.png"))
    assert figures["named correctly"] == pytest.approx(1 / 12)
    assert figures["classifier on generated items"] == 1
    assert figures["distance between seeds"] == 0
    assert figures["distance to the nearest training item, least and median: generated"] == [0, 0]
    assert figures["distance to the nearest training item, least and median: validation"][0] > 0
