"""Training on from a stored model."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.ranks import run_ranks
from megatron_ernie.checkpoint.export import export_ernie
from megatron_ernie.checkpoint.huggingface import fetch_model
from megatron_ernie.checkpoint.stored import open_model
from megatron_ernie.config import read_config
from megatron_ernie.data.corpus import Corpus
from megatron_ernie.errors import UserError
from megatron_ernie.training.settings import Config
from tests.checkpoint.support import KINDS, save_peer, transformers
from tests.support.training import read_checkpoint, read_metrics, train_on_rank

EXAMPLES = Path(__file__).parents[3] / "examples"


def peers_first_loss(peer, config):
    """transformers' loss on the run's first batch, one document at a time."""
    corpus = Corpus(config.data).index(open_model(config.run.dir).tokenizers)
    batch = corpus.train_stream(config.train.seq_len, 0, config.run.seed).batch(range(config.train.global_batch))
    starts = (batch.positions[..., 0].flatten() == 0).nonzero()[1:, 0]
    with torch.no_grad():
        logits = torch.cat([peer(piece[None]).logits[0] for piece in batch.tokens.flatten().tensor_split(starts)])
    return F.cross_entropy(logits, batch.targets.flatten()).item()


def test_the_21b_example_trains_a_shrunken_copy_on_eight_ranks(job, monkeypatch):
    shrunken = {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 8, "moe_num_shared_experts": 2}
    monkeypatch.setitem(KINDS, "moe", ("ernie4_5_moe", shrunken))
    peer = save_peer(Path("download"), "moe")
    export_ernie(open_model("download"), Path("models/ernie-21b"))
    small = "data.train=corpus.jsonl", "train.seq_len=32", "train.global_batch=8", "train.valid_sequences=8"
    config = read_config(Config, EXAMPLES / "continue-21b.yaml", [*small, "run.device=cpu", "train.stop_at=2"])
    assert run_ranks(8, train_on_rank, config) == [None] * 8
    first, _ = read_metrics(config.run.dir)
    assert first["loss/text"] == pytest.approx(peers_first_loss(peer, config), rel=2e-3)
    assert "loss/mtp" in first
    trained = open_model(config.run.dir)
    assert (trained.settings, trained.vocab_size, trained.max_length) == (open_model("download").settings, 264, 96)


def test_a_run_starts_from_the_weights_and_later_needs_them_no_more(job):
    before = read_checkpoint(job.train("run.dir=base"))
    overrides = "model={init_from: base, mtp_depth: 2}", "optimizer.lr=1e-12", "train.bias_speed=0"
    job.train(*overrides, "train.stop_at=1")
    shutil.rmtree("base")
    after = read_checkpoint(job.train(*overrides))
    weights = [name for name in before if name.startswith("model.")]
    torch.testing.assert_close([after[name] for name in weights], [before[name] for name in weights], rtol=0, atol=1e-7)
    assert after["model.mtp.1.projection"].std().item() == pytest.approx(0.1, rel=0.1)
    assert [line["step"] for line in read_metrics(Path("run"))] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.init_from=base", "model.layers=2"], r"model\.layers=2, but .* has 4\. .*'model=\{init_from: base\}'"),
        (["model.init_from=nowhere"], "the model nowhere does not exist"),
    ],
)
def test_a_model_that_does_not_fit_the_config_is_refused(job, overrides, message):
    job.train("run.dir=base", "train.steps=1")
    with pytest.raises(UserError, match=message):
        job.train(*overrides)


@pytest.mark.large
def test_smollm2_trains_on_under_tp3_and_pp(job):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the Hugging Face hub is out of reach")
    export_ernie(open_model(fetch_model(name)), Path("smol"))
    common = "model={init_from: smol}", "tokenizers=null", "train.steps=4", "train.global_batch=4", "optimizer.lr=1e-4"
    config = job.config(*common, "parallel={tp: 3, pp: 2}")
    assert run_ranks(6, train_on_rank, config, timeout=900) == [None] * 6
    lines = read_metrics(config.run.dir)
    assert lines[0]["loss"] == pytest.approx(peers_first_loss(peer, config), abs=1e-4)
    assert lines[3]["valid/loss"] < lines[1]["valid/loss"]
    for line, alone in zip(lines, read_metrics(job.train(*common, "run.dir=alone")), strict=True):
        assert line == pytest.approx(alone, rel=1e-4)
    shutil.rmtree(Path.cwd())
