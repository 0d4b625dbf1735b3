"""Reading and generating media, against one full pass of the training model."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_ernie.data.streaming import compose
from megatron_ernie.errors import UserError
from megatron_ernie.inference import engine, picture, rows
from megatron_ernie.inference.request import Request
from megatron_ernie.inference.runner import whole_logits
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import read_sound
from megatron_ernie.model.refiner import Refiner
from megatron_ernie.model.refiner_settings import RefinerSettings
from megatron_ernie.model.rows import Rows
from megatron_ernie.sequence.document import Drawn, Heard, Piece, Spoken
from megatron_ernie.sequence.layout import lay_out
from megatron_ernie.tokenizers.scales import add_scale, resize
from tests.support.inference import assert_same
from tests.support.media_model import media_requests

CLOSE = {"rtol": 0, "atol": 1e-4}
INPUTS = pytest.mark.parametrize("inputs", [(), ("low.wav", "clip.mp4", "wide.png")], ids=["alone", "after-inputs"])
PREFILL = pytest.mark.parametrize("prefill_rows", [1, 7, 2048])


class Listening(Rows):
    def choose_codes(self, level, logits):
        self.logits = [*getattr(self, "logits", []), logits]
        return super().choose_codes(level, logits)


@torch.no_grad()
def full_pass(model, *parts):
    laid = Listening(lay_out([[list(parts)]], sum(part.length for part in parts)), model.settings, model.mesh)
    return model.backbone(laid), laid


def read(model, path):
    file, vision = MediaFile(path), model.tokenizers.vision
    if (header := probe(file)).modality == "audio":
        return Heard(model.tokenizers.audio.encode([read_sound(file, header)])[0])
    return compose.seen(vision.encode([pixels_for(file, header, vision.shape)])[0], vision.shape, header.frames > 1)


def prompt(model, text):
    tokenizer = model.tokenizer
    return compose.text(tokenizer.encode([text])[0], tokenizer.start_id, tokenizer.end_id, trained=False)


def record(monkeypatch, module, name):
    """A list that fills with the logits which a sampler is given."""
    seen, sampler = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda logits, *rest: seen.append(deepcopy(logits)) or sampler(logits, *rest))
    return seen


def drawn_from(bits, grids, video):
    """The part that training would have for these bits, which of its rows predict, and each frame's sum."""
    inputs, predicts, totals = [], [], []
    for frame in torch.from_numpy(bits):
        total = torch.zeros(*grids[-1], 6)
        for scale, grid in zip(frame.split([height * width for height, width in grids]), grids, strict=True):
            inputs.append(resize(total, grid).flatten(0, 1))
            total = add_scale(total, scale.view(*grid, 6))
        inputs.append(total.flatten(0, 1))
        predicts += [True] * len(frame) + [False] * len(inputs[-1])
        totals.append(total)
    inputs = torch.cat(inputs).numpy()
    return Drawn(inputs, inputs > 0, grids, len(bits), video, 1, True, 1), predicts, torch.stack(totals)


@INPUTS
@PREFILL
@pytest.mark.parametrize(
    ("options", "latent", "frames"),
    [
        ({"to": "image", "guidance": 1}, (4, 4), 1),
        ({"to": "image", "size": "1:3"}, (7, 2), 1),
        ({"to": "video", "size": "2:1", "guidance": 2}, (3, 6), 13),
    ],
    ids=["unguided", "tall", "clip"],
)
def test_scale_by_scale_gives_the_logits_of_training(
    load_media, files, monkeypatch, nan_memory, options, latent, frames, inputs, prefill_rows
):
    model, seen = load_media(prefill_rows=prefill_rows), record(monkeypatch, picture, "sample_bits")
    result = model.generate("a cat", inputs=[files / name for name in inputs], **options)
    drawn, predicts, totals = drawn_from(result.bits, model.settings.vision.grids(latent), frames > 1)
    media = [read(model, files / name) for name in inputs]
    passes = (full_pass(model, *media, prompt(model, text), drawn)[0][-drawn.length :] for text in ("a cat", ""))
    prompted, dropped = (model.backbone.bit_heads.logits(hidden[predicts], 1) for hidden in passes)
    expected = dropped + options.get("guidance", 3) * (prompted - dropped)
    torch.testing.assert_close(torch.from_numpy(np.concatenate(seen)), expected, **CLOSE)
    assert result.pixels.shape == (frames, 4 * latent[0], 4 * latent[1], 3)
    assert np.array_equal(result.pixels, model.tokenizers.vision.decode(totals[None], 1)[0])


@INPUTS
@PREFILL
def test_level_by_level_gives_the_logits_of_training(load_media, files, monkeypatch, nan_memory, inputs, prefill_rows):
    model, voice = load_media(prefill_rows=prefill_rows), files / "high.wav"
    request = Request("yes", to="audio", inputs=[files / name for name in inputs], voice=voice)
    ended = model.generate_all(replace(request, seed=seed, max_tokens=12) for seed in range(6))
    seed = next(seed for seed, each in enumerate(ended) if each.finish_reason == "end" and len(each.codes) > 2)
    seen = record(monkeypatch, rows, "choose")
    (result,) = model.generate_all([replace(request, seed=seed)])
    media = [read(model, files / name) for name in inputs]
    _, laid = full_pass(model, *media, prompt(model, "yes"), Spoken(result.codes, read(model, voice).codes))
    laid.logits[0][0, -1] = -torch.inf
    for level, expected in enumerate(laid.logits):
        used = len(expected) - (level > 0)  # Nothing follows the end.
        torch.testing.assert_close(torch.cat(seen[level::3])[:used], expected[:used], **CLOSE)
    assert np.array_equal(result.sound, model.tokenizers.audio.decode(result.codes))


@PREFILL
@pytest.mark.parametrize("inputs", ["wide.png", "clip.mp4", "low.wav", "low.wav wide.png high.wav clip.mp4"])
def test_text_after_inputs_has_the_logits_of_training(load_media, files, monkeypatch, nan_memory, inputs, prefill_rows):
    model, seen = load_media(prefill_rows=prefill_rows), record(monkeypatch, engine, "sample")
    paths = [files / name for name in inputs.split()]
    result = model.generate(inputs=paths, max_tokens=5)
    caption = Piece(np.array([model.tokenizer.start_id, *result.token_ids]), 5)
    hidden, _ = full_pass(model, *(read(model, path) for path in paths), caption)
    torch.testing.assert_close(torch.cat(seen), whole_logits(model.backbone, hidden[-5:]), **CLOSE)
    assert ["first 1.62 of 2.50 seconds" in note for note in result.notes] == [True] * ("clip" in inputs)


@pytest.mark.parametrize("limits", [{}, {"max_batch": 3, "prefill_rows": 11}, {"cache_tokens": 352}], ids=str)
def test_a_result_is_the_same_alone_and_among_other_kinds(load_media, files, limits):
    model, requests = load_media(**limits), media_requests(files)
    assert_same(model.generate_all(requests), [model.generate_all([request])[0] for request in requests])
    assert len(model.engine.cache.free) == model.engine.cache.capacity


def test_a_text_that_speculates_may_join_a_picture_under_way(media_model, nan_memory):
    text = Request("a long prompt", max_tokens=6, speculate=True)
    media_model.engine.add(Request("a", to="video"))
    media_model.engine.step()
    assert_same(media_model.generate_all([text]), media_model.generate_all([replace(text, speculate=False)]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_makes_most_of_the_choices_of_fp32(load_media, files, device):
    low, high = (
        load_media(device=device, precision=each).generate_all(media_requests(files)) for each in ("bf16", "fp32")
    )
    pairs = list(zip(low, high, strict=True))
    # After one other choice, all that follows may differ.
    bits = [ours.bits[0, :2] == theirs.bits[0, :2] for ours, theirs in pairs if theirs.bits is not None]
    codes = [ours.codes[0] == theirs.codes[0] for ours, theirs in pairs if theirs.codes is not None]
    assert np.mean(bits) > 0.8 and np.mean(codes) > 0.6


def test_inputs_may_be_an_iterator(media_model, files):
    request = Request(inputs=files.glob("*.png"), max_tokens=4)
    expected = media_model.generate(inputs=str(files / "wide.png"), max_tokens=4)
    assert_same(media_model.generate_all([request] * 2), [expected] * 2)


@pytest.mark.parametrize(("to", "field"), [("image", "pixels"), ("video", "pixels"), ("audio", "sound")])
def test_the_seed_decides_the_result(media_model, to, field):
    first, again, other = (getattr(media_model.generate("a", to=to, seed=seed), field) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize(("guidance", "lanes"), [(3, 2), (1, 1)])
def test_a_step_reads_a_whole_scale_and_guidance_doubles_it(media_model, guidance, lanes):
    sizes = []
    media_model.backbone.register_forward_hook(lambda _, __, hidden: sizes.append(len(hidden)))
    media_model.generate("a", to="video", frames=5, guidance=guidance)
    assert sizes[1:] == [lanes * size for size in (4, 16, 16 + 1, 4, 16)]


def test_speech_has_a_frame_and_says_why_it_ended(media_model):
    results = media_model.generate_all(Request("a", to="audio", seed=seed, max_tokens=4) for seed in range(30))
    outcomes = {(len(result.codes), result.finish_reason) for result in results}
    assert {(4, "max_tokens")} < outcomes <= {(1, "end"), (2, "end"), (3, "end"), (4, "max_tokens")}
    full = media_model.generate([5] * 255, to="audio")
    assert (len(full.codes), full.finish_reason) == (1, "max_length")


def test_a_clip_has_by_default_the_frames_that_fit(media_model):
    assert len(media_model.generate([5] * 170, to="video").pixels) == 5


def test_pixels_are_refined_and_then_resized(media_model, tmp_path):
    refiner = Refiner(RefinerSettings(widths=(8,), blocks=1))
    refiner.save(tmp_path / "refiner")
    plain = media_model.generate("a", to="video", frames=5, size="16x16", seed=4)
    assert not plain.notes
    for folder in (tmp_path, tmp_path / "refiner"):
        refined = media_model.generate("a", to="video", frames=5, refiner=folder, seed=4)
        assert np.array_equal(refined.pixels, refiner.refine(plain.pixels, 4))
    resized = media_model.generate("a", to="image", size="50x25", refiner=tmp_path)
    assert resized.pixels.shape == (1, 25, 50, 3) and "made 48x24 pixels" in resized.notes[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"to": "music"}, "one of text, image, video, audio"),
        ({"to": "image", "voice": "a.wav"}, "voice is only for audio"),
        ({"to": "image", "size": "big"}, "such as 640x360"),
        ({"to": "image", "size": "5000x10"}, "at most 4096"),
        ({"to": "image", "guidance": float("nan")}, "guidance is nan"),
        ({"to": "image", "prompt": [5] * 250}, "250 positions and one picture 21"),
        ({"to": "image", "refiner": "."}, "holds no refiner"),
        ({"to": "video", "frames": 8}, r"1 \+ 4n"),
        ({"to": "video", "frames": 4 * 10**12 + 1}, "holds 25 after this prompt"),
        ({"to": "audio", "prompt": [5] * 256}, "fills the model's max_length"),
        ({"to": "audio", "voice": "wide.png"}, "wide.png is not a sound file"),
        ({"inputs": "missing.png"}, "missing.png"),
        ({"inputs": [np.zeros(3)]}, "ndarray is no file"),
        ({"inputs": ["low.wav"] * 52}, "take 261 positions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_name(media_model, files, monkeypatch, options, named):
    monkeypatch.chdir(files)
    with pytest.raises(UserError, match=named):
        media_model.generate(**options)


def test_a_text_model_refuses_an_input(model, files):
    with pytest.raises(UserError, match=r"cannot read .*wide.png: it knows only text"):
        model.generate(inputs=[files / "wide.png"])
