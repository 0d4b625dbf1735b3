"""The speech benchmark must tell a model that speaks well from one that cheats."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.quality.listening import pitch
from benchmarks.quality.speech import Clip, Judges, model_figures
from megatron_ernie.media.file import MediaFile
from megatron_ernie.tokenizers.audio.codec import AudioCodec
from megatron_ernie.tokenizers.audio.settings import AudioArchitecture
from tests.support.sounds import noise, vowel

FORMANTS = {"oo": 400, "ah": 1500}


def clips(pitches):
    return [
        Clip(vowel(hertz, 0.2, formant), word, str(hertz), MediaFile(f"{word} {hertz}"), word)
        for hertz in pitches
        for word, formant in FORMANTS.items()
    ]


@pytest.fixture(scope="module")
def judges():
    return Judges(clips([100, 130, 170, 240]), clips([110, 150, 210]), whisper=None, out=None)


def judge(judges, answer):
    torch.manual_seed(0)
    codec = AudioCodec(AudioArchitecture(width=16, layers=1, phase_iterations=0))
    model = SimpleNamespace(
        tokenizers=SimpleNamespace(audio=codec),
        generate_all=lambda requests: [answer(each, codec) for each in requests],
    )
    return dict(model_figures(model, judges, judges.valid))


def test_a_model_that_says_the_word_in_the_voice_passes(judges):
    def answer(request, codec):
        if request.to == "text":
            return SimpleNamespace(text=f" {str(request.inputs[0].path).split()[0].title()}.")
        hertz = int(str(request.voice.path).split()[1]) if request.voice else 140
        sound = vowel(hertz, 0.2, FORMANTS[request.prompt])
        return SimpleNamespace(sound=sound, codes=codec.encode([sound])[0], finish_reason="end")

    figures = judge(judges, answer)
    assert figures["transcription/accuracy"] == figures["generated/classifier"] == 1
    assert figures["generated/ended_by_itself"] == figures["generated_in_a_voice/pitch/pairs_toward_speaker"] == 1
    assert figures["generated_in_a_voice/pitch/slope"] == pytest.approx(1, abs=0.05)
    assert figures["generated/nearest_training_clip/spectrum/least"] > 0.1


def test_a_model_that_repeats_one_training_clip_is_found_out(judges):
    def answer(request, codec):
        [codes] = codec.encode([judges.train[0].sound])
        return SimpleNamespace(text="oo", sound=codec.decode(codes), codes=codes, finish_reason="max_tokens")

    figures = judge(judges, answer)
    assert figures["transcription/accuracy"] == figures["generated/classifier"] == 0.5
    assert figures["generated/ended_by_itself"] == figures["generated_in_a_voice/pitch/slope"] == 0
    assert figures["generated/nearest_training_clip/codes/median"] == 0
    assert figures["generated/nearest_training_clip/spectrum/median"] < 1e-4


@pytest.mark.parametrize("hertz", [70, 120, 260])
def test_the_pitch_is_measured_in_semitones(hertz):
    assert pitch(vowel(hertz, 0.3)) == pytest.approx(12 * np.log2(hertz), abs=0.3)
    assert np.isnan(pitch(noise(4000)))
