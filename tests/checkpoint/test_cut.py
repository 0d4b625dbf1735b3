"""A sub-model that is cut out is the whole model run within the same limits."""

import contextlib
import json

import pytest
import torch
import transformers

import megatron_ernie
from megatron_ernie.checkpoint.cut import cut_model, most_used
from megatron_ernie.checkpoint.export import export_ernie, export_huggingface
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.errors import UserError
from megatron_ernie.inference.runner import whole_logits
from megatron_ernie.model.rows import Rows
from megatron_ernie.model.subnet import Subnet
from megatron_ernie.sequence.layout import batch_from_tokens
from tests.support.job import Job
from tests.support.training import read_metrics

TOKENS = torch.randint(300, (2, 21), generator=torch.Generator().manual_seed(0))
CUTS = [(3, None, None), (None, 4, None), (None, None, 1), (2, 3, 2), (1, None, None)]


def within_limits(run, layers, experts, top_k):
    whole = megatron_ernie.load(run)
    use = json.loads((whole.stored.folder / "checkpoint.json").read_text())["expert_use"]
    ranks = torch.tensor(use, dtype=torch.float64).argsort(descending=True, stable=True).argsort()
    subnet = Subnet(layers, ranks < experts if experts else None, top_k)
    rows = Rows(batch_from_tokens(TOKENS), whole.settings, whole.mesh, subnet)
    return whole_logits(whole.backbone, whole.backbone(rows)).unflatten(0, (2, 20))


def weight_bytes(folder):
    """Without the headers, which name each tensor twice."""
    files = [file.read_bytes() for file in folder.glob("*.safetensors")]
    return sum(len(content) - 8 - int.from_bytes(content[:8], "little") for content in files)


@pytest.mark.parametrize("cut", CUTS)
def test_an_exported_sub_model_gives_the_whole_models_logits_within_its_limits(run, tmp_path, cut):
    export_ernie(cut_model(open_model(run), *cut), tmp_path / "cut")
    exported = megatron_ernie.load(tmp_path / "cut")
    limits = dict(zip(("layers", "experts", "experts_per_token"), cut, strict=True))
    assert torch.equal(exported.logits(TOKENS[:, :-1]), megatron_ernie.load(run, **limits).logits(TOKENS[:, :-1]))
    # The masked softmax sums its experts in another order.
    torch.testing.assert_close(exported.logits(TOKENS[:, :-1]), within_limits(run, *cut), rtol=0, atol=2e-6)
    parameters = sum(weight.numel() for weight in exported.backbone.parameters())
    biases = sum(router.bias.numel() for router in exported.backbone.routers().values())
    assert weight_bytes(tmp_path / "cut") == 4 * (parameters + biases)


def test_a_sub_model_loads_in_transformers(run, tmp_path):
    export_huggingface(cut_model(open_model(run), 3, 4, 2), tmp_path / "cut")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "cut")
    torch.testing.assert_close(theirs(TOKENS[:, :-1]).logits, within_limits(run, 3, 4, 2), rtol=1e-4, atol=1e-5)


def test_a_sub_model_trains_on_and_can_be_cut_again(run, tmp_path):
    export_ernie(cut_model(open_model(run), 3, 5, 2), tmp_path / "cut")
    twice, once = cut_model(open_model(tmp_path / "cut"), experts=3), cut_model(open_model(run), 3, 3, 2)
    assert twice.expert_use == once.expert_use
    with contextlib.chdir(tmp_path):
        metrics = read_metrics(Job(tmp_path).train("model={init_from: cut}", "optimizer.lr=1e-2"))
        assert metrics[-1]["valid/loss"] < metrics[1]["valid/loss"]
        assert open_model("run").settings.experts == 5


def test_an_import_keeps_the_experts_with_the_lowest_biases(run, tmp_path):
    export_huggingface(open_model(run), tmp_path / "hf")
    bias = megatron_ernie.load(run).backbone.layers["2"].mlp.router.bias
    kept = most_used(open_model(tmp_path / "hf"), 2, 4)
    assert bias[kept].sort().values.tolist() == bias.sort().values[:4].tolist()


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ((5, None, None), "--layers 5 .* Give 1 to 4"),
        ((None, 2, None), "--experts 2 .* each token takes 3 .* Give 3 to 8"),
        ((None, 2, 3), "--experts 2 .* Give 3 to 8"),
        ((None, None, 4), "--experts-per-token 4 .* Give 1 to 3"),
        ((None, None, 0), "--experts-per-token 0 .* Give 1 to 3"),
    ],
)
def test_an_impossible_cut_is_refused_with_the_range(run, cut, message):
    with pytest.raises(UserError, match=message):
        cut_model(open_model(run), *cut)
