import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.checkpoint import shards
from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.cli.main import main
from megatron_ernie.errors import UserError
from tests.checkpoint.memory import peak_growth, save_large_llama
from tests.checkpoint.support import (
    MTP,
    TOKENS,
    assert_same_bits,
    edit_json,
    files_tensors,
    logits_of,
    open_in_transformers,
    save_peer,
    save_tokenizer,
    transformers,
)
from tests.support.damage import flip, room_for
from tests.tokenizers.texts import CHINESE


@pytest.fixture
def ernie(monkeypatch, capsys):
    """Runs the command, and returns its exit status and all that it printed."""

    def ernie(*arguments):
        monkeypatch.setattr(sys, "argv", ["ernie", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return ernie


def test_a_trained_model_gives_the_same_logits_and_ids_in_transformers(run, tmp_path, ernie):
    status, printed = ernie("export", run, tmp_path, "--format", "hf")
    assert status == 0
    for named in ("optimizer's state", "MTP depths after the first", "decodes a character outside the vocabulary"):
        assert re.search(f"Left out: .*{named}", printed)
    assert {name for name in files_tensors(tmp_path) if "mtp" in name} == {f"model.{name}.weight" for name in MTP}
    model = open_model(run)
    torch.testing.assert_close(open_in_transformers(tmp_path)(TOKENS).logits, logits_of(model), rtol=0, atol=1e-4)
    text = f"The <|end|> of it . {CHINESE} 😀"
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == model.tokenizer.encode_prompt(text)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [257]
    assert open_model(tmp_path).tokenizer.fingerprint == model.tokenizer.fingerprint


def test_the_import_command_writes_only_json_and_safetensors(tmp_path, ernie):
    expected = save_peer(tmp_path / "source", "llama")(TOKENS).logits
    out = tmp_path / "new" / "import"
    assert ernie("import", tmp_path / "source", out)[0] == 0
    assert {file.suffix for file in out.rglob("*") if file.is_file()} == {".json", ".safetensors"}
    assert json.loads((out / "ernie.json").read_text())["version"] == 1
    assert out.stat().st_mode == (tmp_path / "source").stat().st_mode
    torch.testing.assert_close(logits_of(open_model(out)), expected, rtol=0, atol=1e-4)


def test_small_shards_hold_the_same_model(run, tmp_path, monkeypatch):
    export_huggingface(open_model(run), tmp_path / "one")
    monkeypatch.setattr(shards, "SHARD_BYTES", 30_000)
    export_huggingface(open_model(tmp_path / "one"), tmp_path / "many")
    assert len(list((tmp_path / "many").glob("model-*-of-*.safetensors"))) > 5
    assert_same_bits(*(open_in_transformers(tmp_path / name).state_dict() for name in ("many", "one")))
    assert_same_bits(*(logits_of(open_model(tmp_path / name)) for name in ("many", "one")))


@pytest.mark.parametrize("command", ["import", "export"])
@pytest.mark.parametrize("out", ["taken", "taken/file", "taken/file/below"])
def test_nothing_is_overwritten(tmp_path, ernie, command, out):
    save_peer(tmp_path / "source", "dense")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "file").write_text("mine")
    status, printed = ernie(command, tmp_path / "source", tmp_path / out)
    assert status == 2
    assert f"error: {tmp_path / out} " in printed
    assert [file.read_text() for file in (tmp_path / "taken").iterdir()] == ["mine"]


def test_the_folder_appears_only_when_it_is_whole(run, tmp_path):
    def interrupt(_, done):
        assert not (tmp_path / "out").exists()
        if done > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_ernie(open_model(run), tmp_path / "out", interrupt)
    assert not list(tmp_path.iterdir())


def test_what_takes_the_name_meanwhile_is_left_alone(run, tmp_path):
    def take_name(*_):
        (tmp_path / "out" / "mine").mkdir(parents=True, exist_ok=True)

    with pytest.raises(UserError, match="could not be written"):
        export_ernie(open_model(run), tmp_path / "out", take_name)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]


def test_a_disk_too_small_is_refused_before_writing(run, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="MB are free"):
        export_ernie(open_model(run), tmp_path / "out")


@pytest.mark.parametrize("write", [export_ernie, export_huggingface])
def test_a_disk_that_fills_meanwhile_is_named_and_gets_its_room_back(run, tmp_path, write):
    with pytest.raises(UserError, match="out could not be written: File too large"), room_for(50_000):
        write(open_model(run), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_for_transformers_may_be_edited_and_saved_over_but_its_weights_cannot_rot(run, tmp_path):
    export_huggingface(open_model(run), tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    assert open_model(tmp_path).max_length == 4096
    flip(tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors fails its checksum in the tensor model\."):
        logits_of(open_model(tmp_path))
    open_in_transformers(tmp_path).save_pretrained(tmp_path)
    assert logits_of(open_model(tmp_path)).isfinite().all()


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's record of peak memory")
def test_converting_holds_a_few_tensors_and_not_the_model(tmp_path):
    size = save_large_llama(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    (growth,) = run_ranks(1, peak_growth, tmp_path)
    assert size > 250e6
    assert max(growth) < size / 5
    shutil.rmtree(tmp_path)
