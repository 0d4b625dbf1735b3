import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.tokenizers.audio.quantiser import Quantised, ResidualQuantiser


@pytest.fixture
def quantiser():
    torch.manual_seed(0)
    return ResidualQuantiser(width=8, levels=3, size=4, code_width=4)


def test_each_level_takes_the_nearest_code_to_what_the_earlier_ones_left(quantiser):
    latent = torch.randn(50, 8)
    codes = quantiser(latent).codes
    left = latent[:, None] - F.pad(quantiser.spread(quantiser.look_up(codes)).cumsum(1), (0, 0, 1, 0))
    for level, (narrow, codebook) in enumerate(zip(quantiser.narrow, quantiser.codebooks, strict=True)):
        assert torch.equal(codes[:, level], torch.cdist(narrow(left[:, level]), codebook).argmin(1))


def test_codes_move_to_the_mean_of_their_frames_and_unused_ones_are_restarted(quantiser):
    queries, spares = F.normalize(torch.randn(6, 3, 4), dim=-1), torch.randn(3, 4, 4)
    codes = torch.tensor([0, 0, 1, 2, 2, 3])[:, None].expand(6, 3)
    is_present = torch.tensor([1.0, 1, 1, 1, 0, 0])[:, None]
    tally = quantiser.tally(Quantised(codes, queries, queries), is_present)
    quantiser.use.fill_(1)
    for _ in range(1500):
        quantiser.follow(tally, spares)
    expected = torch.stack([queries[0] + queries[1], queries[2], queries[3], spares[:, 3]], 1)
    torch.testing.assert_close(quantiser.codebooks, F.normalize(expected, dim=-1), rtol=0, atol=1e-3)
