import json
import sys

import numpy as np
import pytest
import torch

from benchmarks.quality.listening import pitch
from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.media.file import Header, MediaFile
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import read_sound
from megatron_ernie.media.write import save_sound
from megatron_ernie.parallel.world import World
from megatron_ernie.tokenizers.audio.settings import AudioCodecSettings
from megatron_ernie.training.fitting.audio import train as audio
from megatron_ernie.training.fitting.audio.crops import ByLength, read_crop
from megatron_ernie.training.fitting.audio.losses import CodecTraining
from megatron_ernie.training.fitting.audio.teacher import Whisper
from megatron_ernie.training.fitting.job import Job
from tests.support.sounds import noise, vowel

TINY = {"levels": 2, "codebook_size": 8, "code_width": 4, "width": 16, "layers": 1, "phase_iterations": 1}
TINY |= {"steps": 6, "global_batch": 4, "warmup_steps": 2, "checkpoint_every": 2, "valid_every": 3, "crop_frames": 3}
TINY |= {"variants": 2, "teacher": None, "waveform_share": 0.5}


def recordings(folder, sounds):
    files = [MediaFile(folder / f"{number}.wav") for number in range(len(sounds))]
    for file, sound in zip(files, sounds, strict=True):
        save_sound(file.path, sound)
    return [(file, probe(file)) for file in files]


@pytest.fixture
def files(tmp_path):
    """With one that is cropped, silence, and one shorter than a frame."""
    return recordings(tmp_path, [vowel(120, 0.2), vowel(220, 0.1), noise(12_000), np.zeros(2000, "f4"), noise(50)])


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A tiny Whisper with random weights."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    transformers.WhisperModel(transformers.WhisperConfig(d_model=8, init_std=0.3, **halves)).save_pretrained(folder)
    return str(folder)


def train(world, folder, files, changes, precision="fp32"):
    job = Job(folder, world, precision=precision)
    return audio.train_audio(AudioCodecSettings(**TINY | changes), files, files, job)


def metrics(folder):
    lines = map(json.loads, (folder / "codec/metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in line.items() if name != "items_per_s"} for line in lines]


def test_a_codec_learns_to_keep_the_pitch_and_each_level_helps(tmp_path):
    pitches = (100, 140, 200, 280)
    sounds = [vowel(hertz, 0.24, formant) for hertz in pitches for formant in (400, 1200)]
    changes = {"steps": 700, "global_batch": 8, "width": 32, "lr": 5e-3, "waveform_share": 0.02, "valid_every": 700}
    changes |= {"codebook_size": 32, "phase_iterations": 16, "variants": 8, "checkpoint_every": 700}
    codec = train(World(), tmp_path, recordings(tmp_path, sounds), changes)
    last = metrics(tmp_path)[-1]
    assert last["valid/spectral_error/2"] < 0.97 * last["valid/spectral_error/1"]
    heard = [pitch(codec.decode(codes)) for codes in codec.encode(sounds)]
    assert np.abs(heard - 12 * np.log2(np.repeat(pitches, 2))).mean() < 2  # Semitones. One pitch for all misses by 6.


def test_validation_counts_the_codes_that_encoding_gives(tmp_path, files):
    short = files[:2] + files[3:]
    codec = train(World(), tmp_path, short, {"global_batch": 3, "codebook_size": 16})
    codes = np.concatenate(codec.encode([read_sound(*each) for each in short]))
    last = metrics(tmp_path)[-1]
    assert [last[f"valid/codebook_use/{level}"] for level in (1, 2)] == [len(set(each)) / 16 for each in codes.T]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resuming_is_exact(tmp_path, files, teacher, precision, monkeypatch):
    whole, losses = train(World(), tmp_path / "whole", files, {"teacher": teacher}, precision), CodecTraining.losses

    def until_the_last_step(self, step, discriminators):
        if step.number == 6:
            raise KeyboardInterrupt
        return losses(self, step, discriminators)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CodecTraining, "losses", until_the_last_step)
        train(World(), tmp_path / "cut", files, {"teacher": teacher}, precision)
    assert train(World(), tmp_path / "cut", files, {"teacher": teacher}, precision).fingerprint() == whole.fingerprint()
    assert metrics(tmp_path / "cut") == metrics(tmp_path / "whole")
    assert {"teacher", "mel", "gan", "discriminator"} < set(metrics(tmp_path / "whole")[-1])
    monkeypatch.setitem(sys.modules, "transformers", None)  # Once finished, it does not run the teacher.
    assert train(World(), tmp_path / "cut", files, {"teacher": teacher}, precision).fingerprint() == whole.fingerprint()


def train_at_two_batch_sizes(world, folder, files):
    sizes = (5, 2)  # On three ranks: uneven shares, and a rank with no item.
    return [train(world, folder / str(size), files, {"global_batch": size}).state_dict() for size in sizes]


def test_three_ranks_give_one_rank_s_codec(tmp_path, files):
    alone = train_at_two_batch_sizes(World(), tmp_path / "one", files)
    ranks = run_ranks(3, train_at_two_batch_sizes, tmp_path / "three", files)
    torch.testing.assert_close(ranks[1:], ranks[:1] * 2, rtol=0, atol=0)
    torch.testing.assert_close(ranks[0], alone, rtol=0, atol=1e-4)
    for size in ("5", "2"):
        torch.testing.assert_close(
            *(metrics(tmp_path / each / size) for each in ("three", "one")), rtol=1e-3, atol=1e-5
        )


def test_a_teacher_that_hears_batches_teaches_the_same(tmp_path, files, teacher, monkeypatch):
    train(World(), tmp_path / "cached", files, {"teacher": teacher})
    monkeypatch.setattr(audio, "CACHE_BYTES", 0)
    train(World(), tmp_path / "batches", files, {"teacher": teacher})
    torch.testing.assert_close(metrics(tmp_path / "batches"), metrics(tmp_path / "cached"), rtol=1e-3, atol=1e-5)


def test_the_teacher_is_whisper_s_encoder_with_a_shorter_context_pooled_by_four(tmp_path, teacher):
    import transformers

    sound, model = noise(3 * 1280), transformers.WhisperModel.from_pretrained(teacher)
    short = transformers.WhisperModel(transformers.WhisperConfig.from_pretrained(teacher, max_source_positions=12))
    weights = model.encoder.state_dict()
    short.encoder.load_state_dict(weights | {"embed_positions.weight": weights["embed_positions.weight"][:12]})
    mel = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16_000, max_length=3840, return_tensors="pt")
    expected = torch.nn.functional.avg_pool1d(short.eval().encoder(mel.input_features).last_hidden_state.mT, 4).mT
    whisper = Whisper(teacher, 3, Job(tmp_path))
    whisper.load()
    torch.testing.assert_close(whisper.hear([sound]), expected.half())


def test_a_teacher_that_cannot_be_had_is_explained(tmp_path, files, teacher, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match=r"tokenizers\.audio\.teacher=.* is a bert model"):
        train(World(), tmp_path, files, {"teacher": str(tmp_path)})
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"needs transformers.*megatron-ernie\[transformers\].*null"):
        train(World(), tmp_path, files, {"teacher": teacher})


def test_recordings_are_drawn_by_their_length_and_cropped_anywhere(tmp_path):
    listed = ByLength([("word", Header("audio", seconds=0.1)), ("hour", Header("audio", seconds=3600))], frames=25)
    assert [name for name, _ in listed] == ["word"] + ["hour"] * 1800
    [half_silent] = recordings(tmp_path, [np.append(np.zeros(32_000, "f4"), vowel(150, 2))])
    crops = [read_crop(*half_silent, variant, frames=2) for variant in range(20)]
    assert all(crop.sound.shape == (2560,) and crop.present.all() for crop in crops)
    assert 4 < sum(crop.sound.any() for crop in crops) < 16


@pytest.mark.gpu
def test_a_gpu_takes_the_cpu_s_first_step(tmp_path, files, teacher):
    settings = AudioCodecSettings(**TINY | {"teacher": teacher, "waveform_share": 1})
    for name in ("cpu", "cuda"):
        audio.train_audio(settings, files, files, Job(tmp_path / name, device=torch.device(name)))
    torch.testing.assert_close(metrics(tmp_path / "cuda")[0], metrics(tmp_path / "cpu")[0], rtol=0.02, atol=1e-3)
