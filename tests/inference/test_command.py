"""`ernie generate` as users type it."""

import json
import sys
from pathlib import Path

import pytest

import megatron_ernie
from megatron_ernie.cli.main import main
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
