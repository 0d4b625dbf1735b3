"""What records become in the stream."""

import json
from collections import Counter

import numpy as np
import pytest

from megatron_ernie.errors import UserError
from megatron_ernie.sequence.document import Drawn, Heard, Piece, Seen, Spoken
from tests.data.media import class_of, clip, fakes, index_media, media_documents, picture, sound, words
from tests.data.support import END, FILLER, START, CharacterTokenizer


def trained(path, seq_len=256, samples=64, level=0.0, direction="both", **settings):
    stream = index_media({"path": path, "direction": direction}, **settings).train_stream(seq_len, 0, seed=0)
    return media_documents(stream, range(samples), level)


def validated(path, seq_len=256, direction="both"):
    stream = index_media(path, valid={"path": path, "direction": direction}).valid_stream(seq_len, 0)
    return media_documents(stream, range(stream.sequences))


def interleave(folder, *documents):
    lines = [[part if isinstance(part, str) else {"path": part.name} for part in parts] for parts in documents]
    (folder / "web.jsonl").write_text("".join(json.dumps({"content": line}) + "\n" for line in lines))
    return folder / "web.jsonl"


@pytest.fixture
def pictures(tmp_path):
    for red in range(60):
        picture(tmp_path / f"{red}.png", red, f"r{red}", size=(96, 96))
    return tmp_path


def test_a_pair_is_read_before_its_caption_and_drawn_after_its_prompt(tmp_path):
    picture(tmp_path / "wide.png", 77, "wide", size=(10, 40))
    (prompt, drawn), (seen, caption) = sorted(validated(tmp_path), key=class_of, reverse=True)
    assert caption.tokens.tolist() == prompt.tokens.tolist() == [START, *b"wide", END]
    assert (caption.length, caption.trained, prompt.length, prompt.trained) == (5, True, 5, False)
    assert seen.features.shape == (1, 2, 8, 3) and (seen.features[..., 0] == 77).all()
    assert (drawn.grids[-1], drawn.closed, drawn.video) == ((2, 8), False, False)


@pytest.mark.parametrize(
    ("direction", "classes"),
    [
        ("read", {"image>text"}),
        ("generate", {"text>image", "text>audio"}),
        ("both", {"image>text", "text>image", "text>audio"}),
    ],
)
def test_a_source_names_its_direction_and_what_has_no_caption_is_only_generated(tmp_path, direction, classes):
    picture(tmp_path / "a.png", 1, "one")
    picture(tmp_path / "b.png", 2)
    sound(tmp_path / "c.wav", 3, 100)
    documents = trained(tmp_path, samples=16, direction=direction, media_variants=1)
    assert set(map(class_of, documents)) == classes
    assert all(first.features[0, 0, 0, 0] == 1 for first, _ in documents if isinstance(first, Seen))
    assert all(first.length == 1 for first, last in documents if isinstance(last, Spoken))


def test_a_source_with_nothing_to_read_is_refused(tmp_path):
    with pytest.raises(UserError, match="none of its media has a caption"):
        trained(picture(tmp_path / "a.png", 1), direction="read")


def test_a_tenth_of_the_pictures_and_no_sound_lose_their_prompt_and_none_has_dropout(pictures):
    for level in range(10):
        sound(pictures / f"s{level}.wav", 4, level, "word")
    documents = trained(pictures, samples=128, direction="generate", tokenizers=fakes(CharacterTokenizer(0.5)))
    dropped = [first.length == 1 for first, last in documents if isinstance(last, Drawn)]
    assert np.mean(dropped) == pytest.approx(0.1, abs=0.02)
    assert {words(first) for first, last in documents if isinstance(last, Spoken)} == {"word"}
    assert not any(FILLER in first.tokens for first, _ in documents)


def test_the_level_is_drawn_for_each_picture(pictures):
    drawn = [last for _, last in trained(pictures, level=1.3, direction="generate")]
    assert {(part.level, part.bits.shape[1]) for part in drawn} == {(1, 6), (2, 8)}
    assert np.mean([part.level for part in drawn]) == pytest.approx(1.3, abs=0.05)
    with pytest.raises(ValueError, match=r"no level 2\.5"):
        trained(pictures, level=2.5)


def test_training_flips_bits_and_hides_frames_but_validation_does_not(tmp_path):
    path = clip(tmp_path / "a.mp4", 9, "moving")
    noisy = [last for _, last in trained(path, samples=32, direction="generate", media_variants=1)]
    quiet = {"bit_flips": 0, "hidden_frames": 0, "media_variants": 1}
    (_, clean), *_ = trained(path, samples=1, direction="generate", **quiet)
    ((prompt, valid),) = validated(path, direction="generate")
    assert words(prompt) == "moving" and valid.frames == 3 and not valid.hidden
    np.testing.assert_allclose(valid.inputs, clean.inputs, atol=1e-6)
    assert len({part.inputs.tobytes() for part in noisy}) > 0.8 * len(noisy)
    assert any(part.hidden for part in noisy)


def test_epochs_take_turns_over_the_variants_with_records_out_of_step(pictures):
    plain = {words(last): first.features.tobytes() for first, last in validated(pictures, direction="read")}
    source = {"path": pictures, "direction": "read"}
    seen = [
        (words(last), first.features.tobytes())
        for first, last in media_documents(index_media(source, media_variants=3).train_stream(64, 0, 0), range(640))
    ]
    assert set(Counter(name for name, _ in set(seen)).values()) == {3}
    shares = Counter(name for name, features in seen if features == plain[name])
    assert len(shares) == 60 and shares.total() / len(seen) == pytest.approx(1 / 3, abs=0.02)
    unvaried = trained(pictures, direction="read", media_variants=1)
    assert {(words(last), first.features.tobytes()) for first, last in unvaried} == set(plain.items())
    assert 8 < sum(features == plain[name] for name, features in seen[:60]) < 35


def test_the_voice_is_another_clip_of_the_speaker_at_the_same_speed_or_sometimes_none(tmp_path):
    for level in 100, 101, 102, 200, 201, 300:
        sound(tmp_path / f"{level}.wav", 6, level, str(level), speaker=f"s{level // 100}")
    sound(tmp_path / "400.wav", 6, 400, "400")
    plain = [last for _, last in trained(tmp_path, direction="generate", media_variants=1)]
    pairs = {(part.codes[2, 0], None if part.voice is None else part.voice[2, 0]) for part in plain}
    others = {(a, b) for group in ((100, 101, 102), (200, 201)) for a in group for b in group if a != b}
    assert pairs == others | {(level, None) for level in (100, 101, 102, 200, 201, 300, 400)}
    assert np.mean([part.voice is None for part in plain if part.codes[2, 0] < 300]) == pytest.approx(0.1, abs=0.03)

    samples = {
        (last.codes[0, 1], last.voice[0, 1])
        for _, last in trained(tmp_path, direction="generate")
        if last.voice is not None
    }
    assert len(samples) > 4 and all(own == voice for own, voice in samples)


def test_a_generated_clip_is_shortened_by_whole_frames(tmp_path):
    path = clip(tmp_path / "a.mp4", 17, "long")
    ((_, whole),), ((_, short),) = (validated(path, seq_len, "generate") for seq_len in (256, 136))
    assert (whole.frames, short.frames, short.length) == (5, 3, 3 * 37 - 16)
    np.testing.assert_array_equal(short.bits, whole.bits[: short.length])


def test_sound_is_never_cut_but_left_out_with_a_warning_or_refused(tmp_path, caplog):
    sound(tmp_path / "short.wav", 10, 1, "yes")
    sound(tmp_path / "long.wav", 90, 2, "a speech")
    documents = trained(tmp_path, seq_len=64, media_variants=1)
    assert {words(part) for document in documents for part in document if isinstance(part, Piece)} == {"yes"}
    assert "1 of 2 records" in caplog.text and "would fit in 100" in caplog.text
    with pytest.raises(UserError, match=r"no document of text>audio of .* needs a seq_len of 15 "):
        trained(tmp_path, seq_len=14, media_variants=1)


def test_interleaved_parts_go_either_way_and_only_a_followed_picture_is_closed(tmp_path):
    first, last = picture(tmp_path / "a.png", 1), picture(tmp_path / "b.png", 2)
    path = interleave(tmp_path, [first, "then", sound(tmp_path / "c.wav", 2, 5), "and", last], ["only text"])
    assert {tuple(map(type, document)) for document in validated(path)} == {
        (Seen, Piece, Heard, Piece, Seen),
        (Piece, Drawn, Piece, Spoken, Piece, Drawn),
        (Piece,),
    }
    documents = [document for document in trained(path, media_variants=1) if len(document) > 1]
    assert len({tuple(map(type, document)) for document in documents}) > 2
    for kind in Seen, Heard:
        share = np.mean([sum(isinstance(part, kind) for part in document) for document in documents])
        assert share == pytest.approx(1 if kind is Seen else 0.5, abs=0.05)
    for document in documents:
        assert all(part.closed == (part is not document[-1]) for part in document if isinstance(part, Drawn))
        assert all(part.trained == (part.length > 1) for part in document if isinstance(part, Piece))


@pytest.mark.parametrize("seq_len", [22, 45, 70])
def test_a_long_interleaved_document_is_split_between_parts_and_loses_nothing(tmp_path, seq_len):
    text, files = "".join(map(chr, range(1000, 1100))), [picture(tmp_path / f"{n}.png", n) for n in range(3)]
    path = interleave(tmp_path, [text[:10], files[0], files[1], text[10:], files[2]])
    parts = [part for document in validated(path, seq_len, "generate") for part in document]
    targets = [
        token
        for part in parts
        if isinstance(part, Piece) and part.trained
        for token in part.tokens[1 : part.length + 1]
    ]
    assert sorted(targets) == [END, END, *map(ord, text)]
    assert sum(isinstance(part, Drawn) for part in parts) == 3
    assert index_media(path).train_stream(seq_len, 1, 0).batch(range(40)).real.any(dim=1).float().mean() > 0.9


def test_images_are_mirrored_only_on_request(tmp_path):
    """A picture's green rises from left to right."""
    picture(tmp_path / "a.png", 9, "a")

    def rising(**settings):
        documents = trained(tmp_path, direction="read", media_variants=8, **settings)
        return {bool(first.features[0, 0, 0, 1] < first.features[0, 0, -1, 1]) for first, _ in documents}

    assert (rising(), rising(mirror_images=True)) == ({True}, {True, False})
