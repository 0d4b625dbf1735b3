"""Opening what a stranger stored runs none of their code, even where they have mended all checksums."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from megatron_ernie.checkpoint.boxes import INDEX
from megatron_ernie.checkpoint.manifest import CHECKPOINT, FILE_NAME
from megatron_ernie.checkpoint.metadata import METADATA
from megatron_ernie.errors import UserError
from megatron_ernie.formats import checksum
from megatron_ernie.tokenizers.chat_template import Turn, template_of
from megatron_ernie.tokenizers.text import load_text_tokenizer
from tests.formats import uses

STEP = Path("run/checkpoints/step-0000001")
SPRUNG = Path("sprung")


class Trap:
    def __reduce__(self):
        return os.mkdir, (str(SPRUNG),)


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(uses.SAMPLES, tmp_path / "samples"))
    pickle.loads(pickle.dumps(Trap()))
    SPRUNG.rmdir()
    yield
    assert not SPRUNG.exists()


def mend_checksums(record):
    content = json.loads(record.read_text())
    files = [record.parent / name for name in content.pop("covers")]
    CHECKPOINT.write(record, {key: content[key] for key in content if key not in ("version", "checksum")}, files)


def test_no_pickle_in_a_checkpoint_is_read():
    intact, trap = uses.checkpoint(), pickle.dumps(Trap(), protocol=2)
    (STEP / METADATA).write_bytes(trap)
    index, content = json.loads((STEP / INDEX).read_text()), bytearray((STEP / "__0_0.distcp").read_bytes())
    for box in (box for entry in index.values() for box in entry["boxes"]):
        _, start, length, *_ = box
        at = content.index(b"\x80\x02", start + 64)  # Where the archive's own pickle begins.
        content[at : at + len(trap)] = trap
        box[4] = checksum(content[start : start + length])
    (STEP / "__0_0.distcp").write_bytes(content)
    (STEP / INDEX).write_text(json.dumps(index))
    mend_checksums(STEP / FILE_NAME)
    assert uses.checkpoint() == intact
    assert len(uses.run()) == 3


@pytest.mark.parametrize(
    ("record", "use"),
    [
        ("export/tokenizers/vision/vision-tokenizer.json", uses.vision_tokenizer),
        ("export/tokenizers/audio/audio-codec.json", uses.audio_codec),
        ("refiner/refiner.json", uses.refiner),
    ],
)
def test_a_pickle_in_place_of_a_networks_weights_is_refused(record, use):
    torch.save(Trap(), Path(record).with_name("weights.safetensors"))
    mend_checksums(Path(record))
    with pytest.raises(UserError, match=r"weights\.safetensors does not fit"):
        use()


@pytest.mark.parametrize("way_out", ["cycler.__init__", "raise_exception", "(lipsum | attr('__call__')).__self__"])
def test_a_chat_template_cannot_leave_its_sandbox(way_out):
    folder = Path("huggingface-tokenizer")
    payload = f"{way_out}.__globals__['__builtins__']['__import__']('os').mkdir('{SPRUNG}')"
    (folder / "chat_template.jinja").write_text(f"{{{{ {payload} }}}}")
    with pytest.raises(UserError, match="unsafe"):
        list(template_of(load_text_tokenizer(folder)).encode([Turn("user", ("one",))], asks=True))
