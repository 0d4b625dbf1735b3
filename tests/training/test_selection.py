"""Freezing weights, and learning rates by name."""

import pytest
import torch

from megatron_ernie.errors import UserError
from tests.support.parity import assert_matches_one_rank
from tests.support.training import assemble, make_trainer, random_batch, read_checkpoint, read_metrics, tiny_config

FROZEN = ["embedding", "layers.[01]", "layers.*.mlp.experts.down", "layers.3.mlp.router"]


def changes(config):
    """How far one step moves each weight and bias, and the step's gradients."""
    trainer = make_trainer(config)
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.step(random_batch(config, 0), 1)
    moved = {name: tensor - before[name] for name, tensor in trainer.model.state_dict().items()}
    return moved, assemble(trainer.optimizer.boxes("grad"))


def test_frozen_weights_stay_and_the_others_get_the_same_gradients():
    _, all_grads = changes(tiny_config(optimizer={"clip": None}))
    moved, grads = changes(tiny_config(optimizer={"clip": None}, train={"freeze": FROZEN}))
    prefixes = ("embedding", "layers.0.", "layers.1.", "layers.3.mlp.router.")
    frozen = {name for name in moved if name.startswith(prefixes) or name.endswith("experts.down")}
    assert {name for name, change in moved.items() if not change.any()} == frozen
    torch.testing.assert_close(grads, {name: grad for name, grad in all_grads.items() if name not in frozen})


def test_freezing_whole_stages_matches_one_rank():
    assert_matches_one_rank(tiny_config(train={"freeze": FROZEN}, parallel={"pp": 2, "tp": 2, "ep": 2}), 4)


def test_a_weight_moves_by_the_factor_of_the_first_pattern_that_it_matches():
    plain, _ = changes(tiny_config())
    scaled, _ = changes(tiny_config(optimizer={"lr_factors": {"layers.2.attention": 3, "layers.*": 0.5}}))
    for name, factor in {"embedding": 1, "layers.2.attention.query": 3, "layers.2.attention_norm.gain": 0.5}.items():
        torch.testing.assert_close(scaled[name], factor * plain[name], rtol=1e-3, atol=3e-7)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"train": {"freeze": "layers.9"}}, "train.freeze: layers.9 matches no weight"),
        ({"optimizer": {"lr_factors": {"embeding": 2}}}, "optimizer.lr_factors: embeding matches no weight"),
        ({"optimizer": {"lr_factors": {"layers": 1, "layers.1": 2}}}, "layers.1 matches no weight, or none first"),
        ({"train": {"freeze": "*"}}, "nothing to train"),
    ],
)
def test_a_pattern_that_cannot_be_meant_is_refused(sections, message):
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_config(**sections))


def test_a_frozen_run_resumes_and_a_fork_may_thaw_it(job):
    common = "train.freeze=embedding", "train.precision=bf16"
    first = read_checkpoint(job.train("train.stop_at=2", *common))
    assert read_metrics(job.train(*common)) == read_metrics(job.train("run.dir=unbroken", *common))
    last = read_checkpoint(job.config().run.dir)
    assert torch.equal(last["model.embedding"], first["model.embedding"])
    assert "optimizer.embedding.exp_avg" not in last
    thawed = read_checkpoint(job.train("run.dir=fork", "run.resume_from=run", "train.steps=7"))
    assert not torch.equal(thawed["model.embedding"], first["model.embedding"])
