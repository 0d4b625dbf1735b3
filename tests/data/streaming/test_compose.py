import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.data.streaming import compose
from megatron_ernie.data.streaming.compose import Drawing, Noise
from megatron_ernie.sequence.shapes import VisionShape

SHAPE = VisionShape(stride=4, scales=(1, 2, 4, 8), bits=(8, 16), cnn_width=3, vit_width=2, frames=9, fps=8)
ROWS = 1 + 4 + 16 + 64


def encoded(frames, seed=0):
    return np.random.default_rng(seed).normal(size=(frames, 8, 8, 29)).astype(np.float16)


def plain_rows(latent):
    """One frame [bits, 8, 8], with torch's own resizing."""
    total, inputs, bits = torch.zeros_like(latent)[None], [], []
    for side in SHAPE.scales:
        inputs.append(F.interpolate(total, side, mode="area"))
        bits.append(F.interpolate(latent - total, side, mode="area") > 0)
        total = total + F.interpolate((2.0 * bits[-1] - 1) / len(latent) ** 0.5, 8, mode="bilinear")
    blocks = [*inputs, total], [*bits, torch.zeros_like(bits[-1])]
    return [torch.cat([block[0].flatten(1).T for block in kind]).numpy() for kind in blocks]


@pytest.mark.parametrize("closed", [False, True])
def test_each_scale_reads_the_sum_of_the_earlier_ones_and_predicts_what_they_left(closed):
    clip = encoded(3)
    others = [Drawing(encoded(1, 1), False, level) for level in (0, 1)]
    *_, part = compose.drawn([*others, Drawing(clip, True, 1, closed)], SHAPE, window=2)
    frames = [plain_rows(frame) for frame in torch.from_numpy(clip[..., 13:]).float().permute(0, 3, 1, 2)]
    inputs, bits = (np.concatenate(kind)[: None if closed else -64] for kind in zip(*frames, strict=True))
    np.testing.assert_allclose(part.inputs, inputs, atol=1e-5)
    np.testing.assert_array_equal(part.bits, bits)
    assert (part.length, part.hidden, part.window) == (len(inputs), frozenset(), 2)


def test_flips_damage_the_history_and_later_targets_correct_it():
    picture = encoded(1)
    parts = compose.drawn([Drawing(picture, False, 1, True, Noise(seed, 0.3)) for seed in range(300)], SHAPE, 4)
    # The second scale's input is the first scale's bits, as they entered the sum.
    assert np.mean([(part.inputs[1] > 0) != part.bits[0] for part in parts]) == pytest.approx(0.15, abs=0.03)
    for part in parts:
        left = picture[0, ..., 13:].reshape(64, 16) - part.inputs[ROWS - 64 : ROWS]
        np.testing.assert_array_equal(part.bits[ROWS - 64 : ROWS], left > 0)


def test_frames_are_hidden_at_their_chance():
    parts = compose.drawn([Drawing(encoded(3), True, noise=Noise(seed, 0, 0.2)) for seed in range(300)], SHAPE, 4)
    assert np.mean([len(part.hidden) for part in parts]) / 3 == pytest.approx(0.2, abs=0.04)
