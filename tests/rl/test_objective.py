import math
from dataclasses import replace

import pytest
import torch

from ernie_kernels import TokenScores
from megatron_ernie.inference.prompt import Prompt
from megatron_ernie.rl.experience import Response, pack
from megatron_ernie.rl.objective import policy_terms
from megatron_ernie.rl.rollout import Group, Rollout
from megatron_ernie.rl.settings import RLSettings

LENGTHS = (3, 6, 1, 5, 4, 2)
ADVANTAGES = (1.2, -0.7, 0.4, 0.9, -1.5, 0.3)
MASTERED = (True, False, True, True, False, False)
ENTROPIES = (0.1, 0.1, 0.8, 0.2, 0.5, 0.1)
DRIFTS = (0.05, -0.3, 0.3, -0.3, 0.3, 0.0)
"""Each response's log-ratio: inside the clip, and outside it on both sides with both signs of advantage."""
SETTINGS = RLSettings(clip=(0.1, 0.2))


def by_response(values):
    return values.split(LENGTHS)


@pytest.fixture
def case():
    """Each token's log-probability now, before the first update, and in the sampler."""
    noise = torch.randn(3, sum(LENGTHS), generator=torch.Generator().manual_seed(0))
    old = -1 - noise[0].abs()
    now = old + 0.01 * noise[1] + torch.tensor(DRIFTS).repeat_interleave(torch.tensor(LENGTHS))
    return now.requires_grad_(), old, old + 0.1 * noise[2]


def ours(now, old, sampled, settings=SETTINGS):
    responses = [
        Response(Rollout(None, Prompt([], [1, 2]), 0, [3] * n, list(range(n)), log_probs.tolist()), gain, mastered)
        for n, log_probs, gain, mastered in zip(LENGTHS, by_response(sampled), ADVANTAGES, MASTERED, strict=True)
    ]
    batch = pack(responses, 12, 1).join()
    trained = batch.weights[0, :, 0] > 0

    def spread(values):
        return torch.full(trained.shape, -7.0).masked_scatter(trained, values)

    entropy = spread(torch.tensor(ENTROPIES).repeat_interleave(torch.tensor(LENGTHS)))
    batch = replace(batch, old_log_probs=spread(old)[None])
    terms = policy_terms(TokenScores(spread(now), entropy), batch, len(LENGTHS), settings, lambda sums: sums)
    return -terms["loss"] / len(LENGTHS)


def transcribed(now, old, sampled, damping):
    total = 0
    for i, (logp, logp_old, logp_sampler) in enumerate(zip(*map(by_response, (now, old, sampled)), strict=True)):
        s_i, a = (logp - logp_old).mean().exp(), ADVANTAGES[i]
        w = 1 - damping if MASTERED[i] and ENTROPIES[i] < 0.3 else 1
        for j in range(len(logp)):
            k = math.exp(logp_old[j] - logp_sampler[j])
            s_ij = s_i.detach() * (logp[j] - logp[j].detach()).exp()
            total += w / len(logp) * (k if 0.5 <= k <= 5 else 0) * min(s_ij * a, s_ij.clamp(0.9, 1.2) * a)
    return total / len(LENGTHS)


def assert_same(actual, expected, now):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, now), torch.autograd.grad(expected, now))


@pytest.mark.parametrize("damping", [0, 0.5])
def test_value_and_gradient_are_the_formulas(case, damping):
    now, old, sampled = case
    sampled[[1, 10]] += torch.tensor([1.0, -2.0])
    settings = RLSettings(clip=SETTINGS.clip, wpsm={"damping": damping})
    assert_same(ours(now, old, sampled, settings), transcribed(now, old, sampled, damping), now)


def test_without_a_mismatch_it_is_gspo(case):
    now, old, _ = case
    ratios = torch.stack([each.mean().exp() for each in by_response(now - old)])
    gains = torch.tensor(ADVANTAGES)
    gspo = torch.minimum(ratios * gains, ratios.clamp(0.9, 1.2) * gains).mean()
    assert_same(ours(now, old, old, RLSettings(clip=SETTINGS.clip, wpsm={"damping": 0})), gspo, now)


def test_a_mismatch_masks_its_token_where_a_mask_on_sequences_would_drop_the_response(case):
    now, old, sampled = case
    sampled[1] += 3
    assert by_response(old - sampled)[0].mean().exp() < 0.5
    (gradient,) = torch.autograd.grad(ours(now, old, sampled), now)
    assert by_response(gradient)[0].ne(0).tolist() == [True, False, True]


def test_advantages_are_standardised_over_the_responses_that_have_a_reward():
    group = Group(0, [Rollout(None, None, 0, reward=reward) for reward in (1, None, 0, 0, 0)])
    assert group.advantages() == pytest.approx([3**0.5, *[-(3**-0.5)] * 3], rel=1e-5)
    assert Group(0, [Rollout(None, None, 0, reward=0.1)] * 3).advantages() == [0, 0, 0]
