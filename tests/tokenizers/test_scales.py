import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.tokenizers.scales import add_scale, quantize, resize

SQUARE, WIDE = [(1, 1), (2, 2), (4, 4), (6, 6), (8, 8)], [(1, 1), (1, 3), (3, 5), (5, 11)]


def by_the_formula(latent, grids, flips):
    """Each scale's bits and sum, from [n, bits, height, width] and with torch's own resizing."""
    total = torch.zeros_like(latent)
    for grid, flipped in zip(grids, flips, strict=True):
        residual = F.interpolate(latent - total, grid, mode="area")
        residual = residual / residual.norm(dim=1, keepdim=True)
        signs = residual.sign() * torch.where(flipped, -1, 1) / torch.tensor(latent.shape[1]).double().sqrt()
        total = total + F.interpolate(residual + (signs - residual).detach(), grids[-1], mode="bilinear")
        yield residual > 0, total


@pytest.mark.parametrize("rate", [0, 0.3])
@pytest.mark.parametrize("grids", [SQUARE, WIDE], ids=["square", "wide"])
def test_bits_sums_and_gradients_follow_the_formula(grids, rate):
    torch.manual_seed(0)
    latent = torch.randn(3, *grids[-1], 12, dtype=torch.float64, requires_grad=True)
    flips = [torch.rand(3, *grid, 12) < rate for grid in grids]
    scales = quantize(latent, grids, flips if rate else None)
    expected = by_the_formula(latent.movedim(3, 1), grids, [each.movedim(3, 1) for each in flips])
    for scale, (bits, total) in zip(scales, expected, strict=True):
        assert torch.equal(scale.bits, bits.movedim(1, 3))
        pair, direction = (scale.total, total.movedim(1, 3)), torch.randn_like(latent)
        torch.testing.assert_close(*pair, atol=1e-5, rtol=0)
        gradients = [torch.autograd.grad(each, latent, direction, retain_graph=True) for each in pair]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_the_bits_alone_rebuild_every_sum():
    latent = torch.randn(2, 5, 11, 8, generator=torch.Generator().manual_seed(0))
    total = torch.zeros_like(latent)
    for scale in quantize(latent, WIDE):
        assert torch.equal(total := add_scale(total, scale.bits), scale.total)


def test_later_scales_correct_wrong_bits_in_an_earlier_one():
    torch.manual_seed(0)
    latent = 0.4 * torch.randn(64, 1, 1, 16) + 0.1 * torch.randn(64, 8, 8, 16)
    flips = [(torch.rand(64, *grid, 16) < 0.3) & (grid == (1, 1)) for grid in SQUARE]
    uncorrected = torch.zeros_like(latent)
    for scale, flipped in zip(quantize(latent, SQUARE), flips, strict=True):
        uncorrected = add_scale(uncorrected, scale.bits ^ flipped)
    corrected = quantize(latent, SQUARE, flips)[-1].total
    assert F.mse_loss(corrected, latent) < 0.6 * F.mse_loss(uncorrected, latent)


def test_a_first_use_in_inference_mode_does_not_stop_training():
    with torch.inference_mode():
        resize(torch.ones(13, 13, 1), (7, 7))
    values = torch.ones(13, 13, 1, requires_grad=True)
    resize(values, (7, 7)).sum().backward()
    assert values.grad.sum().item() == pytest.approx(49)
