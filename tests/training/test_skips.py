"""Steps that are skipped, because they are not finite or because the user says so, and rolling back."""

import math
from pathlib import Path

import pytest
import torch

from benchmarks.ranks import run_ranks
from megatron_ernie.errors import UserError
from megatron_ernie.parallel.world import World
from megatron_ernie.training.step.trainer import Trainer
from tests.support.documents import media_batch, media_config
from tests.support.training import (
    assemble,
    assert_same_run,
    make_trainer,
    read_metrics,
    share_of,
    snapshot,
    train_on_rank,
    train_on_ranks,
)


def poison(trainer, what):
    """Until the returned hook is removed, a value in this rank's last layer is not finite."""

    def spoil(_, inputs):
        hidden = inputs[0]
        if what == "gradient":
            hidden.register_hook(lambda grad: grad * math.inf)
            return None
        return hidden * math.nan, *inputs[1:]

    return [*trainer.model.routers().values()][-1].register_forward_pre_hook(spoil)


def train_with_poison(world, config, steps, what="activation"):
    """The last rank alone is poisoned in `steps`."""
    step = Trainer.step

    def poisoned_step(trainer, batch, number):
        if number not in steps or world.rank < world.size - 1:
            return step(trainer, batch, number)
        with poison(trainer, what):
            return step(trainer, batch, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", poisoned_step)
        return train_on_rank(world, config)


def state_of(trainer):
    return assemble(snapshot(trainer.state(False))), trainer.routers.use.clone(), dict(trainer.balance.running)


@pytest.mark.parametrize("what", ["activation", "gradient"])
@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_a_step_that_is_not_finite_leaves_no_trace(what, precision):
    config = media_config(train={"precision": precision}, schedule={"decay_fraction": 0})
    hit, spared = make_trainer(config), make_trainer(config)
    first, bad, last = (share_of(media_batch(config, seed), hit.mesh) for seed in range(3))
    assert not hit.step(first, 1)["skipped"]
    with poison(hit, what):
        assert hit.step(bad, 2)["skipped"]
    hit.step(last, 3)
    spared.step(first, 1)
    spared.step(last, 2)
    torch.testing.assert_close(state_of(hit), state_of(spared), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["{pp: 2, ep: 2}", "{tp: 2, cp: 2, ep: 4}"])
def test_one_ranks_bad_step_is_skipped_on_all(job, layout):
    assert run_ranks(4, train_with_poison, job.config(f"parallel={layout}"), [2, 3]) == [None] * 4
    assert_same_run(Path("run"), train_on_ranks(job, 4, f"parallel={layout}", "run.dir=told", "train.skip_steps=[2,3]"))


def test_a_skipped_step_is_logged_and_survives_a_resume(job, caplog):
    assert train_with_poison(World(), job.config("train.stop_at=3"), [3]) is None
    assert "step 3 is skipped: its loss is nan" in caplog.text
    assert_same_run(job.train(), job.train("run.dir=told", "train.skip_steps=3"))
    assert read_metrics(Path("run"))[2] == {"step": 3, "skipped": 1, "tokens": 2 * 6 * 24}


def test_too_many_in_a_row_stop_the_run_and_push_out_no_checkpoint(job):
    common = "train.steps=12", "checkpoint.every=1", "checkpoint.keep=2", "train.max_skipped=2"
    message = train_with_poison(World(), job.config(*common), [1, 2, 5, 6, 7])
    assert "diverged at step 5. Step 7 is past train.max_skipped=2" in message
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-0000003", "step-0000004"]
    mended = job.train(*common, "train.skip_steps=[[5,7]]")
    assert_same_run(mended, job.train(*common, "run.dir=told", "train.skip_steps=[1,2,[5,7]]"))


def test_a_rollback_passes_over_the_named_steps_and_gives_the_others_their_data(job, monkeypatch):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda it, batch, n: seen.append((n, batch.tokens)) or step(it, batch, n))
    job.train("run.dir=spiked", "checkpoint.every=2")
    job.train("run.resume_from=spiked/checkpoints/step-0000002", "train.skip_steps=[[4,5]]")
    torch.testing.assert_close(seen[6:], [seen[2], seen[5]])
    assert [line["step"] for line in read_metrics(Path("run")) if "skipped" in line] == [4, 5]


def test_the_past_is_changed_only_in_a_fork(job):
    job.train("train.stop_at=4", "checkpoint.every=2")
    with pytest.raises(UserError, match=r"run has step 4 behind it, at which train\.skip_steps now differs"):
        job.train("train.skip_steps=[[4,5]]")
    with pytest.raises(UserError, match=r"run\.resume_from forks one\. Choose another run\.dir"):
        job.train("run.resume_from=run/checkpoints/step-0000002")
