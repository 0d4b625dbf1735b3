import wave

import av
import numpy as np
import pytest
from PIL import Image

from megatron_ernie.errors import UserError
from megatron_ernie.media import write
from megatron_ernie.media.write import image_bytes, save_image, save_sound, save_video
from tests.support.media import CORNERS, corners, pixels, quarters, sound, tone


@pytest.mark.parametrize(("name", "format"), [("a.png", "PNG"), ("a.JPG", "JPEG"), ("new/a.webp", "WEBP")])
def test_an_image_is_saved_in_the_format_of_its_name(tmp_path, name, format):
    save_image(tmp_path / name, quarters()[None])
    with Image.open(tmp_path / name) as image:
        assert image.format == format
        assert abs(corners(np.asarray(image)) - CORNERS).max() <= 3
    assert (tmp_path / name).read_bytes() == image_bytes(quarters(), name)


@pytest.mark.parametrize("suffix", ["mp4", "gif"])
@pytest.mark.parametrize("size", [(32, 48), (31, 45), (1, 1)])
def test_a_clip_keeps_its_size_colours_and_length(tmp_path, suffix, size):
    clip = np.broadcast_to(CORNERS.reshape(4, 1, 1, 3), (4, *size, 3))[np.arange(13) % 4]
    save_video(tmp_path / f"a.{suffix}", clip, 12)
    with av.open(tmp_path / f"a.{suffix}") as container:
        assert container.duration / 1e6 == pytest.approx(13 / 12, abs=0.01)
        found = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert abs(found.astype(int) - clip).max() <= 5
    assert abs(pixels(tmp_path / f"a.{suffix}", 13, 12).astype(int) - clip).max() <= 5


@pytest.mark.parametrize(("suffix", "tolerance"), [("wav", 2**-15), ("flac", 2**-15), ("mp3", 0.04)])
def test_a_sound_keeps_its_samples(tmp_path, suffix, tolerance):
    save_sound(tmp_path / f"a.{suffix}", tone(0.5))
    assert abs(sound(tmp_path / f"a.{suffix}") - tone(0.5))[200:-200].max() <= tolerance


def test_a_loud_sound_is_clipped_and_does_not_wrap(tmp_path):
    save_sound(tmp_path / "a.wav", np.array([-3, 0.5, 1, 3]))
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert (file.getframerate(), file.getnchannels()) == (16_000, 1)
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [-32768, 16384, 32767, 32767]


@pytest.mark.parametrize("name", ["a.mp4", "png", "a"])
def test_a_wrong_suffix_is_refused_with_the_right_ones(tmp_path, name):
    with pytest.raises(UserError, match=rf"Cannot save image as .*{name}\. .*\.png"):
        save_image(tmp_path / name, quarters())
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.png").write_text("old")
    monkeypatch.setattr(write, "sync", full_disk)
    with pytest.raises(UserError, match=r"Cannot write .*a\.png: No space"):
        save_image(tmp_path / "a.png", quarters())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
