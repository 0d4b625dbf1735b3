import numpy as np
import pytest

from megatron_ernie.data.reading import synthetic
from megatron_ernie.data.reading.builtin import builtin_files
from megatron_ernie.data.reading.records import read_records
from megatron_ernie.media.pixels import read_pixels
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import read_sound


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    paths = builtin_files("builtin:media", tmp_path_factory.mktemp("builtin"), "text")
    return {path.stem: list(read_records(path)) for path in paths}


def seen(record, frames):
    """The clip, and which of its pixels are not background."""
    clip = read_pixels(record.parts[0], probe(record.parts[0]), (32, 32), frames, 12)
    return clip, clip.min(-1) < 150


def test_pictures_show_what_their_captions_say(shards):
    for record in shards["images"][:60]:
        (picture,), (inked,) = seen(record, 1)
        red, green, blue = np.median(picture[inked], axis=0) > 128
        colour = "yellow" if red and green else "red" if red else "green" if green else "blue" if blue else None
        filled = inked.sum() / inked.any(0).sum() / inked.any(1).sum()
        shape = "square" if filled > 0.92 else "circle" if filled > 0.66 else "triangle"
        assert record.parts[1] == f"a {colour} {shape}"


def test_clips_move_as_their_captions_say(shards):
    for record in shards["clips"][:48]:
        _, inked = seen(record, 9)
        down, right = np.argwhere(inked[-1]).mean(0) - np.argwhere(inked[0]).mean(0)
        moves = {"down": down, "up": -down, "right": right, "left": -right}
        assert moves[record.parts[1].split()[-1]] > 9


def test_voices_have_their_pitch_and_words_can_be_told_apart(shards):
    pitches, features = {"bass": 95, "tenor": 135, "alto": 190, "soprano": 265}, []
    for record in shards["sounds"][:96]:
        sound = read_sound(record.parts[0], probe(record.parts[0]))
        middle = sound[len(sound) // 2 - 400 :][:800]
        period = 50 + np.correlate(middle, middle, "full")[799 + 50 : 799 + 200].argmax()
        assert 16_000 / period == pytest.approx(pitches[record.speaker], rel=0.06)
        spectra = [np.abs(np.fft.rfft(part, 4000))[:900].reshape(9, 100).sum(1) for part in np.array_split(sound, 3)]
        features.append(np.concatenate([spectrum / spectrum.sum() for spectrum in spectra]))
    words, features = np.array([record.parts[1] for record in shards["sounds"][:96]]), np.array(features)
    nearest = np.linalg.norm(features[48:, None] - features[:48], axis=-1).argmin(1)
    assert (words[nearest] == words[48:]).mean() > 0.9


def test_the_same_media_are_made_each_time(shards):
    for name, records in shards.items():
        again = [content for _, content, _ in getattr(synthetic, name)(5)]
        assert again == [record.parts[0].read() for record in records[:5]]
