import numpy as np
import pytest
import torch
from PIL import Image

from megatron_ernie.errors import UserError
from megatron_ernie.model.refiner import DETAIL_UNIT, Refiner
from megatron_ernie.model.refiner_settings import RefinerSettings


def build(**settings):
    """With no weight left at zero, as after training."""
    torch.manual_seed(0)
    refiner = Refiner(RefinerSettings(widths=(8, 8, 16), blocks=1, **settings))
    for weight in refiner.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return refiner


def picture(frames, height=6, width=5):
    return np.random.default_rng(frames).integers(0, 256, (frames, height, width, 3), np.uint8)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("size", [(1, 1, 1), (1, 8, 8), (2, 7, 13), (5, 9, 2)])
def test_any_size_is_enlarged_by_the_factor(size, factor):
    refined = build(factor=factor).refine(picture(*size))
    assert (refined.dtype, refined.shape) == (np.uint8, (size[0], factor * size[1], factor * size[2], 3))


def test_enlargement_is_aligned_with_pillows():
    rows, columns = np.mgrid[:12, :20]
    smooth = np.stack([9 * rows, 12 * columns, 128 + 90 * np.sin(columns / 3)], -1).astype(np.uint8)
    expected = np.asarray(Image.fromarray(smooth).resize((40, 24), Image.Resampling.BICUBIC))
    assert np.abs(build().enlarge(torch.from_numpy(smooth)[None, None]).numpy() - expected).max() < 2.5


def test_the_seed_decides_the_result_also_after_saving(tmp_path):
    refiner = build(temperature=0.5, sampling_steps=3)
    refiner.save(tmp_path)
    first = refiner.refine(picture(2), seed=1)
    assert np.array_equal(Refiner.load(tmp_path).refine(picture(2), seed=1), first)
    assert not np.array_equal(refiner.refine(picture(2), seed=2), first)
    assert not np.array_equal(refiner.refine(picture(2), seed=1, steps=1), first)


def test_a_frame_sees_both_neighbours_and_an_image_is_a_still_clip():
    refiner, clip = build(temperature=0), picture(3)
    for neighbour in (0, 2):
        changed = clip.copy()
        changed[neighbour] = 0
        assert not np.array_equal(refiner.refine(changed)[1], refiner.refine(clip)[1])
    np.testing.assert_allclose(refiner.refine(clip[[0, 0, 0]]), refiner.refine(clip[:1])[[0, 0, 0]], atol=1)


def test_an_untrained_flow_is_the_exact_one_between_two_white_noises():
    refiner = Refiner(RefinerSettings(widths=(4,), blocks=1, temperature=1))
    noise, detail = torch.randn(2, 3, 1, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    gray, time = torch.full_like(noise, 128), torch.tensor([0, 0.3, 0.5])
    # That flow ends where it began, and the velocity's variance given the state is 1 / (t^2 + (1 - t)^2).
    torch.testing.assert_close(refiner.sample(gray, noise, 100).float(), gray + DETAIL_UNIT * noise, rtol=0, atol=2)
    loss = refiner.loss(gray + DETAIL_UNIT * detail, gray, noise, time)
    torch.testing.assert_close(loss, torch.tensor([1, 1 / 0.58, 2]), rtol=0.04, atol=0)


def test_bad_input_is_refused():
    for pixels in (picture(1)[0], picture(1) / 255, picture(0)):
        with pytest.raises(ValueError, match="takes uint8"):
            build().refine(pixels)
    with pytest.raises(UserError, match="0 steps"):
        build().refine(picture(1), steps=0)
