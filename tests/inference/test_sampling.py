import math

import numpy as np
import pytest
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.inference.sampling import Draw, sample, sample_bits

PROBABILITIES = torch.tensor([0.15, 0.5, 0.05, 0.3])
COUNT = 4000


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [
        (1, 1, [0.15, 0.5, 0.05, 0.3]),
        (0.5, 1, [0.0225, 0.25, 0.0025, 0.09]),
        (1, 0.81, [0.15, 0.5, 0, 0.3]),
        (0.5, 0.81, [0, 0.25, 0, 0.09]),
        (1, 1e-9, [0, 1, 0, 0]),
        (0, 1, [0, 1, 0, 0]),
        (1e-300, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_their_probability(temperature, top_p, weights, varying):
    draws = [Draw(temperature, top_p, 0, 0)._replace(**{varying: n}) for n in range(COUNT)]
    tokens = torch.tensor([token for token, _ in sample(PROBABILITIES.log().expand(COUNT, 4), draws, 4)])
    expected = torch.tensor(weights) / sum(weights)
    deviation = (expected * (1 - expected) / COUNT).sqrt()
    assert ((tokens.bincount(minlength=4) / COUNT - expected).abs() <= 4 * deviation).all()


def test_unknown_ids_are_never_sampled_but_keep_their_share_of_the_probability():
    draws = [Draw(n % 2, 1 - n % 3 / 4, n, 0) for n in range(100)]
    samples = sample(torch.tensor([0.01, 0.02, 0.97]).log().expand(100, 3), draws, known_ids=2)
    assert dict(samples) == pytest.approx({0: math.log(0.01), 1: math.log(0.02)})


def test_a_diverged_model_is_named():
    with pytest.raises(UserError, match="not finite"):
        sample(torch.tensor([[0, math.nan]]), [Draw(1, 0.5, 0, 0)], 2)
    with pytest.raises(UserError, match="not finite"):
        sample_bits(np.array([[0, math.nan]]), Draw(0, 1, 0, 0))


@pytest.mark.parametrize(
    ("temperature", "top_p", "chances"),
    [
        (1, 1, [0.1, 0.4, 0.75]),
        (0.5, 1, [1 / 82, 16 / 52, 9 / 10]),
        (1, 0.8, [0, 0.4, 0.75]),
        (1, 0.5, [0, 0, 1]),
        (0, 1, [0, 0, 1]),
        (1e-300, 1, [0, 0, 1]),
    ],
)
def test_bits_come_as_often_as_their_probability(temperature, top_p, chances):
    logits = torch.tensor([0.1, 0.4, 0.75]).logit().expand(COUNT // 40, 3).numpy()
    bits = np.concatenate([sample_bits(logits, Draw(temperature, top_p, 0, scale)) for scale in range(40)])
    expected = np.array(chances)
    assert (np.abs(bits.mean(0) - expected) <= 4 * np.sqrt(expected * (1 - expected) / COUNT)).all()
