import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.media.probe import probe
from megatron_ernie.media.write import save_image, save_video
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.vision.layers import inflation_taps
from megatron_ernie.tokenizers.vision.settings import VisionTokenizerSettings
from megatron_ernie.training.fitting.checkpoints import FITTING
from megatron_ernie.training.fitting.job import Job
from megatron_ernie.training.fitting.vision.losses import Objective, move
from megatron_ernie.training.fitting.vision.teacher import Dinov2
from megatron_ernie.training.fitting.vision.train import balance_sources, train_vision

TINY = {
    "stride": 4, "scales": (1, 2, 4), "bits": (4, 16), "frames": 5, "fps": 10, "widths": (16,), "blocks": 1,
    "vit_width": 32, "vit_layers": 1, "steps": 4, "video_steps": 4, "global_batch": 5, "warmup_steps": 2,
    "checkpoint_every": 2, "gan_share": 0.75, "teacher": None, "teacher_size": 16,
}  # fmt: skip


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Coloured blocks: images of two aspect ratios, a clip, and a long video."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)

    def blocks(*shape):
        return random.integers(0, 256, (*shape, 3), np.uint8).repeat(8, -2).repeat(8, -3)

    for number in range(6):
        save_image(folder / f"{number}.png", blocks(2, 4 if number == 0 else 2))
    for frames in (5, 20):
        save_video(folder / f"{frames}.mp4", blocks(frames, 2, 2), 10)
    return [(MediaFile(path), probe(MediaFile(path))) for path in sorted(folder.iterdir())]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("teacher")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    return str(folder)


def train(world, folder, files, changes, precision="fp32"):
    return train_vision(
        VisionTokenizerSettings(**TINY | changes), files, files, Job(folder, world, precision=precision)
    )


def metrics(folder, phases=("images", "video")):
    lines = [
        json.loads(line) for phase in phases for line in (folder / phase / "metrics.jsonl").read_text().splitlines()
    ]
    return [{name: value for name, value in line.items() if name != "items_per_s"} for line in lines]


def test_it_learns_to_reconstruct_and_to_agree_with_the_teacher(tmp_path, files, teacher):
    images = [entry for entry in files if entry[1].modality == "image"][1:]
    tokenizer = train(
        World(), tmp_path, images, {"steps": 150, "lr": 0.01, "teacher": teacher, "checkpoint_every": 999}
    )
    first, *_, last = metrics(tmp_path, ["images"])
    pictures = [pixels_for(*entry, tokenizer.shape) for entry in images]
    errors = [np.square(tokenizer.reconstruct(each)[-1] - each.astype(float)).mean() for each in pictures]
    assert last["valid/psnr/16"] == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))), abs=0.3)
    assert np.mean(errors) < 0.25 * np.var(pictures)
    assert last["teacher"] < 0.3 * first["teacher"]
    assert not (tmp_path / "video").exists()


def test_only_the_video_phase_moves_the_inflated_taps_and_the_discriminator_joins_late(tmp_path, files):
    tokenizer = train(World(), tmp_path, files, {})
    before = safetensors.torch.load(FITTING.read(max(tmp_path.glob("images/*.checkpoint"))).payload)
    taps = [tensor for name, tensor in before.items() if name.endswith((".past", ".motion"))]
    assert taps and not any(each.any() for each in taps)
    assert all(each.any() for each in inflation_taps(tokenizer))
    assert ["discriminator" in line for line in metrics(tmp_path)] == [False] * 2 + [True] * 6


def test_the_discriminator_pushes_equally_hard_however_sure_it_is():
    torch.manual_seed(0)
    objective = Objective(VisionTokenizerSettings(**TINY), None)
    real, fake = torch.randn(2, 1, 8, 8, 3), torch.randn(2, 1, 8, 8, 3, requires_grad=True)
    for _ in range(2):
        (push,) = torch.autograd.grad(objective.contest(real, fake)["adversarial"].sum(), fake)
        (pull,) = torch.autograd.grad((fake - real).abs().flatten(1).mean(1).sum(), fake)
        torch.testing.assert_close(push.flatten(1).norm(dim=1), pull.flatten(1).norm(dim=1))
        assert objective.discriminator(fake - push).mean() > objective.discriminator(fake).mean()
        objective.discriminator[-1].weight.data *= 1000


def test_clips_alone_are_enough(tmp_path, files):
    train(World(), tmp_path, [entry for entry in files if entry[1].modality == "video"], {"gan_weight": 0})
    assert [line["step"] for line in metrics(tmp_path) if "discriminator" not in line] == [1, 2, 3, 4] * 2


@pytest.mark.parametrize(("steps_done", "precision"), [(3, "bf16"), (4, "fp32"), (7, "fp32")])
def test_resuming_is_exact(tmp_path, files, teacher, monkeypatch, steps_done, precision):
    whole, losses, calls = (
        train(World(), tmp_path / "whole", files, {"teacher": teacher}, precision),
        Objective.losses,
        [],
    )

    def killed_once(*arguments, **keywords):
        calls.append(None)
        if len(calls) == steps_done + 1:
            raise KeyboardInterrupt
        return losses(*arguments, **keywords)

    monkeypatch.setattr(Objective, "losses", killed_once)
    with pytest.raises(KeyboardInterrupt):
        train(World(), tmp_path / "cut", files, {"teacher": teacher}, precision)
    assert train(World(), tmp_path / "cut", files, {"teacher": teacher}, precision).fingerprint() == whole.fingerprint()
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")
    assert len(calls) == 9 + steps_done % 2


def train_at_two_batch_sizes(world, folder, files):
    """On three ranks: uneven shares, and a rank with no item. The entropy, which spans the ranks, weighs heavily."""
    changes = [{"global_batch": size, "entropy_weight": 1, "lr": 1e-5} for size in (5, 2)]
    return [train(world, folder / str(each["global_batch"]), files, each).fingerprint() for each in changes]


def test_three_ranks_give_one_rank_s_losses_and_gradient_norms(tmp_path, files):
    train_at_two_batch_sizes(World(), tmp_path / "one", files)
    ranks = run_ranks(3, train_at_two_batch_sizes, tmp_path / "three", files)
    assert ranks[0] == ranks[1] == ranks[2]
    for size in ("5", "2"):
        three, one = (metrics(tmp_path / name / size) for name in ("three", "one"))
        torch.testing.assert_close(three, one, rtol=1e-4, atol=1e-6)


def test_a_picture_and_the_teacher_s_map_of_it_move_alike():
    small = torch.arange(2 * 100).view(2, 1, 10, 10, 1)
    moves = torch.tensor([[1.0, 0.0, 1.0], [0.0, -1.0, -1.0]])
    padded = np.pad(small[:, 0, :, :, 0], [(0, 0), (1, 1), (1, 1)], "reflect")
    moved = move(small, moves)
    assert np.array_equal(moved[:, 0, :, :, 0], [padded[0, 2:, 1:-1], padded[1, 1:-1, :-2][:, ::-1]])
    large = move(small.repeat_interleave(3, 2).repeat_interleave(3, 3), moves)
    assert torch.equal(large[:, :, 4:-3:3, 4:-3:3], moved[:, :, 1:-1, 1:-1])


def test_a_small_set_is_not_drowned_by_a_large_one():
    def shard(name, count):
        return [(MediaFile(Path(name), number, 1, f"{number}.png"), Header("image")) for number in range(count)]

    files = shard("large.tar", 10_000) + shard("small.tar", 100)
    for enough, expected in ((10**6, [10_000, 1000]), (1000, [1000, 100])):
        assert list(Counter(file.path for file, _ in balance_sources(files, enough)).values()) == expected


def test_no_pictures_is_a_user_s_mistake(tmp_path):
    with pytest.raises(UserError, match=r"data\.train holds no files"):
        train(World(), tmp_path, [], {})


def test_a_teacher_that_cannot_serve_is_explained(tmp_path, teacher, monkeypatch):
    with pytest.raises(UserError, match="cannot be read"):
        Dinov2(str(tmp_path), 16, Job(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="is a bert model"):
        Dinov2(str(tmp_path), 16, Job(tmp_path))
    shutil.copy(Path(teacher, "config.json"), tmp_path)
    with pytest.raises(UserError, match="has no weights"):
        Dinov2(str(tmp_path), 16, Job(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(Path(teacher, "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot be read"):
        Dinov2(str(tmp_path), 16, Job(tmp_path)).load()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"megatron-ernie\[transformers\]', or set it to null"):
        Dinov2(teacher, 16, Job(tmp_path)).load()


def test_a_finished_training_checks_its_teacher_without_running_it(tmp_path, files, teacher, monkeypatch):
    changes = {"teacher": str(shutil.copytree(teacher, tmp_path / "teacher")), "steps": 1, "video_steps": 1}
    first = train(World(), tmp_path, files, changes)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert train(World(), tmp_path, files, changes).fingerprint() == first.fingerprint()
    weights = tmp_path / "teacher/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    with pytest.raises(UserError, match="other teacher weights"):
        train(World(), tmp_path, files, changes)
