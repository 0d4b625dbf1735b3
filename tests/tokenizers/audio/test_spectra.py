import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ernie.tokenizers.audio.pitch import MIDDLE, find_pitch, harmonics
from megatron_ernie.tokenizers.audio.spectra import analyse, refine_phases, spectrogram, synthesise
from tests.support.sounds import noise, vowel


@pytest.mark.parametrize("hop", [32, 160, 320])
def test_spectrograms_and_their_gradients_are_those_of_torch_stft(hop):
    sound = torch.randn(2, 2560, dtype=torch.float64, requires_grad=True)
    window = torch.hann_window(4 * hop, dtype=torch.float64)
    padded = F.pad(sound, (3 * hop // 2,) * 2)
    expected = torch.stft(padded, 4 * hop, hop, window=window / window.norm(), center=False, return_complex=True)
    expected, found = expected.abs().mT, spectrogram(sound, hop)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    gradients = [torch.autograd.grad(each, sound, weights) for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_synthesis_undoes_analysis_up_to_both_ends():
    sound = torch.randn(3, 1280)
    torch.testing.assert_close(synthesise(analyse(sound, 160)), sound)


def test_refined_phases_give_a_sound_with_the_magnitudes_asked_for():
    wanted = spectrogram(torch.tensor(vowel(130, 0.4)), 160)
    phases = torch.tensor(np.random.default_rng(0).uniform(0, 2 * np.pi, wanted.shape)).float()
    before, after = (spectrogram(synthesise(refine_phases(wanted, phases, count)), 160) for count in (0, 32))
    assert (after - wanted).norm() < 0.25 * wanted.norm() < (before - wanted).norm() / 2


@pytest.mark.parametrize("hertz", [85, 120, 210, 380])
def test_the_pitch_is_found_and_the_harmonics_lie_on_its_multiples(hertz):
    pitch, clarity = find_pitch(spectrogram(torch.tensor(vowel(hertz, 0.2)), 160)[10])
    assert float(MIDDLE * 2**pitch) == pytest.approx(hertz, rel=0.03)
    assert clarity > 0.1
    comb, multiples = harmonics(torch.tensor([hertz / MIDDLE]).log2(), 321), np.arange(1, 15)
    assert comb[np.rint(multiples * hertz / 25)].min() > 0.9 > 0.7 > comb[np.rint((multiples + 0.5) * hertz / 25)].max()


@pytest.mark.parametrize("sound", [noise(8000), np.zeros(8000, np.float32)], ids=["noise", "silence"])
def test_what_is_not_periodic_has_no_clear_pitch(sound):
    assert find_pitch(spectrogram(torch.tensor(sound), 160))[1].mean() < 0.02
