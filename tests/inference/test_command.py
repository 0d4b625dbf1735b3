"""`ernie generate` as users type it."""

import json
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import megatron_ernie
from megatron_ernie.cli.main import main
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.probe import probe
from megatron_ernie.media.write import save_sound
from tests.checkpoint.support import edit_json, save_peer


@pytest.fixture
def ernie(run_folder, tmp_path, monkeypatch, capsys):
    """The exit status, standard output and standard error of a command."""
    monkeypatch.chdir(tmp_path)

    def ernie(*arguments, model=run_folder):
        monkeypatch.setattr(sys, "argv", ["ernie", "generate", *map(str, [model, "--device", "cpu", *arguments])])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return ernie


def test_standard_output_is_the_continuation_alone(ernie, model):
    expected = model.generate("The", max_tokens=999, temperature=0.7, top_p=0.9, seed=4)
    flags = ["--prompt", "The", "--max-tokens", 999, "--temperature", 0.7, "--top-p", 0.9, "--seed", 4, "--speculate"]
    status, out, error = ernie(*flags)
    assert (status, out) == (0, expected.text + "\n")
    assert "drafts were accepted" in error and "max_length of 64" in error

    assert ernie(*flags, "--out", "text.txt")[:2] == (0, "")
    assert Path("text.txt").read_bytes().decode() == expected.text + "\n"


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "猫\r\n\nThe\nThe"), ("a.jsonl", '{"prompt": "猫"}\n' + '{"prompt": "The"}\n' * 2)]
)
def test_a_file_of_prompts_gives_a_json_line_each(ernie, model, name, content):
    Path(name).write_bytes(content.encode())
    status, out, _ = ernie("--prompts", name, "--max-tokens", 9, "--seed", 5)
    assert status == 0
    assert [json.loads(line) for line in out.split("\n")[:-1]] == [
        {"prompt": text, "text": model.generate(text, max_tokens=9, seed=seed).text, "finish_reason": "max_tokens"}
        for seed, text in enumerate(["猫", "The", "The"], 5)
    ]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "either --prompt TEXT or --prompts FILE"),
        ("--prompt a --to image", "knows only text"),
        ("--prompt a --top-p 2", "top_p is 2"),
        ("--prompt a --out no/such.txt", "no/such.txt"),
        ("--prompts kept.txt --out kept.txt", "would replace the prompts"),
        ("--prompts missing.txt", "missing.txt"),
        ("--prompts bad.jsonl", "bad.jsonl, line 2"),
        ("--prompts long.txt --out kept.txt", "in request 2, the prompt has"),
    ],
)
def test_a_mistake_gives_one_message(ernie, arguments, named):
    for name, text in {"bad.jsonl": '{"prompt": "a"}\n[]', "long.txt": "a\n" + "word " * 99, "kept.txt": "old"}.items():
        Path(name).write_text(text)
    status, out, error = ernie(*arguments.split())
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert named in error
    assert Path("kept.txt").read_text() == "old"


def test_a_file_of_the_model_is_not_replaced(ernie, run_folder):
    before = (run_folder / "run.json").read_bytes()
    assert ernie("--prompt", "a", "--out", run_folder / "run.json")[0] == 2
    assert (run_folder / "run.json").read_bytes() == before


def test_speculation_needs_an_mtp_head(job, ernie):
    folder = job.train("model.mtp_depth=0", "train.steps=1")
    status, _, error = ernie("--prompt", "a", "--speculate", model=folder)
    assert status == 2 and "no MTP head" in error


def test_a_stop_string_may_spell_a_special_token(tmp_path):
    save_peer(tmp_path, "llama")
    edit_json(tmp_path / "generation_config.json", eos_token_id=257)
    edit_json(tmp_path / "config.json", eos_token_id=257)
    model = megatron_ernie.load(tmp_path, device="cpu")
    texts = model.generate_all(
        megatron_ernie.Request("a", seed=seed, temperature=9, max_tokens=90) for seed in range(30)
    )
    seed, ids = next((seed, each.token_ids) for seed, each in enumerate(texts) if 258 in each.token_ids)
    stopped = model.generate("a", seed=seed, temperature=9, max_tokens=90, stop="<turn>")
    assert (stopped.token_ids, stopped.finish_reason) == (ids[: ids.index(258) + 1], "stop")


@pytest.fixture
def ernie_media(ernie, media_folder, files):
    """For the model of all modalities, with its files in the working folder."""
    shutil.copytree(files, ".", dirs_exist_ok=True)
    return lambda arguments: ernie(*arguments.split(), model=media_folder)


def test_inputs_alone_are_described_and_a_long_video_is_named(ernie_media, load_media):
    model = load_media(layers=3, experts=4, experts_per_token=2)
    expected = model.generate(inputs=["clip.mp4", "low.wav"], max_tokens=9)
    cut = "--layers 3 --experts 4 --experts-per-token 2"
    status, out, error = ernie_media(f"--input clip.mp4 --input low.wav --max-tokens 9 {cut}")
    assert (status, out) == (0, expected.text + "\n")
    assert "seconds of clip.mp4 were read" in error


def test_an_image_gets_a_new_name_each_time(ernie_media, media_model):
    names = [ernie_media(f"--prompt a --to image --size 3:2 --guidance 2 --seed {seed}")[1] for seed in range(2)]
    assert names == ["image-1.png\n", "image-2.png\n"]
    for seed, name in enumerate(names):
        with Image.open(name.strip()) as image:
            assert np.array_equal(
                image, media_model.generate("a", to="image", size="3:2", guidance=2, seed=seed).pixels[0]
            )


def test_a_file_of_prompts_gives_numbered_clips(ernie_media):
    Path("prompts.txt").write_text("a\nb\n")
    status, out, _ = ernie_media("--prompts prompts.txt --to video --frames 5 --size 2:1 --out clips")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, [(line["prompt"], line["file"]) for line in lines]) == (
        0,
        [("a", "clips/1.mp4"), ("b", "clips/2.mp4")],
    )
    assert [probe(MediaFile(path)) for path in Path("clips").iterdir()] == [("video", 24, 12, 5, 5 / 8)] * 2


def test_speech_is_saved_and_a_limit_is_named(ernie_media, media_model):
    expected = media_model.generate("a", to="audio", voice="high.wav", max_tokens=1)
    status, out, error = ernie_media("--prompt a --to audio --voice high.wav --max-tokens 1 --out a.wav")
    assert (status, out) == (0, "a.wav\n") and "Stopped at --max-tokens" in error
    with wave.open("a.wav") as sound:
        np.testing.assert_allclose(np.frombuffer(sound.readframes(9999), "<i2") / 2**15, expected.sound, atol=2**-15)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--input wide.png --to image --out link.png", "would replace"),
        ("--prompt a --to audio --voice low.wav --out low.wav", "would replace"),
        ("--prompt a --out wide.png", "--to image"),
        ("--prompt a --to video --out wide.png", ".mp4 or .gif"),
        ("--prompt a --to image --out no/a.png", "no/a.png cannot be written"),
        ("--prompts prompts.txt --to image --out .", "new or empty folder"),
        ("--prompts prompts.txt --to image --input damaged.png", "damaged.png is damaged"),
        ("--input prompts.txt", "prompts.txt is not in a known format"),
        ("--input long.wav", "long.wav lasts 21.0 seconds, and the model's max_length holds 20.4"),
        ("--prompt a --to audio --layers 2", "Give 3 to 4"),
    ],
)
def test_a_mistake_with_media_gives_one_message_and_changes_no_file(ernie_media, arguments, named):
    Path("link.png").symlink_to("wide.png")
    Path("prompts.txt").write_text("a\nb")
    Path("damaged.png").write_bytes(Path("wide.png").read_bytes()[:200])
    save_sound("long.wav", np.zeros(21 * 16_000))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, error = ernie_media(arguments)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert named in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
