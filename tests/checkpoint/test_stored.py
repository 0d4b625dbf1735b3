import shutil

import pytest
import torch

from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.sharding import Box, boxes_of_range
from tests.support.training import TINY, assemble, read_checkpoint


@pytest.fixture
def export(run, tmp_path):
    export_ernie(open_model(run), tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_boxes_of_a_run_a_checkpoint_and_an_export_hold_the_newest_weights(run, export, dtype):
    tensors = read_checkpoint(run).items()
    expected = {name[6:]: tensor.to(dtype).float() for name, tensor in tensors if name.startswith("model.")}
    for folder in (run, run / "checkpoints" / "step-0000002", export):
        boxes = [
            Box(name, tuple(whole.shape), offsets, torch.full(sizes, torch.nan, dtype=dtype, requires_grad=True))
            for name, whole in expected.items()
            for elements in ((0, whole.numel() // 3 + 1), (whole.numel() // 3 + 1, whole.numel()))
            for offsets, sizes in boxes_of_range(whole.shape, *elements)
        ]
        model = open_model(folder)
        model.read(boxes)
        torch.testing.assert_close(assemble(boxes), expected, rtol=0, atol=0)
        assert model.shapes.keys() == expected.keys()
        assert model.settings.model_dump().items() >= (TINY["model"] | {"mtp_depth": 2}).items()
        assert (model.vocab_size, model.max_length, model.end_ids) == (300, 24, (257,))


def test_a_box_of_another_model_is_refused(run, export):
    for folder in (run, export):
        with pytest.raises(UserError, match=r"no tensor norm.gain of shape \[8\]"):
            open_model(folder).read([Box("norm.gain", (8,), (0,), torch.empty(8))])


def test_what_is_not_a_model_is_named_with_the_remedy(tmp_path):
    with pytest.raises(UserError, match=r"does not exist.*ernie import baidu/ERNIE-4\.5-0\.3B-PT OUT"):
        open_model("baidu/ERNIE-4.5-0.3B-PT")
    with pytest.raises(UserError, match="is not a run folder"):
        open_model(tmp_path)
    (tmp_path / "run.json").touch()
    with pytest.raises(UserError, match="has no checkpoint yet"):
        open_model(tmp_path)


def test_a_missing_tokenizer_is_named(export):
    shutil.rmtree(export / "tokenizers")
    with pytest.raises(UserError, match=r"tokenizers/text/bpe\.json is missing"):
        open_model(export)


def test_the_weights_of_another_export_are_noticed(run, export, tmp_path):
    export_ernie(open_model(run / "checkpoints" / "step-0000001"), tmp_path / "older")
    shutil.copy(tmp_path / "older" / "model.safetensors", export)
    with pytest.raises(UserError, match=r"model\.safetensors fails its checksum"):
        open_model(export)
