import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

from megatron_ernie.errors import UserError
from megatron_ernie.media import file as limits
from megatron_ernie.media import video
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.pixels import read_pixels
from megatron_ernie.media.probe import probe
from tests.support.media import CORNERS, corners, cut, pixels, quarters, write_video, write_wav

H264 = {"g": "12", "bf": "2", "b_strategy": "0", "sc_threshold": "0", "crf": "10"}
MPEG = {"g": "12", "bf": "2", "qmax": "2"}
KINDS = {
    "a.mp4": ("libx264", H264, {"movflags": "faststart"}),
    "index-last.MOV": ("libx264", H264, None),
    "fragments.mp4": ("libx264", H264, {"movflags": "frag_keyframe+empty_moov"}),
    "a.mkv": ("libx264", H264, None),
    "a.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}, None),
    "live.webm": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}, {"live": "1"}),
    "a.avi": ("mpeg4", MPEG, None),
    "h264.avi": ("libx264", H264, None),
    "a.mts": ("libx264", H264, None),
    "a.mpg": ("mpeg2video", MPEG, None),
    "a.flv": ("libx264", H264, None),
    "a.wmv": ("wmv2", {"qmax": "2"}, None),
}


def numbered(count):
    """Frames that show their numbers as eight black or white bars."""
    bits = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], axis=1) * 255
    return [np.ascontiguousarray(np.broadcast_to(row.repeat(8)[:, None], (16, 64, 3))) for row in bits]


def numbers(clip):
    return np.packbits(clip[:, 8, 4::8, 0] > 127, axis=1)[:, 0].tolist()


def written(folder, name):
    codec, options, muxer = KINDS[name]
    return write_video(folder / name, numbered(100), codec, options=options, muxer=muxer)


@pytest.mark.parametrize("name", KINDS)
def test_every_container_gives_the_frames_that_a_player_shows(tmp_path, name):
    path = written(tmp_path, name)
    assert probe(MediaFile(path)) == ("video", 64, 16, 100, pytest.approx(4, abs=0.002))
    assert numbers(pixels(path, 103, 25)) == [*range(100), 99, 99, 99]
    assert numbers(pixels(path, 5, 10)) == [0, 2, 5, 7, 10]
    assert numbers(pixels(path, 5, 50)) == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("name", KINDS)
def test_a_variant_is_the_same_excerpt_in_every_container(tmp_path, name, monkeypatch):
    monkeypatch.setattr("megatron_ernie.media.variant.SMALLEST_CROP", 1)
    path, exact = (
        written(tmp_path, name),
        write_video(tmp_path / "exact.mov", numbered(100), "mpeg4", options={"g": "1"}),
    )
    excerpts = [numbers(pixels(path, 5, 12.5, variant=variant)) for variant in range(12)]
    expected = [numbers(pixels(exact, 5, 12.5, variant=variant)) for variant in range(12)]
    # The times in an MPEG program stream may belong to a neighbouring frame.
    assert abs(np.subtract(excerpts, expected)).max() <= (2 if name == "a.mpg" else 0)
    assert (np.diff(excerpts) == 2).all()
    assert min(excerpts)[0] < 25 and max(excerpts)[0] > 65


def test_no_more_is_decoded_than_is_needed(tmp_path, monkeypatch):
    decoded, frames_from = [], video.frames_from
    monkeypatch.setattr(
        video, "frames_from", lambda *given: (decoded.append(1) or each for each in frames_from(*given))
    )
    path = written(tmp_path, "a.mp4")
    for variant in None, *range(8):
        decoded.clear()
        pixels(path, 3, 25, variant=variant)
        assert 3 <= len(decoded) <= 12 + 5


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_variable_rate_goes_by_timestamps_from_the_first_frame(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", numbered(6), fps=10, ticks=[50, 51, 52, 56, 60, 61], options=H264)
    assert probe(MediaFile(path)).seconds == pytest.approx(1.2)
    assert numbers(pixels(path, 12)) == [0, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 5]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_longer_sound_track_changes_nothing(tmp_path, suffix):
    def add_sound(stream):
        track = stream.container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        stream.container.mux([*track.encode(frame), *track.encode(None)])

    path = write_video(tmp_path / f"a.{suffix}", numbered(25), options=H264, prepare=add_sound)
    assert probe(MediaFile(path)) == ("video", 64, 16, 25, pytest.approx(1))
    assert numbers(pixels(path, 26, 25)) == [*range(25), 24]


def test_frames_that_an_editor_trimmed_away_stay_hidden(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(30), ticks=range(-7, 23), options=H264)
    assert probe(MediaFile(path))[3:] == (23, pytest.approx(0.92))
    assert numbers(pixels(path, 3, 25)) == [7, 8, 9]


@pytest.mark.parametrize("kept", [11, 12, 13, 20, 24])
def test_a_video_ends_where_an_editor_trimmed_it(tmp_path, kept):
    path = write_video(tmp_path / "a.mp4", numbered(40), options=H264, muxer={"movie_timescale": "1000"})
    content = bytearray(path.read_bytes())
    duration = content.rindex(b"elst") + 12
    content[duration : duration + 4] = (40 * kept).to_bytes(4)
    path.write_bytes(content)
    assert probe(MediaFile(path))[3:] == (kept, pytest.approx(kept / 25))
    assert numbers(pixels(path, kept + 1, 25)) == [*range(kept), kept - 1]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_upright(tmp_path, turns, mirrored):
    path = write_video(tmp_path / "a.mp4", [quarters()], prepare=lambda s: s.set_display_rotation(90 * turns, mirrored))
    expected = np.rot90(quarters(), turns)[:, :: -1 if mirrored else 1]
    assert pixels(path)[0].shape == expected.shape
    assert abs(corners(pixels(path)[0]) - corners(expected)).max() <= 6


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_wide_pixels_are_made_square(tmp_path, suffix):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    found = pixels(write_video(tmp_path / f"a.{suffix}", [quarters()], prepare=widen))[0]
    assert found.shape == (32, 72, 3)
    assert abs(corners(found) - CORNERS).max() <= 6


def flat(path, yuv, width=16, deep=False, **tags):
    """A lossless frame of one colour."""
    frame = av.VideoFrame(width, 16, "yuv420p10le" if deep else "yuv420p")
    for plane, value in zip(frame.planes, yuv, strict=True):
        plane.update(np.full(plane.buffer_size // (1 + deep), round(value), "<u2" if deep else "u1"))

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return write_video(path, [frame], options={"qp": "0"}, prepare=tag)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "width", "red", "blue"),
    [
        (6, 1280, 0.299, 0.114),
        (1, 16, 0.2126, 0.0722),
        (9, 16, 0.2627, 0.0593),
        (2, 16, 0.299, 0.114),
        (2, 1280, 0.2126, 0.0722),
    ],
)
def test_colours_follow_the_range_and_matrix(tmp_path, full, matrix, width, red, blue):
    colour = np.array([220, 60, 30])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = (luma, *128 + chroma) if full else (16 + luma * 219 / 255, *128 + chroma * 224 / 255)
    path = flat(tmp_path / "a.mp4", yuv, width, colorspace=matrix, color_range=1 + full)
    assert abs(pixels(path, grid=(4, 4)) - colour).max() <= 2


# ITU-R BT.2408: a grey card is 26 nits and a signal of 38% in both systems, and white is 203 nits, which is 58% or 75%.
@pytest.mark.parametrize(
    ("transfer", "signal", "expected"), [(16, 0.38, 100), (18, 0.38, 100), (16, 0.58, 250), (18, 0.75, 250)]
)
def test_hdr_has_the_brightness_of_ordinary_video(tmp_path, transfer, signal, expected):
    path = flat(tmp_path / "a.mp4", (64 + 876 * signal, 512, 512), deep=True, colorspace=9, color_trc=transfer)
    assert abs(pixels(path).astype(int) - expected).max() <= 3


def test_transparent_video_lies_on_white(tmp_path):
    frame = av.VideoFrame.from_ndarray(np.full((8, 8, 4), (255, 0, 0, 102), np.uint8), "rgba")
    assert (pixels(write_video(tmp_path / "a.mov", [frame] * 2, "png")) == (255, 153, 153)).all()


@pytest.mark.parametrize("name", ["a.mp4", "index-last.MOV", "a.mkv", "a.webm", "a.avi", "a.flv"])
def test_a_video_that_is_cut_short_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"{name} is damaged"):
        probe(MediaFile(cut(written(tmp_path, name))))


def test_broken_frames_are_named(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 64, 64, 3), np.uint8)
    path = write_video(tmp_path / "a.mp4", noise)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"a\.mp4 is damaged"):
        pixels(path, 20, 25)


def test_a_video_past_a_limit_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"long.mkv lasts 25.0 hours, and the limit is 24"):
        probe(MediaFile(write_video(tmp_path / "long.mkv", numbered(2), fps=1, ticks=[0, 25 * 3600])))
    monkeypatch.setattr(video, "MOST_FRAME_PIXELS", 1000)
    with pytest.raises(UserError, match="64 x 16 pixels, and the limit is 1,000"):
        probe(MediaFile(written(tmp_path, "a.mp4")))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{folder}/other.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    shutil.copy(written(tmp_path, "a.mts"), "other.ts")
    for name in "list.m3u8", "list.mp4":
        (tmp_path / name).write_text(playlist.format(folder=tmp_path))
    with av.open("list.m3u8") as unguarded:
        assert next(unguarded.decode(video=0)).width == 64
    with pytest.raises(UserError, match=r"list\.mp4 is damaged"):
        probe(MediaFile(tmp_path / "list.mp4"))


def test_a_member_of_a_larger_file_is_read_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_READ_WHOLE", 0)
    content = written(tmp_path, "index-last.MOV").read_bytes()
    (tmp_path / "a.tar").write_bytes(b"x" * 999 + content + b"y" * 999)
    file = MediaFile(tmp_path / "a.tar", 999, len(content), "a.mov")
    assert file.read() == content
    assert numbers(read_pixels(file, probe(file), (16, 64), 4, 1)) == [0, 25, 50, 75]


def test_sound_has_no_pixels(tmp_path):
    with pytest.raises(UserError, match=r"a\.mp4 holds only sound"):
        pixels(write_wav(tmp_path / "a.mp4", np.zeros(9)), grid=(4, 4))
