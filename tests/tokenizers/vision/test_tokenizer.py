from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.vision import tokenizer as tokenizer_module
from megatron_ernie.tokenizers.vision.alone import GPU_GROUP, in_padded_groups
from megatron_ernie.tokenizers.vision.layers import CausalConvolution, inflation_taps
from megatron_ernie.tokenizers.vision.settings import VisionArchitecture, VisionTokenizerSettings
from megatron_ernie.tokenizers.vision.tokenizer import VisionTokenizer, from_bytes

SETTINGS = VisionArchitecture(
    stride=4, scales=(1, 2, 4), bits=(6, 10), frames=9, widths=(12, 20), blocks=1, vit_width=32, vit_layers=1
)


def build(trained_on_clips=True):
    torch.manual_seed(0)
    tokenizer = VisionTokenizer(SETTINGS).requires_grad_(False)
    for taps in inflation_taps(tokenizer) if trained_on_clips else ():
        taps.normal_(std=0.1)
    return tokenizer


def noise(frames, height=12, width=20, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)


@pytest.mark.parametrize(("frames", "height", "width"), [(1, 16, 16), (1, 4, 64), (5, 12, 20), (9, 28, 8)])
def test_any_aspect_ratio_and_length_goes_through(frames, height, width):
    tokenizer, pixels = build(), noise(frames, height, width)
    (encoded,) = tokenizer.encode([pixels])
    assert (encoded.dtype, encoded.shape) == (np.float16, (1 + frames // 4, height // 4, width // 4, 20 + 32 + 6 + 10))
    for path in (encoded[..., :20], encoded[..., 20:52]):
        np.testing.assert_allclose(path.astype(np.float32).std(-1), 1, atol=0.01)
    for level in (0, 1):
        again = tokenizer.reconstruct(pixels, level)[-1]
        assert (again.dtype, again.shape) == (np.uint8, pixels.shape)


def test_a_convolution_is_a_causal_3d_one():
    torch.manual_seed(0)
    convolution, values = CausalConvolution(5), torch.randn(2, 3, 4, 6, 5)
    convolution.past.data.normal_()
    kernel = torch.stack([convolution.past, convolution.present.weight], 2)
    expected = F.conv3d(F.pad(values.movedim(4, 1), (1, 1, 1, 1, 1, 0)), kernel, convolution.present.bias)
    torch.testing.assert_close(convolution(values), expected.movedim(1, 4))


def test_just_after_inflation_each_frame_of_a_still_video_equals_its_image():
    tokenizer, image = build(trained_on_clips=False), from_bytes(torch.from_numpy(noise(1)))[None]

    def through(pixels):
        return tokenizer.paint(tokenizer.latent(tokenizer.features(pixels), 1), 1)

    torch.testing.assert_close(through(image.repeat(1, 9, 1, 1, 1)), through(image).repeat(1, 9, 1, 1, 1))


def test_a_one_frame_video_equals_its_image_whatever_the_inflated_taps_hold():
    plain, inflated, clip = build(trained_on_clips=False), build(), noise(5)
    assert np.array_equal(inflated.encode([clip[:1]]), plain.encode([clip[:1]]))
    assert np.array_equal(inflated.reconstruct(clip[:1]), plain.reconstruct(clip[:1]))
    np.testing.assert_allclose(inflated.encode([clip])[0][:1], plain.encode([clip[:1]])[0], atol=4e-3)


@pytest.mark.parametrize(("changed", "codes_before"), [(1, 1), (4, 1), (5, 2), (8, 2)])
def test_no_code_and_no_decoded_frame_depends_on_a_later_frame(changed, codes_before):
    tokenizer, clips = build(), [noise(9), noise(9)]
    clips[1][changed] = 255 - clips[1][changed]
    first, second = tokenizer.encode(clips)
    assert [np.array_equal(*pair) for pair in zip(first, second, strict=True)] == [n < codes_before for n in range(3)]
    first, second = (tokenizer.reconstruct(clip)[-1] for clip in clips)
    same = [np.array_equal(*pair) for pair in zip(first, second, strict=True)]
    assert same.index(False) == 1 + 4 * (codes_before - 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_result_depends_on_neither_the_call_nor_the_threads(device):
    tokenizer, before = build().to(device), torch.get_num_threads()
    items = [noise(1 + 4 * (seed % 2), 52, 60 + 4 * (seed % 3), seed) for seed in range(12)]
    try:
        torch.set_num_threads(1)
        alone = [tokenizer.encode([item])[0].tobytes() for item in items]
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with torch.autocast(device, torch.bfloat16):
                results = [tokenizer.encode(items[::-1])[::-1]]
            assert torch.get_num_threads() == threads
            with ThreadPoolExecutor(2) as pool:
                results += pool.map(tokenizer.encode, [items] * 2)
            assert [[each.tobytes() for each in result] for result in results] == [alone] * 3
    finally:
        torch.set_num_threads(before)


def test_groups_for_a_gpu_have_one_size_and_keep_the_order():
    items = [np.full(1 + number % 2, number) for number in range(2 * GPU_GROUP + 1)]
    results = in_padded_groups(lambda group: group * len(group), items, torch.device("cpu"))
    assert [each.tolist() for each in results] == [(item * GPU_GROUP).tolist() for item in items]


def test_decoding_in_parts_gives_the_same_pictures(monkeypatch):
    tokenizer, totals = build(), torch.randn(5, 2, 3, 4, 6)
    whole = tokenizer.decode(totals, 0)
    monkeypatch.setattr(tokenizer_module, "DECODED_PIXELS", 1)
    torch.testing.assert_close(tokenizer.decode(totals, 0), whole, atol=1, rtol=0)


def test_saving_keeps_the_fingerprint_and_the_results(tmp_path):
    tokenizer = build()
    tokenizer.save(tmp_path)
    loaded = VisionTokenizer.load(tmp_path)
    assert loaded.fingerprint() == tokenizer.fingerprint() != build(trained_on_clips=False).fingerprint()
    assert np.array_equal(loaded.encode([noise(5)]), tokenizer.encode([noise(5)]))


@pytest.mark.parametrize("item", [noise(3), noise(1, 13), noise(1, 0), noise(1)[0], noise(1) / 255, noise(1)[..., :1]])
def test_an_array_that_is_no_picture_is_refused(item):
    with pytest.raises(UserError, match="with sides that 4 divides, not"):
        build().encode([item])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"frames": 8}, "Use 5 or 9"),
        ({"bits": [32, 16]}, r"bits must rise, as in \[16, 32\]"),
        ({"scales": [1, 2, 2]}, "scales must rise"),
        ({"stride": 2}, "Give fewer widths"),
        ({"path": "trained", "stride": 8}, "already trained, so stride cannot apply"),
    ],
)
def test_a_wrong_setting_is_explained(values, message):
    with pytest.raises(ValueError, match=message):
        VisionTokenizerSettings.model_validate(values)
