import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from megatron_ernie.errors import UserError
from megatron_ernie.tokenizers.audio import codec as module
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture, AudioCodecSettings
from megatron_ernie.tokenizers.settings import TokenizerSettings
from tests.support.sounds import noise, vowel

SOUNDS = [noise(40_000), vowel(150, 0.33), np.zeros(3000, np.float32), noise(7), noise(1280, seed=1)]


def make_codec(**changes):
    torch.manual_seed(0)
    return AudioCodec(AudioCodecSettings(**{"levels": 3, "codebook_size": 256, "width": 32, "layers": 2, **changes}))


def assert_same(found, expected):
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


@pytest.mark.parametrize(("samples", "frames"), [(0, 1), (1, 1), (1280, 1), (1281, 2), (16_000, 13)])
@pytest.mark.parametrize("make", [noise, lambda samples: np.zeros(samples, np.float32)], ids=["noise", "silence"])
def test_any_length_gives_whole_frames_and_decodes_from_any_first_levels(make, samples, frames):
    codec = make_codec(phase_iterations=2)
    [codes] = codec.encode([make(samples)])
    assert (codes.dtype, codes.shape) == (np.int16, (frames, 3))
    sounds = [codec.decode(codes[:, :levels]) for levels in (1, 2, 3)]
    assert all(sound.dtype == np.float32 and sound.shape == (frames * 1280,) for sound in sounds)
    assert 0 < np.abs(sounds).max() <= 1
    assert not np.allclose(sounds[1], sounds[2])


def test_nothing_gives_nothing():
    assert make_codec().encode([]) == []
    assert make_codec().decode(np.zeros((0, 3), np.int16)).shape == (0,)


def test_codes_depend_on_neither_the_call_nor_the_threads_even_where_codes_nearly_tie():
    codec, threads = make_codec(width=192), torch.get_num_threads()
    # So close together that fp32's rounding would decide among them.
    codec.quantiser.codebooks[:] = codec.quantiser.codebooks[:, :1] + 3e-7 * codec.quantiser.codebooks
    alone = [codec.encode([sound])[0] for sound in SOUNDS]
    assert len(np.unique(np.concatenate(alone))) > 8
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            assert_same(codec.encode(SOUNDS), alone)
            with torch.autocast("cpu", torch.bfloat16):
                assert_same(codec.encode(SOUNDS[::-1] * 2), alone[::-1] * 2)
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(4) as pool:
        assert_same([codes for [codes] in pool.map(codec.encode, [[sound] for sound in SOUNDS * 3])], alone * 3)


@pytest.mark.parametrize("iterations", [0, 4])
def test_chunks_give_the_result_of_the_whole(monkeypatch, iterations):
    codec = make_codec(phase_iterations=iterations)
    [codes] = codec.encode(SOUNDS[:1])
    sound = codec.decode(codes)
    monkeypatch.setattr(module, "CHUNK_FRAMES", 5)
    assert_same(codec.encode(SOUNDS[:1]), [codes])
    np.testing.assert_allclose(codec.decode(codes), sound, rtol=0, atol=1e-3 * sound.std())


HOUR = """
import resource, numpy as np
from megatron_ernie.tokenizers.audio.codec import AudioArchitecture, AudioCodec
codec, sound = AudioCodec(AudioArchitecture(width=32, layers=2, phase_iterations=1)), np.ones(3600 * 16000, "f4")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
[codes] = codec.encode([sound])
del sound
print(len(codes), len(codec.decode(codes)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="memory is counted in other units")
def test_an_hour_takes_little_memory_beside_its_samples():
    frames, samples, kibibytes = map(int, subprocess.check_output([sys.executable, "-c", HOUR]).split())
    assert (frames, samples) == (45_000, 3600 * 16_000)
    assert kibibytes < 256 * 1024  # The windows of the whole hour would take 1.7 GiB.


def test_a_saved_codec_is_the_same_codec(tmp_path):
    codec = make_codec(teacher="/a/private/folder")
    codec.save(tmp_path)
    loaded = AudioCodec.load(tmp_path)
    assert loaded.fingerprint() == codec.fingerprint() != AudioCodec(AudioArchitecture(width=8)).fingerprint()
    assert_same(loaded.encode(SOUNDS), codec.encode(SOUNDS))
    assert "private" not in (tmp_path / "audio-codec.json").read_text()


@pytest.mark.parametrize("sound", [np.zeros((2, 99), np.float32), np.zeros(99, np.int16), np.full(99, np.nan)])
def test_what_is_not_mono_sound_is_refused(sound):
    with pytest.raises(UserError, match=r"mono sound as floats|not finite"):
        make_codec().encode([sound])


@pytest.mark.parametrize("codes", [[1, 2], [[0] * 4], [[-1]], [[256]], [[0.5]]])
def test_what_is_not_this_codec_s_codes_is_refused(codes):
    with pytest.raises(UserError, match=r"1 to 3 levels\] of codes from 0 to 255"):
        make_codec().decode(np.array(codes))


def test_a_path_stands_in_place_of_all_other_settings():
    assert TokenizerSettings(audio="codec").model_dump()["audio"] == {"path": "codec"}
    with pytest.raises(ValueError, match="already trained, so levels cannot apply"):
        AudioCodecSettings(path="codec", levels=2)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpu_s_codes_and_sound():
    on_cpu, on_gpu = make_codec(phase_iterations=2), make_codec(phase_iterations=2).cuda()
    codes = on_cpu.encode(SOUNDS)
    assert_same(on_gpu.encode(SOUNDS), codes)
    np.testing.assert_allclose(on_gpu.decode(codes[0]), on_cpu.decode(codes[0]), rtol=0, atol=1e-3)
