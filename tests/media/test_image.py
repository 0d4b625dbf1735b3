import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from megatron_ernie.errors import UserError
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import pixels_for
from megatron_ernie.media.probe import probe
from megatron_ernie.sequence.shapes import VisionShape
from tests.support.media import CORNERS, corners, cut, pixels, quarters, sound, write_video, write_wav

NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def saved(path, image, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


@pytest.mark.parametrize("suffix", ["png", "JPG", "webp", "gif", "bmp", "tiff", "avif", "jp2", "ppm"])
def test_every_format_gives_the_picture_and_is_named_when_cut_short(tmp_path, suffix):
    path = saved(tmp_path / f"图 1.{suffix}", quarters())
    assert probe(MediaFile(path)) == ("image", 48, 32, 1, 0)
    assert abs(corners(pixels(path)[0]) - CORNERS).max() <= 4
    with pytest.raises(UserError, match=f"图 1.{suffix} is damaged"):
        pixels(cut(saved(path, NOISE)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_upright(tmp_path, suffix, orientation):
    image = Image.fromarray(quarters())
    image.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    found = pixels(saved(tmp_path / f"a.{suffix}", image, exif=image.getexif().tobytes()))[0]
    assert found.shape == expected.shape
    assert abs(corners(found) - corners(expected)).max() <= 4


@pytest.mark.parametrize(
    ("name", "mode", "value", "options", "expected"),
    [
        ("a.png", "I;16", 100 * 257, {}, 100),
        ("a.tiff", "I;16B", 100 * 257, {}, 100),
        ("a.pgm", "I;16", 100 * 257, {}, 100),
        ("a.tiff", "F", 0.4, {}, 102),
        ("a.png", "1", 1, {}, 255),
        ("a.png", "RGBA", (200, 0, 0, 0), {}, 255),
        ("a.png", "RGBA", (255, 0, 0, 102), {}, (255, 153, 153)),
        ("a.png", "LA", (0, 102), {}, 153),
        ("a.png", "RGB", (1, 2, 3), {"transparency": (1, 2, 3)}, 255),
        ("a.png", "I;16", 7, {"transparency": 7}, 255),
        ("a.png", "P", (9, 90, 200), {}, (9, 90, 200)),
        ("a.gif", "P", (9, 90, 200), {"transparency": 0}, 255),
        ("a.jpg", "CMYK", (255, 0, 55, 0), {}, (0, 255, 200)),
        ("a.tiff", "LAB", (128, 128, 128), {}, 119),
    ],
)
def test_every_mode_has_its_true_colour(tmp_path, name, mode, value, options, expected):
    path = saved(tmp_path / name, Image.new(mode, (8, 8), value), **options)
    assert abs(pixels(path).astype(int) - expected).max() <= 1


def test_a_colour_profile_is_applied_where_it_fits(tmp_path, caplog):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    found = pixels(saved(tmp_path / "a.png", quarters(), icc_profile=swapped))
    assert abs(corners(found[0]) - CORNERS[..., ::-1]).max() <= 1
    assert (pixels(saved(tmp_path / "b.png", Image.new("L", (4, 4), 77), icc_profile=swapped)) == 77).all()
    assert (pixels(saved(tmp_path / "c.png", quarters(), icc_profile=srgb[:99])) == quarters()).all()
    assert "damaged colour profile" in caplog.text


def test_a_photo_that_is_decoded_small_looks_as_if_decoded_whole(tmp_path):
    path = saved(tmp_path / "a.jpg", Image.fromarray(NOISE[:6, :8]).resize((1203, 901), Image.Resampling.BICUBIC))
    with Image.open(path) as whole:
        expected = np.asarray(ImageOps.fit(whole, (32, 32)))
    assert abs(pixels(path, grid=(32, 32))[0].astype(int) - expected).mean() < 1.5


def test_variants_differ_slightly_and_are_mirrored_only_on_request(tmp_path):
    path = saved(tmp_path / "a.png", quarters())
    variants = [pixels(path, variant=2**64 - 1 - variant)[0] for variant in range(40)]
    assert len({each.tobytes() for each in variants}) > 35
    assert all((corners(each) == CORNERS).all() for each in variants)
    flipped = [pixels(path, variant=2**64 - 1 - variant, flip=True)[0] for variant in range(40)]
    mirrored = sum((each == plain[:, ::-1]).all() for each, plain in zip(flipped, variants, strict=True))
    assert 10 < mirrored < 30


def test_a_tokenizer_gets_its_grid_and_frames(tmp_path):
    shape = VisionShape(stride=4, scales=(1, 4), bits=(8,), cnn_width=4, vit_width=4, frames=9, fps=10)
    cases = {
        saved(tmp_path / "wide.png", quarters(20, 80)): (1, 8, 32, 3),
        saved(tmp_path / "dot.png", NOISE[:1, :1]): (1, 16, 16, 3),
        saved(tmp_path / "line.png", np.zeros((1, 5000, 3), np.uint8)): (1, 4, 64, 3),
        write_video(tmp_path / "short.mp4", [quarters(32, 32)] * 15): (5, 16, 16, 3),
    }
    for path, expected in cases.items():
        assert pixels_for(MediaFile(path), probe(MediaFile(path)), shape, 1).shape == expected


@pytest.mark.parametrize("suffix", ["gif", "webp", "png"])
def test_an_animation_is_a_video_with_its_own_timing(tmp_path, suffix):
    first, *rest = (Image.new("RGB", (8, 6), (level,) * 3) for level in (10, 20, 30, 40))
    options = {"save_all": True, "append_images": rest, "duration": [300, 0, 50, 150], "lossless": True}
    path = saved(tmp_path / f"a.{suffix}", first, **options)
    assert probe(MediaFile(path)) == ("video", 8, 6, 4, 0.6)
    assert pixels(path, 7)[:, 0, 0, 0].tolist() == [10, 10, 10, 20, 30, 40, 40]


@pytest.mark.parametrize("side", [17_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = saved(tmp_path / "huge.png", NOISE)
    content, header = path.read_bytes(), b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    path.write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    with pytest.raises(UserError, match=r"huge.png .*limit .*268,435,456"):
        probe(MediaFile(path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.png", b"", "is empty"),
        ("a.mp3", b"", "is empty"),
        ("a.jpg", b"<html>Not found</html>", "is damaged"),
        ("a.mp4", b"<html>Not found</html>", "is damaged"),
        ("a.wav", b"<html>Not found</html>", "is damaged"),
        ("a.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "is damaged"),
        ("a.heic", b"x", "is not in a known format.*png"),
        ("a.png", None, "takes 2.0 GiB"),
    ],
)
def test_what_is_not_usable_media_is_named(tmp_path, name, content, cause):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**31 + 1) if content is None else file.write(content)
    with pytest.raises(UserError, match=f"{name} {cause}"):
        probe(MediaFile(tmp_path / name))


def test_threads_decode_the_same_bits(tmp_path):
    image, video = saved(tmp_path / "a.jpg", NOISE), write_video(tmp_path / "a.mp4", [NOISE, NOISE[::-1].copy()] * 9)
    wav = write_wav(tmp_path / "a.wav", NOISE.ravel() / 256, 44_100)

    def decode(variant):
        pictures = [pixels(path, 3, grid=(20, 24), variant=variant).tobytes() for path in (image, video)]
        return pictures, sound(wav, variant).tobytes()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(decode, range(18))) == list(map(decode, range(18)))


def test_pictures_as_people_save_them(sample_data):
    entries = [entry for entry in json.loads((sample_data / "as_saved.json").read_bytes()) if "size" in entry]
    assert len(entries) >= 6
    for entry in entries:
        path = sample_data / "as_saved" / entry["file"]
        header = probe(MediaFile(path))
        assert [header.width, header.height, header.frames] == [*entry["size"], entry.get("frames", 1)]
        found = pixels(path)
        assert found.std() > 10
        if "mean_0_to_1" in entry:
            assert found.mean() / 255 == pytest.approx(entry["mean_0_to_1"], abs=0.002)


def test_a_gif_that_grows_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    def frame(side):
        return b"," + struct.pack("<4HB", 0, 0, side, side, 0) + b"\2\2D\1\0"

    (tmp_path / "a.gif").write_bytes(b"GIF89a\1\0\1\0\x80" + bytes(8) + frame(1) + frame(9000) + b";")
    with pytest.raises(UserError, match="9000 x 9000 pixels, and the limit"):
        probe(MediaFile(tmp_path / "a.gif"))
