import pytest
import torch

import megatron_ernie
from benchmarks.ranks import run_ranks
from megatron_ernie.rl.experience import pack
from megatron_ernie.rl.learner import Update
from tests.support.media_model import export_media_model, write_media
from tests.support.rl import forced_experts, train_on_rank
from tests.support.training import assemble, read_checkpoint, read_metrics, relative_error


def test_the_gradient_is_that_of_each_response_alone(rl_job, text_model):
    """Packed, at a temperature, and without the responses that have no advantage."""
    with rl_job.open(
        "rl.temperature=0.7", "rl.wpsm.damping=0", "rl.group=2", "train.global_batch=6", "optimizer.clip=null"
    ) as run:
        (responses,), _ = run.coach.next_step()
        assert {bool(each.advantage) for each in responses} == {True, False}
        run.learner.step([responses], 1)
        ours = assemble(run.trainer.optimizer.boxes("grad"))
    model = megatron_ernie.load(text_model, device="cpu")
    model.backbone.requires_grad_()
    for rollout, advantage, _ in responses:
        ids = torch.tensor([rollout.prompt.ids + rollout.ids])
        log_probs = (model.logits.__wrapped__(model, ids[:, :-1]) / 0.7).log_softmax(2).gather(2, ids[:, 1:, None])
        (-advantage * log_probs[0, -len(rollout.ids) :].mean() / len(responses)).backward()
    expected = {name: weight.grad for name, weight in model.backbone.named_parameters() if not name.startswith("mtp")}
    assert not {name: error for name in expected if (error := relative_error(ours[name], expected[name])) > 1e-4}


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [(1, ()), (1, ("memory.recompute=full",)), (2, ("parallel.ep=2", "memory.recompute=full"))],
)
def test_the_trainer_uses_the_samplers_experts_and_its_routers_learn(rl_job, ranks, overrides):
    config = rl_job.config(*overrides)
    results = run_ranks(ranks, forced_experts, config) if ranks > 1 else [forced_experts(None, config)]
    passes = 2 if overrides else 1
    for name, sampled in results[0].sampled.items():
        used = sorted(row for result in results for row in result.used[name])
        assert used == sorted(sampled * passes)
    assert all(result.routers_learned and result.biases_stayed for result in results)


@pytest.mark.parametrize("replay", [True, False])
def test_in_fp8_the_sampler_follows_the_trainers_weights(rl_job, replay):
    lines = read_metrics(rl_job.train("train.precision=fp8", "optimizer.lr=0.03", f"rl.replay={replay}"))
    assert max(line["log_prob_gap"] for line in lines) < (0.02 if replay else 0.05)


def test_old_log_probabilities_are_the_samplers_and_later_updates_clip(rl_job):
    with rl_job.open("rl.updates=2", "rl.temperature=0.8", "optimizer.lr=0.01") as run:
        shares, _ = run.coach.next_step()
        batch = run.learner.with_log_probs(pack(shares[1], 40, 1))
        torch.testing.assert_close(batch.old_log_probs, batch.sampled_log_probs, rtol=0, atol=1e-4)
        assert run.learner.accumulate(Update(batch, len(shares[1])))["clipped"] == 0
        metrics = run.learner.step(shares, 1)
    assert metrics["clipped"] > 0
    assert metrics["log_prob_gap"] < 1e-4


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(4, "{tp: 2, cp: 2, ep: 2}"), pytest.param(8, "{pp: 2, vp: 2, cp: 2, ep: 4}", marks=pytest.mark.large)],
)
def test_a_layout_that_splits_responses_gives_one_ranks_run(rl_job, ranks, layout):
    """Ratios away from 1, and WPSM's threshold among the responses' entropies, make the sums over a response count."""
    common = "rl.updates=2", "rl.clip=[0.02, 0.02]", "rl.wpsm={accuracy: 0, entropy: 5.7}", "train.steps=2"
    common += "checkpoint.every=1", "data.valid=tasks.jsonl"
    run_ranks(ranks, train_on_rank, config := rl_job.config(*common, f"parallel={layout}"))
    expected = rl_job.train(*common, "run.dir=alone")
    for line, reference in zip(read_metrics(config.run.dir), read_metrics(expected), strict=True):
        assert line == pytest.approx(reference, rel=1e-4, abs=1e-5)
    assert min(max(line[name] for line in read_metrics(expected)) for name in ("clipped", "damped")) > 0
    ours, theirs = read_checkpoint(config.run.dir), read_checkpoint(expected)
    assert max(relative_error(ours[name], theirs[name]) for name in ours) < 1e-4


def test_the_trainer_reads_several_turns_as_the_sampler_did(rl_job):
    with rl_job.open("rl.environment=mine.py:echo", "rl.turn_end=e", "rl.group=32", "rl.max_tokens=30") as run:
        (responses,), _ = run.coach.next_step()
        longer = [each for each in responses if each.rollout.turns > 1]
        assert longer
        assert all(f"e {each.rollout.query.task.answer} " in each.rollout.text for each in longer)
        metrics = run.learner.step([longer], 1)
    assert metrics["trained_tokens"] > 0
    assert metrics["log_prob_gap"] < 1e-4


def test_prompts_may_hold_images_and_sound(rl_job, tmp_path):
    write_media(tmp_path)
    inputs = [["wide.png"], ["low.wav"], ["high.wav", "wide.png"]]
    rl_job.write({"prompt": "a", "answer": "1", "inputs": each} for each in inputs)
    with rl_job.open(f"model.init_from={export_media_model(tmp_path / 'media')}") as run:
        shares, _ = run.coach.next_step()
        metrics = run.learner.step(shares, 1)
        grads = assemble(run.trainer.optimizer.boxes("grad"))
    assert metrics["log_prob_gap"] < 1e-4
    for kind in ("vision", "audio"):
        assert any(grad.any() for name, grad in grads.items() if name.startswith(f"inputs.{kind}"))
