import json

import pytest

import megatron_ernie
from megatron_ernie.analysis.family import Cut, measure_cuts
from megatron_ernie.analysis.validation import Validation
from megatron_ernie.data.settings import DataSettings
from megatron_ernie.model.settings import ModelSettings
from megatron_ernie.sequence.shapes import AudioShape


def test_a_cut_inside_the_whole_model_has_the_loss_of_the_model_that_is_cut_out(trained, ernie):
    model, data = megatron_ernie.load(trained / "run"), DataSettings(train="gone", valid=trained / "valid")
    cuts = [Cut(2, 8, 3), Cut(1, 8, 3), Cut(2, 4, 3), Cut(2, 8, 1), Cut(2, 2, 2)]
    losses = measure_cuts(model, Validation(model, data, 32, None).batches, cuts, print)
    for cut in cuts:
        limits = "--layers", cut.layers, "--experts", cut.experts, "--experts-per-token", cut.experts_per_token
        _, output, _ = ernie("eval", trained / "run", "--data", trained / "valid", "--json", *limits)
        assert losses[cut] == {"text": pytest.approx(json.loads(output)["loss/text"], rel=1e-5)}
    assert len({round(each["text"], 4) for each in losses.values()}) == len(cuts)


def test_shares_become_the_nearest_possible_cut():
    paper = ModelSettings(layers=16, experts=64, experts_per_token=8)
    assert Cut.of(paper, 0.75, 0.5, 0.25) == (12, 32, 2)
    small = ModelSettings(layers=4, experts=8, experts_per_token=3, audio=AudioShape(levels=3, codebook_size=8))
    assert (Cut.of(small, depth=0.5, width=0.25), Cut.of(small, sparsity=0.1)) == ((3, 3, 3), (4, 8, 1))
