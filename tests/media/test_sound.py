import io
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from megatron_ernie.data.reading.records import read_records
from megatron_ernie.errors import UserError
from megatron_ernie.media import sound as module
from megatron_ernie.media.file import MediaFile
from megatron_ernie.media.probe import probe
from megatron_ernie.media.sound import count_samples, read_sound, stream_sound
from tests.support.media import cut, sound, tone, write_sound, write_wav

KINDS = {
    "a.wav": ("pcm_s24le", 96_000, "stereo"),
    "float.WAV": ("pcm_f32le", 44_100, "mono"),
    "phone.wav": ("pcm_mulaw", 8000, "mono"),
    "adpcm.wav": ("adpcm_ima_wav", 22_050, "mono"),
    "a.aiff": ("pcm_s16be", 11_025, "stereo"),
    "a.au": ("pcm_s16be", 16_000, "mono"),
    "a.caf": ("pcm_s16le", 16_000, "mono"),
    "a.flac": ("flac", 48_000, "5.1"),
    "a.mp3": ("libmp3lame", 44_100, "stereo"),
    "a.m4a": ("aac", 44_100, "mono"),
    "no-picture.mp4": ("aac", 16_000, "mono"),
    "a.ogg": ("vorbis", 44_100, "stereo"),
    "a.opus": ("libopus", 48_000, "stereo"),
    "a.webm": ("libopus", 48_000, "mono"),
}


def sweep(rate, seconds=3):
    """No two moments of it are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * (100 * time + 50 * time**2))


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 64_000)).argmax() / 4


def written(folder, name, **options):
    codec, rate, layout = KINDS[name]
    return write_sound(folder / name, sweep(rate), codec, rate, layout, **options)


@pytest.mark.parametrize("name", KINDS)
def test_every_format_gives_the_same_sound_whole_streamed_and_in_excerpts(tmp_path, name):
    file = MediaFile(written(tmp_path, name))
    header = probe(file)
    assert (header.modality, header.seconds) == ("audio", pytest.approx(3, abs=0.1 if "adpcm" in name else 0.002))
    whole = read_sound(file, header)
    assert (whole.dtype, len(whole)) == (np.float32, count_samples(header))
    assert error(whole[:47_900], sweep(16_000)[:47_900]) < 0.06
    assert np.array_equal(np.concatenate(list(stream_sound(file))), whole)
    assert np.array_equal(read_sound(file, header, most=999), whole[:999])

    starts = []
    for variant in range(6):
        varied, excerpt = read_sound(file, header, variant), read_sound(file, header, variant, most=4000)
        assert (len(varied), len(excerpt)) == (count_samples(header, variant), count_samples(header, variant, 4000))
        match = np.fft.irfft(np.fft.rfft(varied, 2**16) * np.fft.rfft(excerpt, 2**16).conj())
        starts.append(match[: len(varied) - 3999].argmax())
        assert error(excerpt, varied[starts[-1] :][:4000]) < 0.15
    assert np.ptp(starts) > 20_000


def test_channels_are_averaged_and_high_tones_do_not_fold_down(tmp_path):
    channels = np.zeros((9, 48_000))
    channels[0], channels[8] = tone(1, 48_000), tone(1, 48_000, 11_000)
    assert error(sound(write_wav(tmp_path / "a.wav", channels, 48_000)), tone(1) / 9) < 0.02


def test_the_length_of_a_vbr_mp3_without_a_header_is_counted(tmp_path):
    samples = np.concatenate([np.zeros(88_200), np.random.default_rng(0).uniform(-0.5, 0.5, 88_200)])
    options = {"flags": "+qscale", "global_quality": "236"}
    path = write_sound(tmp_path / "a.mp3", samples, "libmp3lame", 44_100, muxer={"write_xing": "0"}, options=options)
    assert probe(MediaFile(path)).seconds == pytest.approx(4, abs=0.06)
    assert sound(path)[-8000:].std() > 0.1


@pytest.mark.parametrize("tag", [b"TAG" + b"title".ljust(125), b"APETAGEX" + bytes(range(200)), bytes(3000)])
def test_what_taggers_append_to_an_mp3_changes_nothing(tmp_path, tag):
    path = written(tmp_path, "a.mp3")
    expected = sound(path)
    path.write_bytes(path.read_bytes() + tag)
    found = sound(path)
    assert len(found) == pytest.approx(len(expected), abs=800)
    assert error(found[:47_000], expected[:47_000]) < 0.001


def test_a_cover_picture_and_a_title_in_another_encoding_change_nothing(tmp_path):
    path, cover = written(tmp_path, "a.mp3", muxer={"id3v2_version": "0"}), io.BytesIO()
    expected = sound(path)
    Image.new("RGB", (8, 8)).save(cover, "PNG")
    fields = {b"APIC": b"\0image/png\0\3\0" + cover.getvalue(), b"TIT2": b"\3" + "红色".encode("gbk")}
    tag = b"".join(name + len(value).to_bytes(4) + b"\0\0" + value for name, value in fields.items())
    path.write_bytes(b"ID3\3\0\0\0\0" + bytes(divmod(len(tag), 128)) + tag + path.read_bytes())
    assert np.array_equal(sound(path), expected)


def test_joined_mp3_files_are_read_to_the_end(tmp_path):
    parts = [
        write_sound(tmp_path / "part.mp3", tone(1, rate, hertz), "libmp3lame", rate, layout).read_bytes()
        for rate, hertz, layout in ((44_100, 300, "stereo"), (32_000, 700, "mono"))
    ]
    (tmp_path / "a.mp3").write_bytes(b"".join(parts))
    found = sound(tmp_path / "a.mp3")
    assert len(found) == pytest.approx(32_000, abs=2500)
    assert (pitch(found[:12_000]), pitch(found[-12_000:])) == (300, 700)


@pytest.mark.parametrize("size", [0xFFFF_FFFF, 0x7FFF_F000])
def test_a_wav_that_was_written_to_a_pipe_has_its_true_length(tmp_path, size):
    content = bytearray(write_wav(tmp_path / "a.wav", tone(1)).read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    assert error(sound(tmp_path / "a.wav"), tone(1)) < 0.001


def test_a_variant_gives_every_clip_the_same_speed(tmp_path):
    low, high = (
        write_wav(tmp_path / "a.wav", tone(1)),
        write_wav(tmp_path / "b.wav", tone(0.7, 44_100, 880) * 1.9, 44_100),
    )
    speeds, gains, delays = [], [], []
    for variant in range(24):
        first, second = sound(low, variant), sound(high, variant)
        speeds.append(pitch(first) / 440)
        gains.append(np.abs(first).max() / 0.5)
        delays.append(np.flatnonzero(first)[0])
        assert pitch(second) / 880 == pytest.approx(speeds[-1], abs=0.001)
        assert len(first) - delays[-1] == pytest.approx(16_000 / speeds[-1], abs=10)
        assert np.abs(second).max() <= 1
    assert 0.85 <= min(speeds) < 0.92 and 1.08 < max(speeds) <= 1.15
    assert 0.5 <= min(gains) < 0.7 and 1.1 < max(gains) < 1.45
    assert max(delays) <= 1280 and np.ptp(delays) > 600


@pytest.mark.parametrize(("samples", "rate", "expected"), [(8000, 8000, 16_000), (100, 16_000, 100), (1, 96_000, 1)])
def test_silence_and_the_shortest_sounds_work(tmp_path, samples, rate, expected):
    path = write_wav(tmp_path / "a.wav", np.zeros(samples), rate)
    assert sound(path).tolist() == [0] * expected
    for variant in range(3):
        assert sound(path, variant).tolist() == [0] * count_samples(probe(MediaFile(path)), variant)
        assert sound(path, variant, most=1).tolist() == [0]


def silent_wav(path, seconds, rate):
    header, size = bytearray(write_wav(path, np.zeros(0), rate).read_bytes()), 2 * rate * seconds
    header[4:8], header[40:44] = (size + 36).to_bytes(4, "little"), size.to_bytes(4, "little")
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size + 44)
    return MediaFile(path)


def test_an_hour_streams_in_little_memory_and_an_excerpt_decodes_little(tmp_path, monkeypatch):
    file = silent_wav(tmp_path / "a.wav", 3600, 16_000)
    tracemalloc.start()
    try:
        assert sum(map(len, stream_sound(file))) == 3600 * 16_000
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    decoded, frames_from = [], module.frames_from
    monkeypatch.setattr(
        module, "frames_from", lambda *given: (decoded.append(f.samples) or f for f in frames_from(*given))
    )
    assert len(read_sound(file, probe(file), 1, most=16_000)) == 16_000
    assert sum(decoded) < 4 * 16_000


def test_sound_that_is_empty_too_long_or_not_numbers_is_named(tmp_path):
    with pytest.raises(UserError, match=r"a\.wav is empty"):
        sound(write_wav(tmp_path / "a.wav", np.zeros(0)))
    with pytest.raises(UserError, match=r"a\.wav lasts 25.0 hours"):
        probe(silent_wav(tmp_path / "a.wav", 25 * 3600, 8000))
    with pytest.raises(UserError, match=r"a\.wav is damaged.*not numbers"):
        sound(write_sound(tmp_path / "a.wav", np.full(99, np.nan), "pcm_f32le", 16_000, "mono"))


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.mp3", "a.m4a", "a.webm", "a.ogg", "a.opus"])
def test_sound_that_is_cut_short_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"{name} is damaged"):
        sound(cut(written(tmp_path, name)))


def test_sounds_as_people_save_them_are_the_same(sample_data):
    wav, mp3 = (sound(sample_data / "as_saved" / name) for name in ("stereo_44k.wav", "vbr_22k.mp3"))
    assert len(wav) == len(mp3) == 2.99 * 16_000
    assert error(mp3, wav) < 0.15


def test_a_short_flac_in_which_ffmpeg_cannot_seek_is_not_taken_for_damaged(sample_data):
    file = next(read_records(sample_data / "train" / "words.tar")).parts[0]
    header = probe(file)
    whole = read_sound(file, header)
    for first in range(0, len(whole) - 100, 700):
        crop = np.concatenate(list(module._chunks(file, header, 16_000, first, 100)))
        np.testing.assert_allclose(crop, whole[first : first + 100], atol=1e-4)
